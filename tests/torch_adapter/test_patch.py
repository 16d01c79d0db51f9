"""Patched Transformers models against unpatched ones."""

import copy
import inspect
import pickle

import pytest
import torch
import transformers
from support.packages import needs
from support.torch_tensors import assert_tensors_close

from rawkernels.model.torch import _patch, patch

VOCABULARY = 53
MASKS = {
    "none": None,
    "full": [[1] * 7] * 4,
    "right": [[1] * n + [0] * (7 - n) for n in (7, 3, 1, 6)],
    "holes": [[1, 0, 1, 1, 0, 1, 0], [1] * 7, [1, 0, 0, 0, 0, 0, 1], [1, 1, 0, 1, 1, 1, 1]],
    "left": [[0] * (7 - n) + [1] * n for n in (7, 3, 1, 6)],
}


def make_model(device, family="Bert", head="ForMaskedLM", **fields):
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 44, "num_hidden_layers": 3}
    rest = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "max_position_embeddings": 16}
    config = getattr(transformers, f"{family}Config")(vocab_size=VOCABULARY, **sizes | rest | fields)
    model = getattr(transformers, family + head)(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.15 * torch.randn_like(parameter)
    return model.to(device)


def make_batch(device, mask="right", head="ForMaskedLM"):
    ids = torch.randint(2, VOCABULARY, (4, 7))
    batch = {"input_ids": ids, "token_type_ids": ids % 2}
    real = torch.tensor(MASKS[mask] or MASKS["full"])
    if MASKS[mask]:
        batch["attention_mask"] = real
    scored = (real == 1) & (ids % 3 > 0)
    if head == "ForMultipleChoice":
        batch = {name: tensor.view(2, 2, 7) for name, tensor in batch.items()}
    batch |= {
        "ForMaskedLM": {"labels": ids.where(scored, -100)},
        "ForPreTraining": {"labels": ids.where(scored, -100), "next_sentence_label": ids[:, 0] % 2},
        "ForTokenClassification": {"labels": (ids % 2).where(scored, -100)},
        "ForSequenceClassification": {"labels": ids[:, 0] % 2},
        "ForMultipleChoice": {"labels": ids[:2, 0] % 2},
        "ForQuestionAnswering": {"start_positions": ids[:, 0] * 0, "end_positions": ids[:, 0] * 0},
        "Model": {},
    }[head]
    return {name: tensor.to(device) for name, tensor in batch.items()}


def results(model, batch, loss_of=lambda output: output.loss, **options):
    """The outputs on real tokens, and the gradients."""
    model.zero_grad()
    output, found = model(**batch, **options), {}
    loss_of(output).backward()
    real = batch.get("attention_mask", torch.ones_like(batch["token_type_ids"])) != 0
    for name, value in output.items():
        for i, tensor in enumerate(value if isinstance(value, tuple) else [value]):
            found[f"{name} {i}"] = tensor[real] if tensor.shape[:2] == real.shape else tensor
    return found | {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_like_unpatched(model, batch, tolerance=1e-4, **options):
    expected = results(model, batch, **options)
    actual = results(patch(copy.deepcopy(model)), batch, **options)
    assert_tensors_close(actual, expected, tolerance, floor=1e-2)  # some gradients are 0 but for rounding


@pytest.fixture
def calls(monkeypatch):
    """The shape of the input of each call of the operator."""
    shapes, run_layers = [], _patch.run_layers
    monkeypatch.setattr(_patch, "run_layers", lambda x, *rest: shapes.append(x.shape) or run_layers(x, *rest))
    return shapes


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
    ],
)
@pytest.mark.parametrize("mask", ["right", "left"])
def test_every_head(device, family, head, mask, calls):
    assert_like_unpatched(make_model(device, family, head), make_batch(device, mask, head))
    packed = mask == "right" and head != "ForQuestionAnswering"
    assert [len(shape) for shape in calls] == [2 if packed else 3]


@pytest.mark.parametrize("mask", MASKS)
def test_hidden_states(device, mask):
    model, batch = make_model(device, head="Model", hidden_act="gelu_new"), make_batch(device, mask, "Model")
    assert_like_unpatched(
        model, batch, loss_of=lambda out: out.pooler_output.sum(), output_hidden_states=True
    )


@pytest.mark.parametrize("head", ["ForMaskedLM", "ForTokenClassification"])
def test_labels_on_padding(device, head):
    batch = make_batch(device, head=head)
    assert_like_unpatched(make_model(device, head=head), batch | {"labels": batch["token_type_ids"]})


def test_a_loss_of_one_s_own_on_the_logits(device):
    batch = make_batch(device)
    del batch["labels"]
    assert_like_unpatched(
        make_model(device), batch, loss_of=lambda out: out.logits.view(-1, VOCABULARY)[0].std()
    )


def test_embeddings_and_a_4d_mask_as_input(device):
    model = make_model(device, head="Model")
    inputs = {
        "inputs_embeds": torch.randn(2, 5, 32, device=device),
        "attention_mask": torch.randn(2, 1, 5, 5, device=device),
    }
    expected = dict(model(**inputs))
    assert_tensors_close(dict(patch(model)(**inputs)), expected, 1e-4)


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


def test_gradient_checkpointing(device, calls):
    model, batch = patch(make_model(device, hidden_dropout_prob=0.3)), make_batch(device)
    torch.manual_seed(1)
    expected = results(model, batch, output_hidden_states=True)
    model.gradient_checkpointing_enable()
    torch.manual_seed(1)
    assert_tensors_close(results(model, batch, output_hidden_states=True), expected, 1e-5, floor=1e-2)
    assert len(calls) == 3 + 6


def test_dropout_follows_the_modules(device):
    model, batch = patch(make_model(device)), make_batch(device)
    model.bert.encoder.layer[1].attention.self.dropout.p = 0.5
    assert model(**batch).loss != model(**batch).loss
    assert model.eval()(**batch).loss == model(**batch).loss
    model.bert.encoder.layer[1].attention.self.dropout.train()  # Transformers asks the attention's own mode
    assert model(**batch).loss == model(**batch).loss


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


def test_sentence_transformer(device, tmp_path, calls):
    library = needs("sentence_transformers")
    make_model("cpu", head="Model").save_pretrained(tmp_path)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", "c"]
    transformers.BertTokenizer(vocab={word: i for i, word in enumerate(words)}).save_pretrained(tmp_path)
    model, texts = library.SentenceTransformer(str(tmp_path), device=str(device)), ["a b c a b", "c"]
    expected = model.encode(texts, convert_to_tensor=True)
    assert_tensors_close({"y": patch(model).encode(texts, convert_to_tensor=True)}, {"y": expected}, 1e-4)
    assert [len(shape) for shape in calls] == [2]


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
