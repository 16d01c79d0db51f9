"""Patched ModernBERT, DeBERTa-v3, MPNet, EuroBERT and Qwen3 against unpatched ones."""

import copy
import pickle

import pytest
import torch
import transformers
from support.conformance import needs_features
from support.packages import needs
from support.tiny_bert import features_of
from support.torch_tensors import assert_tensors_close
from support.transformers_models import (
    IS_VERSION_4,
    NEWER_FAMILIES,
    assert_like_unpatched,
    make_batch,
    make_model,
    results,
)
from torch.utils._python_dispatch import TorchDispatchMode

from rawkernels.model.torch import patch, unpatch

CLASSIFIER, TAGGER, ANSWERER = "ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering"
each_family = pytest.mark.parametrize("family", NEWER_FAMILIES)


def needs_version(family):
    if IS_VERSION_4 and family in ("ModernBert", "EuroBert"):
        pytest.skip("It needs Transformers 5")


@pytest.fixture
def make(backend, device):
    """A model and a batch for it."""

    def make(family, head, mask="right", **fields):
        needs_version(family)
        model = make_model(device, family, head, **fields)
        needs_features(backend, *features_of(model.config.model_type))
        return model, make_batch(device, mask, head, family)

    return make


def real_states(batch):
    return lambda output: output[0][batch["attention_mask"] == 1].sin().sum()


@pytest.mark.parametrize(
    ("family", "head"),
    [
        (family, head)
        for family in NEWER_FAMILIES
        for head in ("ForMaskedLM", CLASSIFIER, TAGGER, ANSWERER, "ForMultipleChoice")
        if hasattr(transformers, family + head)
    ],
)
@pytest.mark.parametrize("mask", ["right", "left"])
def test_every_head(make, family, head, mask, calls):
    assert_like_unpatched(*make(family, head, mask))
    packed = head != ANSWERER and (mask == "right" or family == "Qwen3")
    assert {len(shape) for shape in calls} == {2 if packed else 3}


@each_family
@pytest.mark.parametrize("mask", ["full", "holes"])
def test_hidden_states(make, family, mask):
    model, batch = make(family, "Model", mask)
    assert type(patch(copy.deepcopy(model))(**batch)) is type(model(**batch))
    assert_like_unpatched(model, batch, loss_of=real_states(batch), output_hidden_states=True)


@pytest.mark.parametrize("family", ["DebertaV2", "MPNet", "ModernBert"])
def test_distances_past_every_bucket(make, device, family):
    model, _ = make(family, "Model", max_position_embeddings=112)
    mask = torch.arange(110, device=device) < torch.tensor([[110], [37]], device=device)
    batch = {"input_ids": torch.randint(2, 53, mask.shape, device=device), "attention_mask": mask.long()}
    assert_like_unpatched(model, batch, loss_of=real_states(batch))


@pytest.mark.parametrize(
    ("family", "head", "fields"),
    [
        ("ModernBert", "ForMaskedLM", {"sparse_prediction": True, "position_embedding_type": "sans_pos"}),
        ("ModernBert", CLASSIFIER, {"attention_bias": True, "mlp_bias": True, "norm_bias": True}),
        ("DebertaV2", "ForMaskedLM", {"legacy": IS_VERSION_4, "position_biased_input": True}),
        ("DebertaV2", TAGGER, {"position_buckets": -1, "max_relative_positions": 3, "norm_rel_ebd": "none"}),
        ("EuroBert", "ForMaskedLM", {"attention_bias": True, "mlp_bias": True, "head_dim": 12}),
        ("Qwen3", CLASSIFIER, {"attention_bias": True, "pad_token_id": 0}),  # so it reads padding
    ],
    ids=str,
)
def test_other_settings(make, family, head, fields):
    assert_like_unpatched(*make(family, head, **fields))


@pytest.mark.parametrize("family", ["ModernBert", "EuroBert", "Qwen3"])
def test_given_positions_and_changed_frequencies(make, device, family):
    model, batch = make(family, TAGGER)
    for buffer in model.base_model.rotary_emb.buffers():
        buffer *= 0.7
    assert_like_unpatched(model, batch | {"position_ids": torch.randint(50, (4, 7), device=device)})


def test_only_the_layers_that_the_config_counts_run(make):
    model, batch = make("Qwen3", TAGGER)
    model.config.num_hidden_layers = 2
    assert_like_unpatched(model, batch)


@pytest.mark.parametrize("family", ["ModernBert", "EuroBert"])
def test_trainers_count_of_tokens_and_a_loss_function_of_ones_own(make, family):
    model, batch = make(family, "ForMaskedLM")
    assert_like_unpatched(model, batch, num_items_in_batch=100)
    model.loss_function = lambda logits, labels, **_: logits[:, 0].square().mean()
    assert_like_unpatched(model, batch)


@each_family
def test_tuples_pickles_and_unpatch(make, family, calls):
    model, batch = make(family, TAGGER, "full")
    kinds, options = list(map(type, model.modules())), {"return_dict": False, "output_hidden_states": True}
    expected = copy.deepcopy(model)(**batch, **options)  # Transformers' hooks cannot be pickled
    actual = pickle.loads(pickle.dumps(patch(model)))(**batch, **options)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    assert calls and list(map(type, unpatch(model).modules())) == kinds


@each_family
def test_autocast(make, device, family):
    model, batch = make(family, TAGGER)
    expected = results(model, batch)
    with torch.autocast(device.type, torch.bfloat16):
        assert_tensors_close(results(patch(model), batch), expected, 5e-2, floor=1e-2)


@pytest.mark.parametrize(
    ("family", "path", "attribute"),
    [
        ("ModernBert", "layers.1.mlp.drop", "p"),
        ("ModernBert", "layers.1.attn", "attention_dropout"),
        ("DebertaV2", "encoder.layer.1.attention.self.pos_dropout", "p"),
        ("MPNet", "encoder.layer.1.attention.dropout", "p"),
        ("Qwen3", "layers.1.self_attn", "attention_dropout"),
    ],
)
def test_each_dropout_is_followed_and_drawn_alike_when_checkpointed(make, family, path, attribute):
    model, batch = make(family, TAGGER)
    plain = patch(model)(**batch).loss
    setattr(model.base_model.get_submodule(path), attribute, 0.5)
    assert model.eval()(**batch).loss.item() == pytest.approx(plain.item(), 1e-6)
    torch.manual_seed(1)
    expected = results(model.train(), batch)
    assert expected["loss 0"].item() != pytest.approx(plain.item(), 1e-5)
    if model.supports_gradient_checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": True})
        torch.manual_seed(1)
        assert_tensors_close(results(model, batch), expected, 1e-5, floor=1e-2)


@pytest.mark.parametrize("family", ["DebertaV2", "Qwen3"])
def test_the_registered_operator_gives_the_same(make, family):
    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments, keywords=None):
            return function(*arguments, **keywords or {})

    model, batch = make(family, TAGGER)
    with torch.inference_mode():  # what it leaves in a cache must serve training too
        patch(model)(**batch)
    expected = results(model, batch)
    with Watching():
        assert_tensors_close(results(model, batch), expected, 1e-6, floor=1e-2)


@each_family
@pytest.mark.filterwarnings("ignore:.*lora_bias")
def test_lora(make, family):
    peft, (model, batch) = needs("peft"), make(family, TAGGER, "left")
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, lora_bias=True)
    assert_like_unpatched(peft.get_peft_model(model, config), batch)


@pytest.mark.parametrize(
    ("family", "head", "fields", "name"),
    [
        ("DebertaV2", "Model", {"conv_kernel_size": 3}, "conv_kernel_size"),
        ("DebertaV2", "Model", {"share_att_key": False}, "share_att_key"),
        ("DebertaV2", "Model", {"relative_attention": False}, "relative_attention"),
        ("DebertaV2", "Model", {"pos_att_type": "c2p"}, "pos_att_type"),
        ("EuroBert", "Model", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, "rope_type"),
        ("Qwen3", "Model", {"use_sliding_window": True, "max_window_layers": 1}, "use_sliding_window"),
        ("Qwen3", "Model", {"is_causal": False}, "is_causal"),
        ("Qwen3", "Model", {"is_causal": None}, "is_causal"),
        ("Qwen3", "ForCausalLM", {"use_cache": True}, "use_cache"),
    ],
    ids=str,
)
def test_settings_are_refused_by_name(family, head, fields, name):
    needs_version(family)
    with pytest.raises(ValueError, match=f"cannot honour {name}"):
        patch(make_model("cpu", family, head, **fields))


@pytest.mark.parametrize(
    ("family", "name", "value"),
    [
        *(
            (family, "attention_mask", torch.ones(1, 1, 3, 3))
            for family in ("ModernBert", "DebertaV2", "Qwen3")
        ),
        ("Qwen3", "attention_mask", {"full_attention": None}),
        ("Qwen3", "use_cache", True),
    ],
)
def test_arguments_are_refused_by_name(family, name, value):
    needs_version(family)
    with pytest.raises(ValueError, match=f"cannot honour {name}"):
        patch(make_model("cpu", family, "Model"))(torch.tensor([[5, 6, 7]]), **{name: value})
