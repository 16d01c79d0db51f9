"""The layer's output and 13 gradients."""

import itertools
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support.closeness import assert_close, assert_same_bits
from support.layer_reference import (
    MEAN_CONFIG,
    MEAN_INPUT,
    MEAN_WEIGHTS,
    MEMORY_FLAGS,
    TOLERANCES,
    random_weights,
    reference,
)
from support.layer_steps import step

from rawkernels._dtypes import BFLOAT16, FLOAT32
from rawkernels._records import dropout_key
from rawkernels.model import Encoder, LayerConfig, TransformerLayer
from rawkernels.model._layers.stack import layer_prefixes

ALL_FLAGS = dict.fromkeys(MEMORY_FLAGS, True)
both_norms = pytest.mark.parametrize("pre", [True, False], ids=["pre-LN", "post-LN"])


_references = {}  # of the cases without a mask, which each CPU back end would else work out again


def check(backend, dtype, config, shape, mask=None, lengths=None, layers=0, edit=None):
    """One training step of a layer, or of a stack of `layers`, against the reference."""
    random, prefixes = np.random.default_rng(0), layer_prefixes(layers) or [""]
    weights = random_weights(config, dtype, random, prefixes)
    if edit:
        edit(weights)
    x, dy = random.standard_normal((2, *shape, config.hidden_size), np.float32).astype(dtype)
    options = {"backend": backend, "dtype": dtype, "seed": 5, "initializer_range": 0}
    model = Encoder(config, layers, **options) if layers else TransformerLayer(config, **options)
    model.load_state_dict(weights)
    actual = step(model, x, dy, mask=mask, lengths=lengths)
    case = dtype, config, shape, str(lengths), layers
    shared = mask is None and edit is None and backend.name != "cuda"
    if not shared or case not in _references:
        _references[case if shared else None] = reference(
            config, weights, x, dy, mask, lengths, dropout_key(5, 0), prefixes
        )
    for name, expected in _references[case if shared else None].items():
        assert_close(name, actual[name], expected, TOLERANCES[dtype])


@both_norms
@pytest.mark.parametrize("gelu", ["tanh", "erf"])
def test_with_dropout(backend, dtype, pre, gelu):
    mask = np.random.default_rng(1).standard_normal((3, 1, 1, 70), np.float32)
    check(backend, dtype, LayerConfig(128, 2, pre_layer_norm=pre, gelu=gelu), (3, 70), mask)


@pytest.mark.gpu
@both_norms
@pytest.mark.parametrize(("hidden", "heads", "shape"), [(768, 12, (4, 512)), (384, 12, (9, 100))])
def test_at_real_sizes(backend, dtype, pre, hidden, heads, shape):
    check(
        backend, dtype, LayerConfig(hidden, heads, pre_layer_norm=pre, gelu="tanh" if pre else "erf"), shape
    )


@pytest.mark.parametrize(("hidden", "heads"), [(16, 2), (20, 1), (36, 3)])
@pytest.mark.parametrize("length", [1, 15, 17, 50])
def test_odd_sizes(backend, dtype, hidden, heads, length):
    check(backend, dtype, LayerConfig(hidden, heads, pre_layer_norm=length != 17), (5, length))


def test_heads_of_size_800(backend):
    check(backend, FLOAT32, LayerConfig(1600, 2, 64), (83,), lengths=[1, 15, 17, 50])


@pytest.mark.gpu
@pytest.mark.parametrize("length", [1, 15, 17, 50])
def test_heads_of_size_800_in_dense_batches(backend, length):
    check(backend, FLOAT32, LayerConfig(1600, 2, 64), (2, length))


def test_32_heads_at_length_2048(backend):
    check(backend, FLOAT32, LayerConfig(256, 32, 32, attn_dropout=0), (1, 2048))


@pytest.mark.parametrize("causal", [False, True])
def test_packed_sequences(backend, dtype, causal):
    lengths = [40, 0, 1, 133, 7, 0]
    check(backend, dtype, LayerConfig(64, 2, causal=causal), (sum(lengths),), lengths=lengths)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("shape", "kind"),
    [
        ((3, 9), "bool"),
        ((1, 9), "int64"),
        ((3, 1, 9, 9), "uint8"),
        ((3, 1, 9, 1), "bool"),
        ((3, 1, 1, 9), "float64"),
        ((3, 1, 9, 9), "float16"),
        ((1, 2, 9, 9), "float32"),
        ((1, 1, 1, 1), "float32"),
    ],
    ids=str,
)
def test_mask_forms(backend, causal, shape, kind):
    values = np.random.default_rng(3).standard_normal(shape)
    mask = (np.where(values > -0.5, values, -10000) if "float" in kind else values > -0.5).astype(kind)
    check(backend, FLOAT32, LayerConfig(16, 2, causal=causal), (3, 9), mask)


@both_norms
@pytest.mark.parametrize("flags", [{}, ALL_FLAGS], ids=["default", "all flags"])
@pytest.mark.parametrize("layers", [1, 2, 4])
def test_stack(backend, pre, flags, layers):
    check(backend, FLOAT32, LayerConfig(32, 2, pre_layer_norm=pre, **flags), (2, 19), layers=layers)


@both_norms
def test_memory_flags_keep_the_gradients_even_with_a_gain_of_zero(backend, dtype, pre):
    def edit(weights):
        weights["attn_nw"][3] = weights["norm_w"][5] = 0

    for values in itertools.product([False, True], repeat=3):
        config = LayerConfig(32, 2, 80, pre_layer_norm=pre, **dict(zip(MEMORY_FLAGS, values, strict=True)))
        check(backend, dtype, config, (2, 21), edit=edit)


def test_stochastic_mode(backend, dtype):
    check(backend, dtype, LayerConfig(128, 2, stochastic_mode=True), (2, 150))


@both_norms
def test_results_recorded_from_deepspeed(backend, pre):
    golden, prefix = np.load(Path(__file__).parents[1] / "golden/layer.npz"), "pre_" if pre else "post_"
    layer = TransformerLayer(LayerConfig(64, golden["num_heads"], 128, 0, 0, pre_layer_norm=pre), backend)
    layer.load_state_dict(golden, strict=False)
    for name, actual in step(layer, golden["x"], golden["dy"], mask=golden["mask"]).items():
        assert_close(name, actual, golden[prefix + ("d_" if name in layer.grads else "") + name], 1e-4)


def test_ten_seeded_runs_give_the_same_bits(backend, dtype):
    x, dy = np.random.default_rng(0).standard_normal((2, 2, 512, 128), np.float32).astype(dtype)
    layer = TransformerLayer(LayerConfig(128, 2, 128), backend, dtype, seed=1)
    first = step(layer, x, dy)
    for _ in range(9 if dtype == FLOAT32 or backend.name == "cuda" else 1):
        layer.passes = 0
        for name, again in step(layer, x, dy).items():
            assert_same_bits(name, again, first[name])
    assert (step(layer, x, dy)["y"] != first["y"]).any()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("config", "batch"),
    [(LayerConfig(64, 1, 8192, 0, 0), 2050), (LayerConfig(256, 4, 64, 0, 0), 21850)],
    ids=["inner", "qkv"],
)
def test_an_activation_of_more_than_2_to_the_31_values(backend, config, batch):
    hidden, random = config.hidden_size, np.random.default_rng(0)
    assert (batch - 1) * 128 * max(3 * hidden, config.intermediate_size) > 2**31
    layer = TransformerLayer(config, backend, BFLOAT16)
    layer.load_state_dict(random_weights(config, BFLOAT16, random))
    rows = backend.asarray(random.standard_normal((1009, hidden)), BFLOAT16)
    index = backend.asarray(np.arange(batch * 128) % 1009, "int32")
    x = backend.empty((batch, 128, hidden), BFLOAT16)
    with backend.operations() as ops:
        ops.take_rows(rows, index, x.reshape(-1, hidden))
    y, dx = backend.to_numpy(layer.forward(x)[-1:]), backend.to_numpy(layer.backward(x)[-1:])
    alone = step(layer, x[-1:], x[-1:])
    assert_close("y", y, alone["y"], 1e-2)
    assert_close("dx", dx, alone["dx"], 1e-2)


UNMASKED = [[2, -4 / 3, 2 / 3, -4 / 3], [2, 2 / 3, -4 / 3, -4 / 3], [2, -4 / 3, -4 / 3, 2 / 3]]
CAUSAL = [[2, -2, 2, -2], [2, 1, -1, -2], UNMASKED[2]]
LAST_HIDDEN = [[2, -1, 1, -2], [2, 1, -1, -2], [2, -1, -1, 0]]


def mean_layer(backend, dtype, **changes):
    layer = TransformerLayer(replace(MEAN_CONFIG, **changes), backend, dtype)
    layer.load_state_dict(MEAN_WEIGHTS)
    return layer


@pytest.mark.parametrize(
    ("mask", "causal", "expected"),
    [
        (None, False, UNMASKED),
        (None, True, CAUSAL),
        (np.triu(np.full((1, 1, 3, 3), -np.inf), 1), False, CAUSAL),
        ([[[[0, 0, -10000.0]]]], False, LAST_HIDDEN),
        ([[1, 1, 0]], False, LAST_HIDDEN),
        (np.full((1, 1, 1, 3), -np.inf), False, MEAN_INPUT[0]),
        ([[False] * 3], False, MEAN_INPUT[0]),
        (np.full((1, 1, 1, 3), -10000.0), False, UNMASKED),
        (np.full((1, 1, 1, 3), np.finfo(np.float32).min), False, UNMASKED),
    ],
)
def test_outputs_worked_by_hand(backend, dtype, mask, causal, expected):
    x = MEAN_INPUT.astype(dtype)
    results = step(mean_layer(backend, dtype, causal=causal), x, x, mask=mask)
    assert_close("y", results["y"], [expected], TOLERANCES[dtype] / 4)
    assert all(np.isfinite(array).all() for array in results.values())


def test_a_mask_of_another_length_is_refused(backend):
    with pytest.raises(ValueError, match=r"mask: got shape \[1, 1, 2, 2\]"):
        mean_layer(backend, FLOAT32).forward(MEAN_INPUT, np.zeros((1, 1, 2, 2)))


def test_every_second_column_of_a_wider_input(backend, dtype):
    wider = np.stack([MEAN_INPUT, np.nan * MEAN_INPUT], axis=3).reshape(1, 3, 8)
    y = mean_layer(backend, dtype).forward(backend.asarray(wider, dtype)[:, :, ::2])
    assert_close("y", backend.to_numpy(y), [UNMASKED], TOLERANCES[dtype] / 4)


def test_the_bias_of_the_values(backend, dtype):
    layer = mean_layer(backend, dtype)
    layer.load_state_dict({"attn_qkvb": [0.0] * 8 + [1, 2, 3, 4]}, strict=False)
    y = layer.forward(MEAN_INPUT[:, :1].astype(dtype))
    assert_close("y", backend.to_numpy(y), [[[3, 0, 5, 2]]], TOLERANCES[dtype] / 4)


def test_eval_mode_has_no_dropout(backend, dtype):
    layer = mean_layer(backend, dtype, attn_dropout=0.5, hidden_dropout=0.5).eval()
    for _ in range(3):
        y = backend.to_numpy(layer.forward(MEAN_INPUT.astype(dtype)))
        assert_close("y", y, [UNMASKED], TOLERANCES[dtype] / 4)


@both_norms
def test_a_stack_in_eval_mode(backend, pre):
    config, random, prefixes = (
        LayerConfig(32, 2, pre_layer_norm=pre),
        np.random.default_rng(0),
        layer_prefixes(4),
    )
    weights, x = (
        random_weights(config, FLOAT32, random, prefixes),
        random.standard_normal((2, 9, 32), np.float32),
    )
    encoder = Encoder(config, 4, backend).eval()
    encoder.load_state_dict(weights)
    expected = reference(config, weights, x, x, prefixes=prefixes)["y"]
    assert_close("y", backend.to_numpy(encoder.forward(x)), expected, 1e-4)
