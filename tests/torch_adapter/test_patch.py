"""Patched Transformers models against unpatched ones."""

import copy
import inspect
import itertools
import pickle
import re

import pytest
import torch
import transformers
from support.packages import needs
from support.torch_tensors import assert_tensors_close
from support.transformers_models import (
    IS_VERSION_4,
    MASKS,
    VOCABULARY,
    assert_like_unpatched,
    make_batch,
    make_model,
    results,
)

from rawkernels.model.torch import patch, unpatch

HEADS = [
    "ForMaskedLM",
    "ForSequenceClassification",
    "ForTokenClassification",
    "ForMultipleChoice",
    "ForQuestionAnswering",
]


@pytest.mark.parametrize(
    ("family", "head"),
    [
        ("Bert", "ForMaskedLM"),
        ("Bert", "ForPreTraining"),
        ("Bert", "ForSequenceClassification"),
        ("Bert", "ForTokenClassification"),
        ("Bert", "ForMultipleChoice"),
        ("Bert", "ForQuestionAnswering"),
        ("Roberta", "ForMaskedLM"),
        ("Roberta", "ForSequenceClassification"),
        ("XLMRoberta", "ForMaskedLM"),
        ("XLMRoberta", "ForQuestionAnswering"),
        ("Electra", "ForPreTraining"),
        *itertools.product(["Camembert", "DistilBert", "Electra"], HEADS),
    ],
)
@pytest.mark.parametrize("mask", ["right", "left"])
def test_every_head(device, family, head, mask, calls):
    assert_like_unpatched(make_model(device, family, head), make_batch(device, mask, head, family))
    packed = mask == "right" and head != "ForQuestionAnswering"
    assert [len(shape) for shape in calls] == [2 if packed else 3]


@pytest.mark.parametrize("mask", MASKS)
def test_hidden_states(device, mask):
    model, batch = make_model(device, head="Model", hidden_act="gelu_new"), make_batch(device, mask, "Model")
    assert_like_unpatched(
        model, batch, loss_of=lambda out: out.pooler_output.sum(), output_hidden_states=True
    )


@pytest.mark.parametrize("family", ["Camembert", "DistilBert", "Electra"])
def test_other_families_return_what_they_did(device, family):
    model, batch = make_model(device, family, "Model"), make_batch(device, "full", "Model", family)
    patched = patch(copy.deepcopy(model))
    assert type(patched(**batch)) is type(model(**batch))
    assert_like_unpatched(model, batch, loss_of=lambda out: out[0].sin().sum(), output_hidden_states=True)


@pytest.mark.parametrize("head", ["Model", "ForSequenceClassification"])
def test_tuples_have_the_same_members(device, head):
    model, batch = make_model(device, "Roberta", head), make_batch(device, "full", head)
    model.base_model.pooler = None
    options = {"return_dict": False, "output_hidden_states": True}
    expected = model(**batch, **options)
    torch.testing.assert_close(patch(model)(**batch, **options), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", ["Bert", "DistilBert", "Electra"])
@pytest.mark.parametrize("head", ["ForMaskedLM", "ForTokenClassification"])
def test_labels_on_padding(device, family, head):
    batch = make_batch(device, head=head, family=family)
    assert_like_unpatched(make_model(device, family, head), batch | {"labels": batch["input_ids"] % 2})


def test_electras_summary_of_all_positions(device):
    model = make_model(device, "Electra", "ForMultipleChoice", summary_type="mean")
    assert_like_unpatched(model, make_batch(device, head="ForMultipleChoice"))


def test_distilberts_own_loss_function(device):
    model = make_model(device, "DistilBert")
    model.mlm_loss_fct.label_smoothing = 0.3
    assert_like_unpatched(model, make_batch(device, family="DistilBert"))


@pytest.mark.parametrize(("family", "drops"), [("Bert", True), ("DistilBert", False)])
def test_only_distilbert_has_no_dropout_on_the_attention_branch(device, family, drops):
    model = make_model(
        device, family, "Model", **{"dropout" if family == "DistilBert" else "hidden_dropout_prob": 0.5}
    )
    model.embeddings.eval()
    batch = make_batch(device, head="Model", family=family)
    patch(model)
    assert not torch.equal(model(**batch)[0], model(**batch)[0])
    for name, parameter in model.named_parameters():
        if re.search(r"ffn\.lin2|\d\.output\.dense", name):  # leaves the feed-forward nothing to drop
            parameter.data.zero_()
    assert torch.equal(model(**batch)[0], model(**batch)[0]) != drops


def test_a_loss_of_one_s_own_on_the_logits(device):
    batch = make_batch(device)
    del batch["labels"]
    assert_like_unpatched(
        make_model(device), batch, loss_of=lambda out: out.logits.view(-1, VOCABULARY)[0].std()
    )


@pytest.mark.skipif(IS_VERSION_4, reason="Unpatched, it takes no 4-D mask")
def test_embeddings_and_a_4d_mask_as_input(device):
    model = make_model(device, head="Model")
    inputs = {
        "inputs_embeds": torch.randn(2, 5, 32, device=device),
        "attention_mask": torch.randn(2, 1, 5, 5, device=device),
    }
    expected = dict(model(**inputs))
    assert_tensors_close(dict(patch(model)(**inputs)), expected, 1e-4)
    inputs["attention_mask"].requires_grad_()  # unpatched, it would get one
    with pytest.raises(ValueError, match="attention_mask: got one that requires a gradient"):
        model(**inputs)


def test_padding_is_zeros_unless_it_is_not_skipped(device):
    model, batch = make_model(device, head="Model"), make_batch(device, head="Model")
    expected = dict(model(**batch))
    assert not patch(model)(**batch).last_hidden_state[batch["attention_mask"] == 0].any()
    assert_tensors_close(dict(patch(model, skip_padding=False)(**batch)), expected, 1e-4)


def test_autocast(device):
    model, batch = make_model(device), make_batch(device)
    expected = results(model, batch)
    with torch.autocast(device.type, torch.bfloat16):
        assert_tensors_close(results(patch(model), batch), expected, 5e-2, floor=1e-2)


def test_frozen_lower_layers_get_no_backward_pass(device, calls):
    model = make_model(device, head="ForSequenceClassification")
    for module in (model.bert.embeddings, model.bert.encoder.layer[0]):
        module.requires_grad_(False)
    assert_like_unpatched(model, make_batch(device, head="ForSequenceClassification"))
    assert len(calls) == 2


@pytest.mark.parametrize("frozen", ["dense.weight", "self.", "key.", "LayerNorm", "layer.1.intermediate"])
def test_frozen_weights_leave_the_other_gradients_right(device, frozen):
    model = make_model(device)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(frozen not in name)
    with torch.autograd.set_detect_anomaly(True):
        assert_like_unpatched(model, make_batch(device))


def test_gradient_checkpointing(device, calls):
    model, batch = patch(make_model(device, hidden_dropout_prob=0.3)), make_batch(device)
    torch.manual_seed(1)
    expected = results(model, batch, output_hidden_states=True)
    model.gradient_checkpointing_enable()
    torch.manual_seed(1)
    assert_tensors_close(results(model, batch, output_hidden_states=True), expected, 1e-5, floor=1e-2)
    assert len(calls) == 3 + 6


@pytest.mark.parametrize("implementation", ["eager", "sdpa"])
def test_dropout_follows_the_modules(device, implementation):
    model, batch = make_model(device, attn_implementation=implementation), make_batch(device)

    def is_random(model):
        attention = model.bert.encoder.layer[1].attention.self
        attention.dropout.p = 0.5
        changes = model.train, model.eval, attention.dropout.train, attention.train
        return [change() and bool(model(**batch).loss != model(**batch).loss) for change in changes]

    assert is_random(patch(copy.deepcopy(model))) == is_random(model)
    assert implementation == "sdpa" or is_random(patch(model))[:2] == [True, False]


def test_saving_copying_and_calling_conventions(device, tmp_path, calls):
    model, batch = make_model(device).eval(), make_batch(device)
    keys, signature, loss = list(model.state_dict()), inspect.signature(model.forward), model(**batch).loss
    assert patch(patch(model)) is model
    assert list(model.state_dict()) == keys and inspect.signature(model.forward) == signature
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path).to(device)
    assert loaded.config.architectures == ["BertForMaskedLM"] and loaded(**batch).loss == loss and not calls
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        output = other(
            batch["input_ids"],
            batch["attention_mask"],
            batch["token_type_ids"],
            labels=batch["labels"],
            return_dict=False,
        )
        assert type(output) is tuple and output[0].item() == pytest.approx(loss.item(), rel=1e-5)
    assert len(calls) == 2


@pytest.mark.parametrize("head", ["ForMaskedLM", "ForTokenClassification"])
def test_unpatch(device, head, calls):
    model, batch = make_model(device, head=head), make_batch(device, head=head)
    kinds, attributes = list(map(type, model.modules())), set(vars(model.bert))
    expected = model(**batch).logits
    held = patch(model).forward  # as by Accelerate's wrapper
    assert unpatch(unpatch(model)) is model
    assert list(map(type, model.modules())) == kinds and set(vars(model.bert)) == attributes
    assert torch.equal(model(**batch).logits, expected) and torch.equal(held(**batch).logits, expected)
    assert not calls and b"rawkernels" not in pickle.dumps(model)
    patch(model)(**batch)
    assert len(calls) == 1


def test_compiled(device):
    model, batch = (
        make_model(device, head="ForSequenceClassification"),
        make_batch(device, head="ForSequenceClassification"),
    )
    expected = results(model, batch)
    patch(model).compile(backend="eager")
    assert_tensors_close(results(model, batch), expected, 1e-4, floor=1e-2)


def test_trainer(device, tmp_path):
    needs("accelerate")  # for Trainer
    model, batch = make_model("cpu"), make_batch("cpu")
    rows = [{name: tensor[i] for name, tensor in batch.items()} | {"unused": "text"} for i in range(4)]
    options = {
        "max_steps": 3,
        "optim": "sgd",
        "learning_rate": 0.1,
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    arguments = transformers.TrainingArguments(
        tmp_path, use_cpu=device.type == "cpu", report_to=[], **options
    )
    models, losses = (model, patch(copy.deepcopy(model))), []
    for each in models:
        trainer = transformers.Trainer(each, arguments, train_dataset=rows, eval_dataset=rows)
        losses.append((trainer.train().training_loss, trainer.evaluate()["eval_loss"]))
    assert losses[1] == pytest.approx(losses[0], rel=1e-4)
    assert_tensors_close(models[1].state_dict(), model.state_dict(), 1e-4)


@pytest.fixture
def sentence_model(device, tmp_path):
    library = needs("sentence_transformers")
    make_model("cpu", head="Model").save_pretrained(tmp_path)
    (tmp_path / "vocab.txt").write_text(
        "\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "c"])
    )
    transformers.BertTokenizer.from_pretrained(tmp_path).save_pretrained(tmp_path)
    return library.SentenceTransformer(str(tmp_path), device=str(device))


def test_sentence_transformer(sentence_model, calls):
    model, texts = sentence_model, ["a b c a b", "c"]
    expected = model.encode(texts, convert_to_tensor=True)
    assert_tensors_close({"y": patch(model).encode(texts, convert_to_tensor=True)}, {"y": expected}, 1e-4)
    assert [len(shape) for shape in calls] == [2]


class MixesNeighbours(torch.nn.Module):
    def forward(self, features):
        return features | {"token_embeddings": features["token_embeddings"].roll(-1, 1)}


@pytest.mark.parametrize("change", ["no pooling", "a module before it"])
def test_a_sentence_transformer_that_reads_masked_tokens(device, sentence_model, change):
    model, batch = sentence_model, make_batch(device, head="Model")
    if change == "no pooling":  # as in ColBERT
        del model[1]
    else:
        model.insert(1, MixesNeighbours())
    expected = model(dict(batch))["token_embeddings"]
    assert_tensors_close({"y": patch(model)(dict(batch))["token_embeddings"]}, {"y": expected}, 1e-4)


@pytest.mark.parametrize(
    "fields",
    [{"hidden_act": "relu"}, {"is_decoder": True}, {"position_embedding_type": "relative_key"}],
    ids=str,
)
def test_a_refused_model_is_left_as_it_was(fields):
    models = torch.nn.ModuleList([make_model("cpu"), make_model("cpu", head="Model", **fields)])
    with pytest.raises(ValueError, match=f"cannot honour {next(iter(fields))}"):
        patch(models)
    assert type(models[0].bert) is transformers.BertModel


def test_an_old_transformers_is_refused_by_its_version(monkeypatch):
    model = make_model("cpu")
    monkeypatch.setattr("transformers.__version__", "4.46.0.dev0")
    with pytest.raises(ValueError, match=r"got version 4\.46, expected 4\.57 or later"):
        patch(model)


def test_other_models_are_refused():
    with pytest.raises(ValueError, match="got a Linear"):
        patch(torch.nn.Linear(2, 2))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("output_attentions", True),
        ("encoder_hidden_states", torch.ones(1, 3, 32)),
        ("head_mask", torch.ones(2)),
        ("position_ids", torch.tensor([[0, 1, 0]])),
    ],
)
def test_arguments_are_refused_by_name(name, value):
    with pytest.raises(ValueError, match=f"cannot honour {name}"):
        patch(make_model("cpu"))(torch.tensor([[5, 6, 7]]), **{name: value})


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda layer: setattr(layer.attention.self, "scaling", 1 / 16), "scaling of 0.0625"),
        (lambda layer: setattr(layer.attention.self, "is_causal", True), "causal attention"),
        (lambda layer: setattr(layer.output.dense, "weight", layer.intermediate.dense.weight), "shapes"),
    ],
    ids=["scaling", "causal", "transposed"],
)
def test_later_changes_to_a_layer_are_refused_not_ignored(change, said):
    model = patch(make_model("cpu"))
    change(model.bert.encoder.layer[1])
    with pytest.raises(ValueError, match=rf"layer\.1: got .*{said}"):
        model(**make_batch("cpu"))


def test_shared_layers_and_tied_parameters(device):
    model = make_model(device)
    layers = model.bert.encoder.layer
    layers[2], layers[1].attention.self.key.weight = layers[0], layers[1].attention.self.query.weight
    assert_like_unpatched(model, make_batch(device))


def test_later_hooks_and_adapters_are_refused_not_skipped():
    model, batch = patch(make_model("cpu")), make_batch("cpu")
    attention = model.bert.encoder.layer[2].attention.self
    with attention.key.register_forward_hook(lambda *_: None), pytest.raises(ValueError, match=r"self\.key"):
        model(**batch)
    attention.query = torch.nn.Sequential(attention.query)
    with pytest.raises(ValueError, match=r"layer\.2\.attention\.self\.query: got a .*Sequential"):
        model(**batch)
