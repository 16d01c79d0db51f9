"""Each family against Transformers, starting from a folder that Transformers made. A new one adds a row."""

import itertools
import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import save_file
from support.closeness import assert_close
from support.conformance import needs_features
from support.peers import in_transformers, needs_peer, peer_class, peer_gradients
from support.tiny_bert import (
    LABELS,
    NEWER_TYPES,
    VOCABULARY,
    features_of,
    gradients,
    random_batch,
    tiny_config,
)

from rawkernels._records import Dropout
from rawkernels.model import Bert, BertConfig
from rawkernels.model._families import MODEL_TYPES, family_of
from rawkernels.numpy.dropout import keep_rows, keep_scores

# Each dropout has a rate of its own, so that the sites can be told apart.
LIKE_BERT = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 3, "intermediate_size": 72}
LIKE_BERT |= {"hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.2, "classifier_dropout": 0.3}
LIKE_BERT |= {"hidden_act": "gelu_new", "layer_norm_eps": 1e-3}
SIZES = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 72}
SIZES |= {"pad_token_id": 1, "bos_token_id": 2, "eos_token_id": 3, "attention_dropout": 0.2}
MODERN = SIZES | {
    "num_hidden_layers": 3,
    "global_attn_every_n_layers": 2,
    "local_attention": 9,
    "norm_eps": 1e-3,
}
MODERN |= {"embedding_dropout": 0.1, "mlp_dropout": 0.4, "classifier_dropout": 0.3, "global_rope_theta": 50.0}
MODERN |= {
    "classifier_pooling": "mean",
    "classifier_activation": "silu",
    "cls_token_id": 2,
    "sep_token_id": 3,
}
LIKE_LLAMA = SIZES | {"num_key_value_heads": 2, "rope_theta": 300.0, "rms_norm_eps": 1e-3}
V3 = {"relative_attention": True, "share_att_key": True, "position_biased_input": False}
V3 |= {"norm_rel_ebd": "layer_norm", "pos_att_type": "p2c|c2p"}
CONFIGS = {
    "bert": LIKE_BERT,
    "roberta": LIKE_BERT,
    "xlm-roberta": LIKE_BERT,
    "distilbert": {"dim": 48, "n_layers": 2, "n_heads": 3, "hidden_dim": 72, "activation": "gelu_new"}
    | {"dropout": 0.1, "attention_dropout": 0.2, "seq_classif_dropout": 0.3, "layer_norm_eps": 1.0},
    "electra": LIKE_BERT | {"embedding_size": 20},
    "camembert": LIKE_BERT,
    "modernbert": MODERN,
    "deberta-v2": LIKE_BERT
    | V3
    | {"position_buckets": 6, "max_relative_positions": 20}
    | {"pooler_dropout": 0.4, "cls_dropout": 0.5},
    "mpnet": LIKE_BERT,
    "eurobert": LIKE_LLAMA,
    "qwen3": LIKE_LLAMA | {"head_dim": 20, "classifier_dropout": 0.3},
}
#: Settings that the published models leave at their defaults, each with the heads that they bear on.
BIASES = dict.fromkeys(("attention_bias", "mlp_bias", "norm_bias", "classifier_bias"), True)
VARIANTS = [
    ("modernbert", "classify", BIASES | {"classifier_pooling": "cls", "hidden_activation": "silu"}),
    ("modernbert", "mlm", {"decoder_bias": False, "global_attn_every_n_layers": 1}),
    ("deberta-v2", "tag", {"position_buckets": -1, "max_relative_positions": 5}),
    ("deberta-v2", None, {"position_buckets": 33, "max_relative_positions": -1}),
    ("eurobert", "classify", {"classifier_pooling": "bos", "num_key_value_heads": None}),
    ("eurobert", "classify", {"classifier_pooling": "mean", "head_dim": 6}),
    ("eurobert", "mlm", {"tie_word_embeddings": True, "mlp_bias": True, "attention_bias": True}),
    ("qwen3", "classify", {"attention_bias": True, "head_dim": 12}),
]
CASES = [(model_type, head) for model_type in CONFIGS for head in (None, "classify", "tag", "mlm")]
CASES.remove(("qwen3", "mlm"))
each_family = pytest.mark.parametrize("model_type", CONFIGS)
each_head = pytest.mark.parametrize(("model_type", "head"), CASES)


def published(folder, model_type, head, attention=None, **changes):
    needs_peer(model_type)
    torch.manual_seed(0)
    settings = {"vocab_size": VOCABULARY, "max_position_embeddings": 110, "num_labels": LABELS}
    config = transformers.AutoConfig.for_model(model_type, **settings | CONFIGS[model_type] | changes)
    peer = peer_class(head).from_config(config, attn_implementation=attention)
    with torch.no_grad():
        for parameter in peer.parameters():
            parameter += 0.15 * torch.randn_like(parameter)
    peer.save_pretrained(folder)
    return peer.double().eval()


def padded_batch(bert):
    ids, mask, labels = random_batch(bert.head, (100, 4, 9, 31))  # past every window and bucket
    arguments = {"input_ids": np.where(mask, ids, bert.config.pad_token_id), "attention_mask": mask}
    if bert.config.type_vocab_size:
        arguments["token_type_ids"] = (np.arange(100) > 5) * np.ones_like(ids)
    return arguments, labels


def as_tensors(arguments):
    return {name: torch.tensor(array) for name, array in arguments.items()}


def test_every_family_is_tested():
    assert set(CONFIGS) == set(MODEL_TYPES)


@pytest.mark.parametrize(
    ("model_type", "head", "changes"), [*((*case, {}) for case in CASES), *VARIANTS], ids=str
)
def test_outputs_and_gradients_match_and_the_saved_folder_opens(backend, tmp_path, model_type, head, changes):
    peer = published(tmp_path / "theirs", model_type, head, **changes)
    needs_features(
        backend, *Bert.from_pretrained(tmp_path / "theirs", head, backend="numpy")._architecture().features
    )
    bert = Bert.from_pretrained(tmp_path / "theirs", head, backend=backend)
    assert not bert.initialized
    arguments, labels = padded_batch(bert)
    real = slice(None) if head == "classify" else arguments["attention_mask"]
    expected = peer(**as_tensors(arguments))[0]
    assert_close("outputs", backend.to_numpy(bert(**arguments))[real], expected.detach().numpy()[real], 1e-4)

    if head:
        expected_loss = peer(**as_tensors(arguments), labels=torch.tensor(labels)).loss
        expected_loss.backward()
        assert float(bert(**arguments, labels=labels)) == pytest.approx(expected_loss.item(), 1e-4)
        bert.backward()
    else:
        d_output = np.random.default_rng(0).standard_normal(expected.shape) * real[..., None]
        expected.backward(torch.tensor(d_output))
        bert(**arguments, for_backward=True)
        bert.backward(d_output=d_output)
    expected_gradients = peer_gradients(bert, peer)
    for name, gradient in gradients(bert).items():
        assert_close(name, gradient, expected_gradients[name], 1e-3)

    again = in_transformers(bert, tmp_path / "ours")(**as_tensors(arguments))[0]
    assert_close("saved", again.detach().numpy()[real], expected.detach().numpy()[real], 1e-6)
    assert BertConfig.from_pretrained(tmp_path / "ours") == bert.config


def drawn_dropouts(monkeypatch, run):
    """Those of a pass on NumPy, in order."""
    drawn, threshold = {}, Dropout.threshold.fget

    def recording(dropout):
        drawn[dropout.site] = dropout._replace(key=dropout.key.copy())
        return threshold(dropout)

    with monkeypatch.context() as patch:
        patch.setattr(Dropout, "threshold", property(recording))
        run()
    return list(drawn.values())


@each_head
def test_dropout_is_where_transformers_has_it(tmp_path, monkeypatch, model_type, head):
    peer = published(tmp_path, model_type, head, "eager").train()
    bert = Bert.from_pretrained(tmp_path, head, backend="numpy").train()
    theirs, (arguments, _) = [], padded_batch(bert)
    monkeypatch.setattr(torch.nn.functional, "dropout", lambda x, p, *_, **__: theirs.append(p) or x)
    peer(**as_tensors(arguments))
    ours = drawn_dropouts(monkeypatch, lambda: bert(**arguments))
    assert [dropout.probability for dropout in ours] == list(filter(None, theirs))


def dropping_as(dropouts, sequence, tokens):
    """In place of PyTorch's dropout, for one sequence of a packed batch, which has these `tokens` of it."""
    remaining = iter(dropouts)

    def drop(x, p, *_, **__):
        if not p:
            return x
        dropout, (*_, rows, columns) = next(remaining), x.shape
        if x.shape[-2:] == (len(tokens),) * 2:
            kept = keep_scores(dropout, range(x.shape[1]), tokens, columns)
        else:  # the sequence's tokens, its row of the head, or the whole relative table
            own = tokens if x.ndim == 3 else range(sequence, sequence + 1) if rows == 1 else range(rows)
            kept = keep_rows(dropout, own.stop, columns)[own.start :]
        return x * torch.tensor(kept) / (1 - p)

    return drop


@pytest.mark.parametrize("model_type", NEWER_TYPES)
def test_gradients_with_dropout_match_transformers_in_float64_on_our_bits(
    backend, tmp_path, monkeypatch, model_type
):
    needs_features(backend, *features_of(model_type))
    peer, lengths = published(tmp_path, model_type, "classify", "eager").train(), (100, 4, 9, 31)
    bert, drawing = (Bert.from_pretrained(tmp_path, backend=each).train() for each in (backend, "numpy"))
    ids, _, labels = batch = random_batch("classify", lengths)
    dropouts, expected_loss = drawn_dropouts(monkeypatch, lambda: drawing(*batch)), 0
    for i, (start, end) in enumerate(itertools.pairwise(np.cumsum([0, *lengths]))):
        monkeypatch.setattr(torch.nn.functional, "dropout", dropping_as(dropouts, i, range(start, end)))
        alone = {"input_ids": ids[i : i + 1, : end - start], "labels": labels[i : i + 1]}
        expected_loss += peer(**as_tensors(alone)).loss / len(lengths)
    expected_loss.backward()
    assert float(bert(*batch)) == pytest.approx(expected_loss.item(), 1e-4)
    bert.backward()
    expected = peer_gradients(bert, peer)
    for name, gradient in gradients(bert).items():
        assert_close(name, gradient, expected[name], 1e-3)


@each_head
def test_a_new_model_opens_in_transformers(tmp_path, model_type, head):
    bert = Bert(tiny_config(model_type), head, backend="numpy").eval()
    ids = random_batch(None)[0]
    expected = in_transformers(bert, tmp_path)(torch.tensor(ids))[0].detach()
    assert_close("outputs", bert(ids), expected, 1e-4)


@pytest.mark.parametrize("model_type", NEWER_TYPES)
def test_a_folder_without_a_prefix_takes_a_head_and_one_with_a_head_loses_it(tmp_path, model_type):
    ids = random_batch(None)[0]
    for stored, wanted in (None, "classify"), ("classify", None):
        peer = published(tmp_path / str(stored), model_type, stored)
        bert = Bert.from_pretrained(tmp_path / str(stored), wanted, backend="numpy")
        assert all(name.startswith("head.") for name in bert.initialized)
        assert_close("hidden", bert.encode(ids), peer.base_model(torch.tensor(ids))[0].detach(), 1e-4)


@pytest.mark.parametrize("model_type", ["bert", "mpnet", "distilbert", "electra", "modernbert", "eurobert"])
def test_a_tied_decoder_may_be_stored_under_either_name_but_not_with_other_values(tmp_path, model_type):
    peer, ids = published(tmp_path, model_type, "mlm", tie_word_embeddings=True), random_batch(None)[0]
    expected, weight = peer(torch.tensor(ids))[0].detach(), peer.get_input_embeddings().weight
    words, decoder = (name for name, each in peer.named_parameters(remove_duplicate=False) if each is weight)
    both = {name: tensor.numpy().astype(np.float32) for name, tensor in peer.state_dict().items()}
    for tensors in both, {name: array for name, array in both.items() if name != words}:
        save_file(tensors, tmp_path / "model.safetensors")
        assert_close("logits", Bert.from_pretrained(tmp_path, backend="numpy")(ids), expected, 1e-4)
    save_file(both | {decoder: 2 * both[decoder]}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=f"{decoder} differs from {words}"):
        Bert.from_pretrained(tmp_path, backend="numpy")
    assert Bert.from_pretrained(tmp_path, "classify", backend="numpy")


@each_family
def test_settings_that_a_file_leaves_out_are_transformers_defaults(tmp_path, model_type):
    needs_peer(model_type)
    needed = V3 if model_type == "deberta-v2" else {}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type, **needed}))
    ours, family = BertConfig.from_pretrained(tmp_path), family_of(model_type)
    transformers.AutoConfig.for_model(model_type, **needed).save_pretrained(tmp_path)
    assert family.to_json(ours) == family.to_json(BertConfig.from_pretrained(tmp_path))
