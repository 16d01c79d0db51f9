"""Each family against Transformers, starting from a folder that Transformers made. A new one adds a row."""

import json

import numpy as np
import pytest
import torch
import transformers
from support.closeness import assert_close
from support.peers import in_transformers, peer_class, peer_gradients
from support.tiny_bert import LABELS, VOCABULARY, gradients, random_batch, tiny_config

from rawkernels._records import Dropout
from rawkernels.model import Bert, BertConfig
from rawkernels.model._families import MODEL_TYPES

# Each dropout has a rate of its own, so that the sites can be told apart.
LIKE_BERT = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 3, "intermediate_size": 72}
LIKE_BERT |= {"hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.2, "classifier_dropout": 0.3}
LIKE_BERT |= {"hidden_act": "gelu_new", "layer_norm_eps": 1e-3}
CONFIGS = {
    "bert": LIKE_BERT,
    "roberta": LIKE_BERT,
    "xlm-roberta": LIKE_BERT,
    "distilbert": {"dim": 48, "n_layers": 2, "n_heads": 3, "hidden_dim": 72, "activation": "gelu_new"}
    | {"dropout": 0.1, "attention_dropout": 0.2, "seq_classif_dropout": 0.3, "layer_norm_eps": 1.0},
    "electra": LIKE_BERT | {"embedding_size": 20},
    "camembert": LIKE_BERT,
}
each_family = pytest.mark.parametrize("model_type", CONFIGS)
each_head = pytest.mark.parametrize("head", [None, "classify", "tag", "mlm"])


def published(folder, model_type, head, **changes):
    torch.manual_seed(0)
    settings = {"vocab_size": VOCABULARY, "max_position_embeddings": 40, "num_labels": LABELS}
    config = transformers.AutoConfig.for_model(model_type, **settings | CONFIGS[model_type] | changes)
    peer = peer_class(head).from_config(config, attn_implementation="eager")
    with torch.no_grad():
        for parameter in peer.parameters():
            parameter += 0.15 * torch.randn_like(parameter)
    peer.save_pretrained(folder)
    return peer.double().eval()


def padded_batch(bert):
    ids, mask, labels = random_batch(bert.head, (13, 4, 9, 11))
    arguments = {"input_ids": np.where(mask, ids, bert.config.pad_token_id), "attention_mask": mask}
    if bert.config.type_vocab_size:
        arguments["token_type_ids"] = (np.arange(13) > 5) * np.ones_like(ids)
    return arguments, labels


def as_tensors(arguments):
    return {name: torch.tensor(array) for name, array in arguments.items()}


def test_every_family_is_tested():
    assert set(CONFIGS) == set(MODEL_TYPES)


@each_family
@each_head
def test_outputs_and_gradients_match_and_the_saved_folder_opens(backend, tmp_path, model_type, head):
    peer = published(tmp_path / "theirs", model_type, head)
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


@each_family
@each_head
def test_dropout_is_where_transformers_has_it(tmp_path, monkeypatch, model_type, head):
    peer = published(tmp_path, model_type, head).train()
    bert = Bert.from_pretrained(tmp_path, head, backend="numpy").train()
    theirs, ours, threshold = [], {}, Dropout.threshold.fget
    monkeypatch.setattr(torch.nn.functional, "dropout", lambda x, p, *_, **__: theirs.append(p) or x)
    recording = property(lambda self: ours.update({self.site: self.probability}) or threshold(self))
    monkeypatch.setattr(Dropout, "threshold", recording)
    arguments, _ = padded_batch(bert)
    peer(**as_tensors(arguments))
    bert(**arguments)
    assert list(ours.values()) == theirs


@each_family
@each_head
def test_a_new_model_opens_in_transformers(tmp_path, model_type, head):
    bert = Bert(tiny_config(model_type), head, backend="numpy").eval()
    ids = random_batch(None)[0]
    expected = in_transformers(bert, tmp_path)(torch.tensor(ids))[0].detach()
    assert_close("outputs", bert(ids), expected, 1e-4)


@each_family
def test_settings_that_a_file_leaves_out_are_transformers_defaults(tmp_path, model_type):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    ours = BertConfig.from_pretrained(tmp_path)
    transformers.AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    assert ours == BertConfig.from_pretrained(tmp_path)
