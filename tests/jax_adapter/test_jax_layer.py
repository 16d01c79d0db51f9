import dataclasses
import functools
import operator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support.closeness import assert_close
from support.layer_reference import TOLERANCES, random_weights, reference
from support.packages import needs

from rawkernels.model import LayerConfig
from rawkernels.model._layers.config import parameter_shapes

jax = needs("jax")
from rawkernels.model.jax import init_params, transformer_layer  # noqa: E402

GOLDEN = np.load(Path(__file__).parents[1] / "golden" / "layer.npz")
CONFIG = LayerConfig(36, 3, 50, attn_dropout=0.2, hidden_dropout=0.1)
layer = functools.partial(transformer_layer, config=CONFIG)


def inputs(config=CONFIG, dtype=np.float32, shape=(2, 9)):
    random = np.random.default_rng(0)
    x, dy = random.standard_normal((2, *shape, config.hidden_size), np.float32).astype(dtype)
    return random_weights(config, dtype, random), x, dy


def results(function, params, x, dy):
    y, pull_back = jax.vjp(function, params, x)
    grads, dx = pull_back(dy)
    return {"y": y, "dx": dx, **grads}


def assert_all_close(actual, expected, tolerance):
    assert actual.keys() == expected.keys()
    for name, value in actual.items():
        assert_close(name, value, expected[name], tolerance)


def key_bits(key):
    return np.asarray(jax.random.bits(key, (2,), np.uint32))


@pytest.mark.parametrize("form", ["pre", "post"])
def test_matches_deepspeed(form):
    sizes = GOLDEN["x"].shape[2], int(GOLDEN["num_heads"]), len(GOLDEN["inter_b"])
    config = LayerConfig(*sizes, pre_layer_norm=form == "pre")
    params = {name: GOLDEN[name] for name in parameter_shapes(config)}
    function = functools.partial(transformer_layer, mask=GOLDEN["mask"], config=config)
    for name, value in results(function, params, GOLDEN["x"], GOLDEN["dy"]).items():
        assert_close(name, value, GOLDEN[f"{form}_{'d_' * (name in params)}{name}"], 1e-4)


@pytest.mark.parametrize(
    ("config", "mask"),
    [
        (CONFIG, np.arange(9) < [[9], [5]]),
        (LayerConfig(128, 2, 256, pre_layer_norm=False, gelu="erf"), None),
        (
            dataclasses.replace(CONFIG, causal=True, normalize_invertible=True, gelu_checkpoint=True),
            np.random.default_rng(1).standard_normal((2, 1, 9, 9), np.float32),
        ),
    ],
)
def test_gradients_with_dropout_under_jit(dtype, config, mask):
    (params, x, dy), key = inputs(config, dtype), jax.random.key(3)
    masters = {name: weight.astype(np.float32) for name, weight in params.items()}

    @jax.jit
    def run(masters, x, dy, mask, key):
        return results(
            functools.partial(transformer_layer, mask=mask, config=config, key=key), masters, x, dy
        )

    actual = run(masters, x, dy, mask, key)
    assert (actual["y"].dtype, actual["inter_w"].dtype) == (dtype, np.float32)
    assert_all_close(actual, reference(config, params, x, dy, mask, key=key_bits(key)), TOLERANCES[dtype])
    plain = transformer_layer(masters, x, mask, config=config)  # no key, so no dropout
    assert_close("y", plain, reference(config, params, x, dy, mask)["y"], TOLERANCES[dtype])


def test_vmap_gives_each_example_its_gradient():
    (params, x, dy), keys = inputs(), jax.random.split(jax.random.PRNGKey(0), 2)

    def one(x, dy, key):
        return results(functools.partial(layer, key=key), params, x[None], dy[None])

    batched = jax.jit(jax.vmap(one))(x, dy, keys)
    for i in range(2):
        expected = reference(CONFIG, params, x[i : i + 1], dy[i : i + 1], key=key_bits(keys[i]))
        assert_all_close({name: value[i] for name, value in batched.items()}, expected, 1e-4)


def test_scan_with_and_without_checkpoints_equals_a_loop():
    _, x, dy = inputs()
    keys, mask = jax.random.split(jax.random.key(0), 3), np.zeros((2, 1, 1, 9), np.float32)
    layers = [random_weights(CONFIG, np.float32, np.random.default_rng(seed)) for seed in range(3)]
    stacked = {name: np.stack([weights[name] for weights in layers]) for name in layers[0]}

    def body(x, own):
        return layer(own[0], x, mask, key=own[1]), None

    def scanned(body):
        return lambda stacked, x: jax.lax.scan(body, x, (stacked, keys))[0]

    def looped(stacked, x):
        for i in range(3):
            x, _ = body(x, jax.tree.map(operator.itemgetter(i), (stacked, keys)))
        return x

    ways = looped, scanned(body), scanned(jax.checkpoint(body))
    expected, *others = jax.jit(lambda *given: [results(way, *given) for way in ways])(stacked, x, dy)
    for actual in others:
        assert_all_close(actual, expected, 1e-5)


def test_shard_map_adds_up_the_gradients_of_shared_weights(mesh):
    params, x, dy = inputs()
    whole, split = jax.P(), jax.P("data")
    sharded = jax.shard_map(layer, mesh=mesh, in_specs=(whole, split), out_specs=split)
    actual = jax.jit(functools.partial(results, sharded))(params, x, dy)
    assert_all_close(actual, reference(CONFIG, params, x, dy), 1e-4)


def test_a_pullback_may_be_used_again_and_from_two_threads():
    params, x, dy = inputs()
    _, pull_back = jax.vjp(layer, params, x)
    expected = np.asarray(pull_back(dy)[1])
    with ThreadPoolExecutor(2) as pool:
        for scale, dx in zip(
            (2, 4, 8, 16), pool.map(lambda s: pull_back(s * dy)[1], (2, 4, 8, 16)), strict=True
        ):
            assert_close("dx", dx, scale * expected, 1e-6)


def test_other_derivatives_are_refused():
    params, x, _ = inputs()
    gradient = jax.grad(lambda x: layer(params, x).sum())
    for derivative in lambda x: jax.jvp(functools.partial(layer, params), (x,), (x,)), jax.jacrev(gradient):
        with pytest.raises((TypeError, ValueError), match=r"forward-mode|JVP"):
            jax.jit(derivative).lower(x)


def test_what_cannot_fit_is_refused_while_tracing():
    config = LayerConfig(8, 1, 2**18)
    params = {
        name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in parameter_shapes(config).items()
    }
    for shape, kind, message in [
        ((2**16, 512, 8), MemoryError, r"needs [\d,]+ bytes.*lower the batch size"),
        ((1, 2**22, 8), ValueError, "expected at most"),
    ]:
        with pytest.raises(kind, match=message):
            jax.eval_shape(
                functools.partial(layer, config=config), params, jax.ShapeDtypeStruct(shape, np.float32)
            )


def test_a_trace_survives_a_change_of_back_end(backend, monkeypatch):
    params, x, dy = inputs(shape=(3, 7))
    monkeypatch.setenv("RAWKERNELS_BACKEND", "numpy")  # which needs no scratch
    traced = jax.jit(functools.partial(results, layer))
    expected = jax.device_get(traced(params, x, dy))
    monkeypatch.setenv("RAWKERNELS_BACKEND", backend.spec)
    assert_all_close(traced(params, x, dy), expected, 1e-5)
    assert_all_close(results(layer, params, x, dy), expected, 1e-4)


def test_repeated_calls_see_new_values(dtype):
    params, x, dy = inputs(dtype=dtype)
    run = jax.jit(lambda x, key: results(functools.partial(layer, key=key), params, x, dy))
    for seed in range(6):  # where addresses recur, later calls are replays
        x, key = np.roll(x, 1), jax.random.key(seed)
        expected = reference(CONFIG, params, x, dy, key=key_bits(key))
        assert_all_close(jax.device_get(run(x, key)), expected, TOLERANCES[dtype])


def test_starting_weights():
    params = jax.device_get(init_params(jax.random.key(0), LayerConfig(64, 2, 64), num_layers=2))
    assert [params[name].std() for name in ("inter_w", "attn_ow")] == pytest.approx([0.02, 0.01], 0.05)
    assert (params["norm_w"] == 1).all() and not params["norm_b"].any()


def test_an_empty_batch():
    params, x, dy = inputs(shape=(0, 9))
    actual = results(layer, params, x, dy)
    assert actual["y"].shape == x.shape and not actual["inter_w"].any()


def test_bad_input():
    params, x, _ = inputs()
    for arguments, message in [
        ((params, x[..., :5]), r"x: got shape \[2, 9, 5\]"),
        ((params, x.astype(np.int32)), "x: got dtype int32"),
        ((params | {"inter_b": x[0, 0]}, x), r"params\['inter_b'\]: got shape \[36\], expected \[50\]"),
        ((params | {"extra": x}, x), "params: got"),
        ((params, x, np.ones((2, 9), np.float32)), "2-D float mask"),
        ((params, x, np.ones((2, 8), bool)), r"mask: got shape \[2, 8\]"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            layer(*arguments)
    with pytest.raises(ValueError, match="mask: got one that is differentiated"):
        jax.grad(lambda mask: layer(params, x, mask).sum())(np.zeros((2, 1, 9, 9), np.float32))


def test_fp8_is_refused():
    with pytest.raises(ValueError, match="fp8=True"):
        transformer_layer({}, None, config=dataclasses.replace(CONFIG, fp8=True))
