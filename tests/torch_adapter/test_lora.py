"""Patched models with PEFT's LoRA against unpatched ones."""

import copy

import pytest
import torch
from support.packages import needs
from support.torch_tensors import assert_tensors_close
from support.transformers_models import assert_like_unpatched, make_batch, make_model, results

from rawkernels.model._adapters.replay import Replays
from rawkernels.model._layers.weights import Linear
from rawkernels.model.torch import _launch, patch, unpatch

peft = needs("peft")

HEAD = "ForSequenceClassification"


def config(**options):
    """B does not start at zero, or A would have no gradient."""
    defaults = {"r": 4, "lora_alpha": 6, "target_modules": ["query", "value"], "init_lora_weights": False}
    return peft.LoraConfig(**defaults | options)


def with_lora(model, **options):
    torch.manual_seed(1)
    return peft.get_peft_model(model, config(**options))


@pytest.mark.parametrize(
    ("family", "head", "options"),
    [
        ("Bert", HEAD, {"task_type": "SEQ_CLS"}),
        ("Bert", HEAD, {"target_modules": "all-linear", "use_rslora": True, "bias": "all"}),
        ("Bert", HEAD, {"layers_to_transform": [1], "lora_bias": True}),
        ("Bert", "ForMaskedLM", {"target_modules": ["dense", "word_embeddings"]}),
        ("Roberta", "ForTokenClassification", {"task_type": "TOKEN_CLS", "rank_pattern": {"query": 2}}),
        ("DistilBert", HEAD, {"target_modules": ["q_lin", "lin2"]}),
    ],
)
def test_before_or_after_get_peft_model(device, family, head, options, calls):
    model, batch = make_model(device, family, head), make_batch(device, head=head, family=family)
    patched_first = with_lora(patch(copy.deepcopy(model)), **options)
    expected = results(model := with_lora(model, **options), batch)
    assert any("lora_A" in name for name in expected)
    for patched in patched_first, patch(model):
        calls.clear()
        assert_tensors_close(results(patched, batch), expected, 1e-4, floor=1e-2)
        assert calls
    assert_tensors_close(results(unpatch(model), batch), expected, 1e-6, floor=1e-2)


def test_only_adapted_weights_have_their_gradients_computed(device, monkeypatch):
    products, grad_weight = [], Linear.grad_weight

    def counting(linear, *arguments):
        products.append(None if linear.dweight is None else linear.dweight.shape)
        grad_weight(linear, *arguments)

    monkeypatch.setattr(Linear, "grad_weight", counting)
    monkeypatch.setattr(_launch, "_REPLAYS", Replays())
    results(patch(with_lora(make_model(device))), make_batch(device))
    assert products == [None, None, None, (96, 32)] * 3


def test_adapters_that_are_switched_combined_disabled_or_merged(device):
    model, batch = with_lora(make_model(device, head=HEAD)), make_batch(device, head=HEAD)
    model.add_adapter("other", config(target_modules=["key", "value"]))
    models = model, patch(copy.deepcopy(model))

    def disabled(model):
        with model.disable_adapter():
            return model(**batch).logits

    for action in (
        disabled,
        lambda model: model.set_adapter("other"),
        lambda model: model.base_model.set_adapter(["default", "other"]),
        lambda model: model.merge_adapter(),
        disabled,
        lambda model: model.merge_and_unload()(**batch).logits,
    ):
        expected, actual = ([action(each), each(**batch).logits] for each in models)
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(device, reentrant):
    model = make_model(device, head=HEAD)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_like_unpatched(with_lora(model), make_batch(device, head=HEAD))


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
def test_in_16_bits_with_float32_adapters(device, stored):
    model, batch = with_lora(make_model(device).bfloat16().float()), make_batch(device)
    expected = results(model, batch)
    for parameter in model.parameters():
        parameter.data = parameter.data if parameter.requires_grad else parameter.data.to(stored)
    with torch.autocast(device.type, torch.bfloat16):
        assert_tensors_close(results(patch(model), batch), expected, 5e-2, floor=1e-2)


def test_lora_dropout_is_refused_only_in_training(device):
    model, batch = with_lora(make_model(device), lora_dropout=0.1), make_batch(device)
    assert_like_unpatched(model.eval(), batch)
    with pytest.raises(ValueError, match=r"lora_dropout: got 0\.1 in training"):
        patch(model).train()(**batch)


def test_what_no_merged_weight_gives_is_refused():
    with pytest.raises(ValueError, match=r"self\.query: got a Dora"):
        patch(with_lora(make_model("cpu"), use_dora=True))
    with pytest.raises(ValueError, match=r"got a peft\.tuners\.ia3"):
        patch(peft.get_peft_model(make_model("cpu"), peft.IA3Config()))
    model, batch = patch(with_lora(make_model("cpu"))).eval(), make_batch("cpu")
    with pytest.raises(ValueError, match="hooks"):
        model(**batch, adapter_names=["default", "__base__"] * 2)
    model = patch(with_lora(make_model("cpu")))
    model.bert.encoder.layer[0].attention.self.value.lora_B["default"].register_forward_hook(print)
    with pytest.raises(ValueError, match=r"value\.lora_B: got a module with hooks"):
        model(**batch)
