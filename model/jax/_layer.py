"""One transformer layer as a differentiable JAX function.

Each direction is one callback that queues the layer's kernels. XLA owns all memory: what backward
needs is a residual, and scratch is an output that nobody reads. Once its addresses recur, a callback
replays a graph.
"""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from rawkernels._backend import Backend
from rawkernels._checks import as_integer, as_number, check_shape
from rawkernels._dtypes import FLOATS, DType, as_dtype, wide

from .._adapters.binding import Layout, cached_layout
from .._adapters.replay import Replays, Work
from .._core.limits import FOR_INFERENCE, FOR_TRAINING, check_batch
from .._layers.block import Block
from .._layers.config import LayerConfig, block_of, initial_distribution, parameter_shapes
from .._layers.context import Tokens
from .._layers.masks import MaskForm, mask_form
from .._layers.memory import Sizes
from .._layers.stack import Stack
from .._layers.weights import Tensors
from ._buffers import (
    address,
    as_array,
    backend_in_callback,
    device_memory,
    like,
    possible_backends,
    spec,
    varying_like,
)

Arrays = dict[str, jax.Array]

_replays = Replays()


class _Static(NamedTuple):
    block: Block
    sizes: Sizes
    mask: MaskForm | None
    params_dtype: DType  # and that of their gradients: the activations' type or its wide one
    backends: tuple[Any, ...]  # fixed at tracing, since the buffers are sized for them

    def layout(self, backend: Backend, for_backward: bool) -> Layout:
        mask_shape = self.mask.prepared if self.mask else (0,)
        return cached_layout(backend, self.block, 1, self.sizes, mask_shape, for_backward)

    def memory(self, for_backward: bool) -> tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct]:
        """The saved bytes and the scratch, large enough for any back end."""
        layouts = [self.layout(backend, for_backward) for backend in self.backends]
        saved, scratch = max(a.saved.size for a in layouts), max(a.scratch.size for a in layouts)
        if (limit := device_memory()) is not None and saved + scratch > limit:
            raise MemoryError(
                f"transformer_layer needs {saved + scratch:,} bytes, and JAX may use {limit:,}."
                f" {FOR_TRAINING if for_backward else FOR_INFERENCE}"
            )
        return spec((max(saved, 1),), np.uint8), spec((max(scratch, 1),), np.uint8)


def _bind(static: _Static, for_backward: bool, backend: Backend, buffers: dict[str, Any]) -> Work:
    """Forward if there is a "y" to write, and otherwise backward. The result keeps only addresses."""
    layout, a = static.layout(backend, for_backward), {n: as_array(backend, b) for n, b in buffers.items()}
    if a["saved"].size < layout.saved.size or a["scratch"].size < layout.scratch.size:
        raise RuntimeError(f"transformer_layer: was not traced for {backend.spec}, where it now runs")
    views = layout.saved.bind(backend, a["saved"]) | layout.scratch.bind(backend, a["scratch"])
    grads = {} if "y" in a else {name: a[f"d{name}"] for name in static.block.shapes}
    stack, weights = Stack(layout.stack, views), [Tensors(a, grads).block(static.block)]
    tokens = Tokens(
        a["offsets"], static.sizes.max_length, views["mask"] if static.mask else None, a.get("key")
    )

    def work() -> None:
        if static.mask:
            with backend.operations() as ops:
                ops.prepare_mask(a["mask"], static.mask.causal, views["mask"])
        if "y" in a:
            stack.forward(weights, tokens, a["x"], a["y"])
        else:
            stack.backward(weights, tokens, a["x"], a["dy"], a["dx"], accumulate=False)

    return work


def _queue(
    static: _Static, for_backward: bool, site: object, context: Any, results: Any, arguments: Any
) -> None:
    """The callback. `site` stands for one traced call, and so for all shapes and types."""
    buffers = arguments | results
    with backend_in_callback(context, buffers["x"], static.sizes.dtype, static.backends[0]) as backend:
        key = site, backend.spec, *(address(backend, buffer) for buffer in buffers.values())
        _replays.get(backend, key, functools.partial(_bind, static, for_backward, backend, buffers))()


def _call(static: _Static, for_backward: bool, results: dict[str, Any], arguments: dict[str, Any]) -> Any:
    offsets = np.arange(static.sizes.sequences + 1, dtype=np.int32) * static.sizes.max_length
    callback = functools.partial(_queue, static, for_backward, object())
    written = buffer_callback(callback, results, vmap_method="sequential")(arguments | {"offsets": offsets})
    return varying_like(written, arguments)


def _forward(static: _Static, for_backward: bool, x: jax.Array, params: Arrays, constants: Arrays) -> Any:
    """The results, and the arguments that the kernels saw."""
    saved, scratch = static.memory(for_backward)
    arguments = {"x": x, **{name: weight.astype(x.dtype) for name, weight in params.items()}, **constants}
    results = {"y": like(x), "saved": saved, "scratch": scratch}
    return _call(static, for_backward, results, arguments), arguments


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _layer(static: _Static, x: jax.Array, params: Arrays, constants: Arrays) -> Any:
    return _forward(static, False, x, params, constants)[0]["y"]


def _layer_forward(static: _Static, x: jax.Array, params: Arrays, constants: Arrays) -> Any:
    results, arguments = _forward(static, True, x, params, constants)
    return results["y"], arguments | {"saved": results["saved"]}


def _layer_backward(static: _Static, kept: Arrays, dy: jax.Array) -> Any:
    names = static.block.shapes
    results = {f"d{name}": spec(shape, static.params_dtype) for name, shape in names.items()}
    results |= {"dx": like(dy), "scratch": static.memory(True)[1]}
    gradients = _call(static, True, results, kept | {"dy": dy})
    return gradients["dx"], {name: gradients[f"d{name}"] for name in names}, None


_layer.defvjp(_layer_forward, _layer_backward)


@jax.custom_jvp
def _constant(mask: jax.Array) -> jax.Array:
    return mask


@_constant.defjvp
def _refuse_gradient(primals: Any, tangents: Any) -> Any:
    raise ValueError("mask: got one that is differentiated, expected a constant; see jax.lax.stop_gradient")


@functools.partial(jax.jit, static_argnums=0)  # so that calls outside of jit compile once
def _apply(static: _Static, params: Any, x: jax.Array, mask: jax.Array | None, key: Any) -> jax.Array:
    params = {name: weight.astype(static.params_dtype) for name, weight in params.items()}
    constants = {}
    if key is not None:
        constants["key"] = jax.random.bits(key, (2,), np.uint32)
    if mask is not None and static.mask:
        given = static.mask.given
        constants["mask"] = jnp.broadcast_to(_constant(mask).reshape(given), (*given[:3], x.shape[1]))
    # Under shard_map, this makes JAX add up the devices' gradients of whatever they share.
    rows, params = varying_like((x.reshape(-1, x.shape[2]), params), (x, params, constants))
    y: jax.Array = _layer(static, rows, params, constants)
    return y.reshape(x.shape)


def _floats(name: str, value: Any, shape: tuple[int | str, ...]) -> jax.Array:
    array = jnp.asarray(value)
    check_shape(name, array, shape)
    if array.dtype not in FLOATS:
        raise TypeError(f"{name}: got dtype {array.dtype}, expected float32, float16 or bfloat16")
    return array


def _check_config(config: object) -> None:
    if not isinstance(config, LayerConfig):
        raise TypeError(f"config: got a {type(config).__name__}, expected a LayerConfig")
    if config.fp8:
        raise ValueError("config: got fp8=True, expected False: a JAX function has no place for FP8's scales")


def transformer_layer(
    params: Mapping[str, Any], x: Any, mask: Any = None, *, config: LayerConfig, key: Any = None
) -> jax.Array:
    """The layer's output for `x` [batch, sequence, hidden], computed in the type of `x`.

    `params` has DeepSpeed's twelve names. A bool or integer `mask` says which keys to keep, and a 4-D
    float one is added to the scores. Dropout is drawn from `key`, and is off without one.
    """
    _check_config(config)
    block = block_of(config)
    shapes = block.shapes
    if not isinstance(params, Mapping) or params.keys() != shapes.keys():
        got = list(params) if isinstance(params, Mapping) else f"a {type(params).__name__}"
        raise ValueError(f"params: got {got}, expected a mapping of {', '.join(shapes)}")
    weights = {name: _floats(f"params[{name!r}]", params[name], shape) for name, shape in shapes.items()}
    inputs = _floats("x", x, ("batch", "sequence", config.hidden_size))
    batch, length, form = *inputs.shape[:2], None
    if mask is not None:
        mask = jnp.asarray(mask)
        if mask.dtype not in FLOATS and mask.dtype.kind not in "biu":
            raise TypeError(f"mask: got dtype {mask.dtype}, expected bools, integers or floats")
        form = mask_form("mask", mask.shape, mask.dtype in FLOATS, block.attention, batch, length)
    if not inputs.size:
        return inputs
    check_batch("batch", config.num_heads, batch * length, batch, length)
    sizes = Sizes(batch * length, batch, length, inputs.dtype)
    narrow = all(weight.dtype == inputs.dtype for weight in weights.values())
    static = _Static(
        block, sizes, form, sizes.dtype if narrow else wide(sizes.dtype), possible_backends(sizes.dtype)
    )
    y: jax.Array = _apply(static, weights, inputs, mask, key)
    return y


def init_params(
    key: Any,
    config: LayerConfig,
    dtype: Any = np.float32,
    initializer_range: float = 0.02,
    num_layers: int = 0,
) -> dict[str, jax.Array]:
    """Starting weights for `transformer_layer`. With `num_layers`, they follow `adjust_init_range`."""
    _check_config(config)
    deviation = as_number("initializer_range", initializer_range, 0)
    depth = as_integer("num_layers", num_layers, 0)
    if (kind := as_dtype(dtype)) not in FLOATS:
        raise TypeError(f"dtype: got {kind}, expected float32, float16 or bfloat16")
    shapes, params = parameter_shapes(config), {}
    for (name, shape), own_key in zip(shapes.items(), jax.random.split(key, len(shapes)), strict=True):
        mean, spread = initial_distribution(name, deviation, depth)
        values = spread * jax.random.normal(own_key, shape) if spread else jnp.full(shape, mean)
        params[name] = values.astype(kind)
    return params
