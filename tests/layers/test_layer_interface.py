"""What the layer accepts, what it refuses, and what it leaves alone."""

import numpy as np
import pytest
import torch
from support.closeness import assert_all_same_bits, assert_close, assert_same_bits
from support.layer_steps import CONFIG, DY, X, host, step

from rawkernels.model import Encoder, LayerConfig, TransformerLayer


@pytest.fixture
def layer(backend):
    return TransformerLayer(CONFIG, backend, initializer_range=0.3)


LAYOUTS = {
    "every second column": lambda backend, a: backend.asarray(a.repeat(2, axis=2))[:, :, ::2],
    "transposed": lambda backend, a: backend.asarray(a.transpose(1, 0, 2).copy()).transpose(1, 0, 2),
    "reversed": lambda backend, a: backend.asarray(a[::-1].copy())[::-1],
    "unaligned": lambda backend, a: backend.asarray(np.append(a.flat[0], a))[1:].reshape(a.shape),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(layer, layout):
    x, dy, y, dx = (LAYOUTS[layout](layer.backend, a) for a in (X, DY, 0 * X, 0 * X))
    expected = step(layer)
    assert_all_same_bits(step(layer, x, dy, y, dx), expected)
    assert_all_same_bits(host(layer, {"y": y, "dx": dx}), {name: expected[name] for name in ("y", "dx")})


def test_a_strided_mask_on_the_device(layer):
    mask = np.random.default_rng(0).random((3, 10)) < 0.6
    assert_all_same_bits(
        step(layer, mask=layer.backend.asarray(mask)[:, ::2]), step(layer, mask=mask[:, ::2].copy())
    )


@pytest.mark.parametrize(
    "convert", [np.ndarray.tolist, np.asfortranarray, lambda a: torch.tensor(a).requires_grad_()]
)
def test_host_inputs(layer, convert):
    assert_all_same_bits(step(layer, convert(X), convert(DY)), step(layer))


@pytest.mark.parametrize("pre", [True, False])
@pytest.mark.parametrize("aliases", ["y is x", "dx is dy", "dx is x"])
def test_out_may_be_an_input(backend, pre, aliases):
    layer = TransformerLayer(LayerConfig(8, 2, 8, 0, 0, pre_layer_norm=pre), backend, initializer_range=0.3)
    arrays = {"x": backend.asarray(X.copy()), "dy": backend.asarray(DY.copy())}
    output, _, source = aliases.split()
    assert_all_same_bits(step(layer, **arrays, **{output: arrays[source]}), step(layer))


def test_returned_arrays_stay_valid_while_the_workspace_is_reused_and_grows(layer):
    kept = {"y": layer.forward(X), "dx": layer.backward(DY)}
    before, first = host(layer, kept), step(layer)
    step(layer, DY, X)
    step(layer, *np.ones((2, 4, 40, 8), np.float32))
    assert_all_same_bits(host(layer, kept), before)
    assert_all_same_bits(step(layer), first)


def test_a_warm_step_with_out_allocates_nothing(layer, monkeypatch):
    arrays = [layer.backend.asarray(a.copy()) for a in (X, DY, X, X)]
    expected = step(layer, *arrays)
    for name in ("empty", "zeros"):
        monkeypatch.setattr(layer.backend, name, lambda *_: pytest.fail("allocated"))
    layer.forward(arrays[0], out=arrays[2])
    layer.backward(arrays[1], out=arrays[3])
    monkeypatch.undo()
    assert_all_same_bits(host(layer, layer.grads), {name: expected[name] for name in layer.grads})


def test_accumulate(layer):
    first, second = step(layer), step(layer, DY, X)
    layer.forward(X)
    layer.backward(DY, accumulate=True)
    for name, total in host(layer, layer.grads).items():
        assert_close(name, total, first[name] + second[name], 1e-5)


@pytest.mark.parametrize(
    ("shape", "lengths"), [((0, 5, 8), None), ((3, 0, 8), None), ((0, 8), []), ((0, 8), [0])]
)
def test_an_empty_batch(layer, shape, lengths):
    before, empty = step(layer), np.empty(shape, np.float32)
    assert (
        layer.forward(empty, lengths=lengths).shape == layer.backward(empty, accumulate=True).shape == shape
    )
    assert_all_same_bits(host(layer, layer.grads), {name: before[name] for name in layer.grads})
    assert not any(array.any() for array in step(layer, empty, empty, lengths=lengths).values())


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": X[..., :4]}, ValueError, r"x: got shape \[3, 5, 4\], expected \[batch, sequence, 8\]"),
        ({"x": X[0]}, ValueError, "x: got shape"),
        ({"x": X.astype(np.float16)}, TypeError, "x: got dtype float16, expected float32"),
        ({"x": None}, TypeError, "x: got a NoneType"),
        ({"x": [[[1.0], [1.0, 2.0]]]}, ValueError, "x: got rows of uneven lengths"),
        ({"mask": np.ones((3, 5))}, TypeError, "mask: got a 2-D float mask"),
        ({"mask": np.ones((3, 4), bool)}, ValueError, r"mask: got shape \[3, 4\], expected \[3, 5\]"),
        ({"mask": np.ones((3, 5, 5), bool)}, ValueError, "mask: got shape"),
        ({"mask": np.ones((1, 1, 2, 2))}, ValueError, "mask: got shape"),
        ({"mask": np.ones((3, 1, 1, 5), complex)}, TypeError, "mask: got dtype complex"),
        ({"lengths": [5, 5, 5]}, ValueError, r"x: got shape .* expected \[tokens, 8\]"),
        ({"x": X[0], "lengths": [2, 2]}, ValueError, "lengths: got a sum of 4, expected the 5"),
        ({"x": X[0], "lengths": [6, -1]}, ValueError, "lengths: got -1"),
        ({"x": X[0], "lengths": [2.5, 2.5]}, TypeError, "lengths: got dtype float64"),
        ({"x": X[0], "lengths": 5}, ValueError, "lengths: got shape"),
        ({"x": X[0], "lengths": [5], "mask": [[1] * 5]}, ValueError, "mask: got one together with lengths"),
        ({"out": X.tolist()}, TypeError, "out: got a list"),
        ({"out": lambda backend: backend.empty((3, 5, 4))}, ValueError, "out: got shape"),
        ({"out": lambda backend: backend.empty(X.shape, "float16")}, TypeError, "out: got dtype"),
    ],
)
def test_a_refused_forward_changes_nothing(layer, arguments, error, message):
    expected = step(layer)
    layer.forward(X)
    arguments = {
        name: value(layer.backend) if callable(value) else value for name, value in arguments.items()
    }
    with pytest.raises(error, match=message):
        layer.forward(**{"x": DY} | arguments)
    assert layer.passes == 2
    assert_same_bits("dx", layer.backend.to_numpy(layer.backward(DY)), expected["dx"])


@pytest.mark.parametrize(
    "fields",
    [
        {"hidden_size": 0},
        {"hidden_size": "768"},
        {"num_heads": 5},
        {"intermediate_size": 2.5},
        {"attn_dropout": 1},
        {"hidden_dropout": -0.1},
        {"hidden_dropout": float("nan")},
        {"layer_norm_eps": 0},
        {"gelu": "relu"},
        {"causal": "no"},
    ],
    ids=str,
)
def test_a_bad_config_names_its_field(fields):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(fields))}: got .* expected"):
        LayerConfig(**fields)


def test_a_config_takes_numpy_numbers():
    config = LayerConfig(np.int64(64), np.array(4), attn_dropout=np.float16(0.5), causal=np.True_)
    assert repr(config) == repr(LayerConfig(64, 4, 256, attn_dropout=0.5, causal=True))


def test_initial_weights(backend):
    config = LayerConfig(64, 2)
    state = Encoder(config, 2, backend, seed=1, adjust_init_range=True).state_dict()
    assert state["layers.1.inter_w"].std() == pytest.approx(0.02, rel=0.03)
    assert state["layers.1.output_w"].std() == pytest.approx(0.01, rel=0.03)
    assert (state["layers.0.attn_nw"] == 1).all() and not state["layers.0.attn_qkvb"].any()
    assert (state["layers.0.inter_w"] != state["layers.1.inter_w"]).any()
    assert_all_same_bits(Encoder(config, 2, "numpy", seed=1, adjust_init_range=True).state_dict(), state)


def test_writes_through_params_reach_the_next_forward(backend, dtype):
    layer, x = TransformerLayer(CONFIG, backend, dtype).eval(), np.zeros((1, 1, 8), dtype)
    bias = layer.params["output_b"]
    for value in (1, 2):
        backend.upload(np.full(8, value, np.float32), bias)
        assert (backend.to_numpy(layer.forward(x)) == value).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"norm_b": None}, "missing norm_b"),
        ({"extra": X}, "unknown extra"),
        ({"norm_b": np.ones(7)}, r"state\['norm_b'\]: got shape \[7\], expected \[8\]"),
        ({"norm_b": np.ones(8, int)}, r"state\['norm_b'\]: got dtype int64"),
    ],
)
def test_a_refused_state_changes_nothing(layer, change, message):
    before = layer.state_dict()
    state = {name: values + 1 for name, values in before.items()} | change
    with pytest.raises((TypeError, ValueError), match=message):
        layer.load_state_dict({name: values for name, values in state.items() if values is not None})
    assert_all_same_bits(layer.state_dict(), before)


def test_a_state_may_hold_the_layer_s_own_views(layer):
    before = layer.state_dict()
    layer.load_state_dict({"norm_w": layer.params["norm_b"], "norm_b": layer.params["norm_w"]}, strict=False)
    assert_all_same_bits(
        layer.state_dict(), before | {"norm_w": before["norm_b"], "norm_b": before["norm_w"]}
    )
