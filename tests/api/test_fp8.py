"""Layers and models that train in FP8."""

import copy
import dataclasses
import json

import numpy as np
import pytest
from support.closeness import assert_all_same_bits, assert_same_bits
from support.fp8 import fetched, nearest, needs_fp8
from support.layer_steps import step
from support.tiny_bert import NEWER_TYPES, NO_DROPOUT, flat, gradients, random_batch, tiny_bert, tiny_config

import rawkernels as rk
from rawkernels.model import Adam, Bert, Encoder, Lamb, LayerConfig, TrainStep, TransformerLayer, profile
from rawkernels.model._network import batch

MEMORY_FLAGS = "normalize_invertible", "gelu_checkpoint", "attn_dropout_checkpoint"
X, DY = np.random.default_rng(0).standard_normal((2, 3, 23, 64)).astype("bfloat16")


@pytest.fixture
def backend(backend):
    needs_fp8(backend)
    return backend


def distance(actual, expected):
    actual, expected = (np.asarray(each, np.float64) for each in (actual, expected))
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def encoder(backend, **options):
    return Encoder(LayerConfig(64, 2, 96, **options), 2, backend, "bf16", initializer_range=0.1)


def fp8_bert(backend, head="mlm", dtype="bf16", model_type="bert", **changes):
    return tiny_bert(backend, head, dtype, model_type, fp8=True, **changes)


def gradients_of(bert, ids, mask, labels, **options):
    bert.forward(ids, mask, labels, **options)
    bert.backward()
    return gradients(bert)


def scales(model):
    return model.backend.to_numpy(model.params.fp8_scales)


@pytest.mark.parametrize("pre_norm", [False, True])
def test_the_first_step_is_as_near_to_16_bits_as_fp8_allows(backend, pre_norm):
    actual, expected = (
        step(encoder(backend, pre_layer_norm=pre_norm, fp8=fp8), X, DY) for fp8 in (True, False)
    )
    for name, values in expected.items():
        assert distance(actual[name], values) < 0.15, name
        if values.ndim == 2:  # 16 bits under FP8's name would be nearer
            assert distance(actual[name], values) > 0.03, name


@pytest.mark.parametrize("pre_norm", [False, True])
@pytest.mark.parametrize("flags", [MEMORY_FLAGS[:1], MEMORY_FLAGS[1:2], MEMORY_FLAGS])
def test_memory_flags_change_no_bit(backend, pre_norm, flags):
    plain, lean = (
        encoder(backend, pre_layer_norm=pre_norm, fp8=True, **dict.fromkeys(flags, on))
        for on in (False, True)
    )
    assert_all_same_bits(step(lean, X, DY), step(plain, X, DY))


@pytest.mark.parametrize("pre_norm", [False, True])
def test_a_deep_stack_needs_no_more_memory_than_in_16_bits(backend, pre_norm):
    config = LayerConfig(128, 2, pre_layer_norm=pre_norm)
    fp8, plain = (Encoder(dataclasses.replace(config, fp8=on), 12, backend, "bf16") for on in (True, False))
    assert fp8.workspace_size(32, 512) <= plain.workspace_size(32, 512)


@pytest.mark.parametrize("factor", [2.0**40, 2.0**-60])
def test_a_sudden_change_of_the_gradient_loses_nothing(backend, factor):
    layers = encoder(backend, fp8=True, attn_dropout=0, hidden_dropout=0)
    usual, sudden = step(layers, X, DY), step(layers, X, (DY.astype("f4") * factor).astype(DY.dtype))
    for name in usual.keys() - {"y"}:
        assert_same_bits(name, sudden[name].astype("f4") / factor, usual[name].astype("f4"))


def test_a_sudden_outlier_is_not_clipped(backend):
    """Scales from usual batches give what none give."""
    used, new = (
        encoder(backend, pre_layer_norm=False, fp8=True, attn_dropout=0, hidden_dropout=0) for _ in range(2)
    )
    x = X.copy()
    x[1, 4, 7] = 1000
    step(used, X, DY)
    assert distance(step(used, x, DY)["y"][1], step(new, x, DY)["y"][1]) < 0.02


@pytest.mark.parametrize("model_type", ["bert", *NEWER_TYPES])
def test_each_family(backend, model_type):
    data = random_batch("tag")
    actual = gradients_of(fp8_bert(backend, "tag", model_type=model_type), *data)
    expected = gradients_of(tiny_bert(backend, "tag", "bf16", model_type), *data)
    assert 0.02 < distance(flat(actual), flat(expected)) < 0.2
    for name, values in expected.items():
        if name.startswith("layers.") and values.ndim == 2:
            assert distance(actual[name], values) < 0.25, name


@pytest.mark.gpu
@pytest.mark.parametrize("model_type", ["bert", *NEWER_TYPES])
def test_a_model_is_nearer_to_the_emulation_than_to_16_bits(backend, model_type):
    """Not much nearer: each code that falls the other way changes many in the next product."""
    data = random_batch("tag", (130, 4, 77))
    actual, emulated = (
        flat(gradients_of(fp8_bert(each, "tag", model_type=model_type, num_hidden_layers=1), *data))
        for each in (backend, "numpy")
    )
    plain = flat(gradients_of(tiny_bert("numpy", "tag", "bf16", model_type, num_hidden_layers=1), *data))
    assert distance(actual, emulated) < 0.8 * distance(emulated, plain)


def test_filler_tokens_set_no_scale(backend):
    """They are token 0, which here has an outlier that no real token has."""
    ids, mask, _ = random_batch("mlm")
    assert batch.bucket(int(mask.sum())) > mask.sum()
    models = [fp8_bert(backend) for _ in range(2)]
    for bert, outlier in zip(models, (0, 1e4), strict=True):
        weights = bert.state_dict()
        for table in "words", "positions", "types":
            weights[f"embeddings.{table}"][:, 0] = 0
        weights["embeddings.words"][0, 0], weights["embeddings.norm_w"][0] = outlier, 8
        bert.load_state_dict(weights)
        bert.forward(ids, mask, for_backward=True)
    assert_same_bits("scales", *map(scales, models))


def test_evaluation_is_that_of_the_saved_model(backend, tmp_path):
    bert, data = fp8_bert(backend, "classify"), random_batch("classify")
    TrainStep(bert, Adam(bert.params))(*data)
    before = scales(bert)
    bert.eval().save_pretrained(tmp_path)
    assert "fp8" not in json.loads((tmp_path / "config.json").read_text())
    saved = Bert.from_pretrained(tmp_path, backend=backend, dtype="bf16")
    assert_same_bits("logits", *(backend.to_numpy(each.logits(*data[:2])) for each in (bert, saved)))
    assert_same_bits("scales", scales(bert), before)
    assert Bert.from_pretrained(tmp_path, backend=backend, dtype="bf16", fp8=True).config.fp8


def test_frozen_layers_and_accumulation(backend):
    data = random_batch("mlm")
    whole, frozen = (fp8_bert(backend, **NO_DROPOUT) for _ in range(2))
    expected = gradients_of(whole, *data)
    gradients_of(frozen.freeze("embeddings", "layers.0", "layers.1.inter_w"), *data)
    frozen.forward(*data)
    frozen.backward(accumulate=True)
    for name, values in gradients(frozen).items():
        wanted = expected[name] * (0 if name in frozen.frozen else 2)
        np.testing.assert_allclose(values, wanted, rtol=1e-5, atol=1e-7, err_msg=name)


def test_a_copy_and_a_state_go_on_with_the_same_bits(backend):
    bert, data = fp8_bert(backend), random_batch("mlm")
    optimizer = Adam(bert.params, lr=0.02)
    train = TrainStep(bert, optimizer)
    first = float(train(*data))
    for _ in range(5):
        train(*data)
    copied, loaded = copy.deepcopy(train), fp8_bert(backend)
    loaded.load_state_dict(bert.state_dict())
    loaded.passes, other = bert.passes, Adam(loaded.params, lr=0.02)
    other.load_state_dict(optimizer.state_dict())
    for each in copied._bert, loaded:
        assert_same_bits("scales", scales(each), scales(bert))
    assert float(train(*data)) == float(copied(*data)) == float(TrainStep(loaded, other)(*data)) < first / 2
    assert_all_same_bits(loaded.state_dict(), bert.state_dict())
    assert train.graphs == 1


def _load(bert, optimizer):
    bert.load_state_dict({name: 9 * values for name, values in bert.state_dict().items()})


def _write(bert, optimizer):
    bert.params["layers.1.inter_w"][...] *= -9


def _step_from_arrays(bert, optimizer):
    optimizer.step({name: bert.backend.asarray(values) for name, values in gradients(bert).items()})


def _load_other_scales(bert, optimizer):
    optimizer.load_state_dict(optimizer.state_dict() | {"fp8_scales": scales(bert) * 2})


def _step_half_frozen(bert, optimizer):
    bert.freeze("layers.0")
    gradients_of(bert, *random_batch("mlm"))
    optimizer.step()
    bert.unfreeze()


@pytest.mark.parametrize("rule", [Adam, Lamb])
@pytest.mark.parametrize(
    "change", [None, _load, _write, _step_from_arrays, _load_other_scales, _step_half_frozen]
)
def test_the_weights_copies_follow_any_change(backend, rule, change):
    bert, data = fp8_bert(backend), random_batch("mlm")
    optimizer = rule(bert.params, lr=0.05)
    TrainStep(bert, optimizer)(*data)
    if change:
        change(bert, optimizer)
    assert bert.params.fp8_stale == (change in (_load, _step_from_arrays, _load_other_scales))
    bert.forward(*data)
    weights = bert.state_dict()
    assert len(bert.params.fp8_weights) == 4 * bert.config.num_hidden_layers
    for name, matrix in bert.params.fp8_weights.items():
        (actual, scale), working = fetched(backend, matrix), weights[name].astype(bert.dtype)
        assert 16 <= float(np.abs(working).max()) / scale <= 448
        np.testing.assert_array_equal(actual, nearest(working, scale), name)


@pytest.mark.parametrize("whole_model", [False, True])
@pytest.mark.parametrize("cause", ["loaded state", "shallow copy"])
def test_backward_refuses_scales_that_are_not_its_forward_passes(backend, whole_model, cause):
    model = fp8_bert(backend) if whole_model else encoder(backend, fp8=True)
    inputs, gradient = (random_batch("mlm"), ()) if whole_model else ((X,), (DY,))
    optimizer = Adam(model.params)
    state = optimizer.state_dict()
    model(*inputs)
    if cause == "loaded state":
        optimizer.load_state_dict(state)
    else:
        copy.copy(model)(*inputs)
    with pytest.raises(RuntimeError, match="the FP8 scales have changed since the forward pass"):
        model.backward(*gradient)
    model(*inputs)
    copy.copy(model).eval()(inputs[0])  # in 16 bits
    model.backward(*gradient)


def test_either_order_of_loading_keeps_the_scales(backend):
    bert, other, data = fp8_bert(backend), fp8_bert(backend), random_batch("mlm")
    optimizer = Adam(bert.params)
    _load(bert, optimizer)
    _load(bert, optimizer)
    TrainStep(bert, optimizer)(*data)
    state = optimizer.state_dict()
    state["fp8_scales"] *= 2  # which still suit, but are not what the weights alone would get
    optimizer.load_state_dict(state)
    Adam(other.params).load_state_dict(state)
    other.load_state_dict(bert.state_dict())
    other.passes = bert.passes
    assert_all_same_bits(gradients_of(other, *data), gradients_of(bert, *data))
    assert_same_bits("scales", scales(other), scales(bert))


def test_a_run_can_change_to_fp8_and_back():
    fp8, plain = (Adam(tiny_bert("numpy", "mlm", fp8=on).params) for on in (True, False))
    fp8.load_state_dict(plain.state_dict())
    plain.load_state_dict(fp8.state_dict())


def test_an_overflow_in_float16_skips_the_step_and_leaves_no_trace(backend):
    bert, data = fp8_bert(backend, dtype="fp16"), random_batch("mlm")
    optimizer = Adam(bert.params, loss_scale=64)
    train = TrainStep(bert, optimizer)
    train(*data, loss_weight=1e6)
    assert optimizer.skipped_steps == 1
    train(*data)
    assert optimizer.skipped_steps == 1 and np.isfinite(flat(bert.state_dict())).all()


def test_profile_runs_in_fp8(backend):
    assert "quantize" in str(profile(fp8_bert(backend), 2, 16))


@pytest.mark.parametrize(
    ("sizes", "fault"), [((24, 2, 32), "hidden size of 24"), ((32, 2, 40), "intermediate size of 40")]
)
def test_a_shape_without_fp8_products_is_refused(sizes, fault):
    with pytest.raises(ValueError, match=f"fp8: got an? {fault}, expected a multiple of 16"):
        TransformerLayer(LayerConfig(*sizes, fp8=True), "numpy")


@pytest.mark.parametrize(
    ("dtypes", "error", "message"),
    [
        ((), rk.BackendUnavailableError, "no FP8 products"),
        ((np.dtype("f2"),), ValueError, "expected float16"),
    ],
)
def test_a_device_or_type_without_fp8_is_refused(monkeypatch, dtypes, error, message):
    monkeypatch.setattr(rk.get_backend("numpy"), "fp8_dtypes", dtypes)
    with pytest.raises(error, match=message):
        Bert(tiny_config(fp8=True), backend="numpy")
