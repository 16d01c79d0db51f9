"""AdamW with Optax's interface, on the multi-tensor kernel."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from rawkernels._checks import as_number, check_shape
from rawkernels._dtypes import FLOAT32, FLOAT64, FLOATS, as_dtype, wide
from rawkernels._records import TENSOR_ROW, Update

from .._optim.settings import checked_update
from ._buffers import address, as_array, backend_in_callback, host_backend, like, varying_like


class AdamWState(NamedTuple):
    count: jax.Array  # type: ignore[assignment]  # updates so far; Optax looks for this name
    mu: Any
    nu: Any


class _Pair(NamedTuple):
    init: Callable[..., AdamWState]
    update: Callable[..., tuple[Any, AdamWState]]


class AdamW(_Pair):
    """Optax's (init, update), and `apply(grads, state, params) -> (params, state)`.

    `apply` is `update` and `optax.apply_updates` in one pass, in place if its arguments are donated.
    """

    apply: Callable[..., tuple[Any, AdamWState]]


@functools.lru_cache(8)
def _table(backend: Any, rows: bytes) -> Any:
    return backend.tensor_table(np.frombuffer(rows, TENSOR_ROW))


def _queue(update: Update, context: Any, results: Any, *arguments: Any) -> None:
    """The callback. Its results are the first arguments, in place: parameters, moments and counters."""
    *tensors, counters = results
    count = len(tensors) // 3
    columns = {"param": tensors[:count], "m": tensors[count : 2 * count], "v": tensors[2 * count :]}
    *columns["grad"], rate = arguments[len(results) :]
    types = {f: [FLOATS.index(b.dtype) for b in columns[f]] for f in ("grad", "param", "m")}
    widest = FLOAT64 if any(FLOATS.index(FLOAT64) in codes for codes in types.values()) else FLOAT32
    backend: Any  # a key of the cache, which its protocol does not promise
    with backend_in_callback(context, counters, widest, host_backend(widest)) as backend:
        rows = np.zeros(count, TENSOR_ROW)
        for field, buffers in columns.items():
            rows[field] = [address(backend, buffer) for buffer in buffers]
        rows["grad_type"], rows["param_type"], rows["moment_type"] = types.values()
        rows["size"] = [math.prod(buffer.shape) for buffer in columns["param"]]
        rows["step"] = address(backend, counters) + FLOAT32.itemsize * np.arange(count)
        table = _table(backend, rows.tobytes())
        with backend.operations() as ops:
            ops.adam(table, update._replace(lr_scale=as_array(backend, rate)), True)


@functools.partial(jax.jit, static_argnums=0)  # so that calls outside of jit compile once
def _adam(update: Update, tensors: list[tuple[Any, ...]], count: jax.Array, rate: jax.Array) -> list[Any]:
    """New (param, m, v) for each (param, m, v, grad)."""
    params, m, v, grads = zip(*tensors, strict=True)
    written = [*params, *m, *v, jnp.full(len(params), count, FLOAT32)]
    results = buffer_callback(
        functools.partial(_queue, update),
        [like(array) for array in written],
        vmap_method="sequential",
        input_output_aliases={i: i for i in range(len(written))},
    )(*written, *grads, rate.astype(FLOAT32).reshape(1))
    return [varying_like(results[i : -1 : len(params)], (own, count, rate)) for i, own in enumerate(tensors)]


def _checked_leaves(params: Any, state: AdamWState, grads: Any) -> list[tuple[Any, ...]]:
    if params is None:
        raise ValueError("params: got None, expected the parameters, which weight decay needs")
    if not all(hasattr(state, field) for field in AdamWState._fields):
        raise TypeError(f"state: got a {type(state).__name__}, expected one with count, mu and nu")
    named, structure = jax.tree.flatten_with_path(params)
    columns = {"params": params, "state.mu": state.mu, "state.nu": state.nu, "updates": grads}
    leaves = []
    for name, tree in columns.items():
        given: object = jax.tree.structure(tree)
        if given != structure:
            raise ValueError(f"{name}: got {given}, expected the structure of params")
        leaves.append([jnp.asarray(leaf) for leaf in jax.tree.leaves(tree)])
        for (path, _), leaf, param in zip(named, leaves[-1], leaves[0], strict=True):
            check_shape(name + jax.tree_util.keystr(path), leaf, param.shape)
            if leaf.dtype not in FLOATS:
                raise TypeError(
                    f"{name}{jax.tree_util.keystr(path)}: got dtype {leaf.dtype}, expected floats"
                )
    return [
        (p, m.astype(wide(p.dtype)), v.astype(wide(p.dtype)), g) for p, m, v, g in zip(*leaves, strict=True)
    ]


def _number(value: Any) -> Any:
    return value.item() if isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer) else value


def adamw(
    learning_rate: Any,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    eps_root: float = 0.0,
    mu_dtype: Any = None,
    weight_decay: float = 1e-4,
    mask: Any = None,
    *,
    nesterov: bool = False,
) -> AdamW:
    """Like `optax.adamw`. Moments are float32, and only `learning_rate` may be traced or a schedule.

    `mask`, a tree of bools or a function of the parameters that gives one, says which of them decay.
    """
    settings = checked_update((_number(b1), _number(b2)), _number(eps), _number(weight_decay), True)
    if not callable(learning_rate) and not isinstance(learning_rate, jax.Array | np.ndarray):
        as_number("learning_rate", learning_rate, 0)
    for name, value in ("eps_root", _number(eps_root)), ("nesterov", nesterov):
        if value:
            raise ValueError(
                f"{name}: got {value!r}, expected the default, since the kernel has no such term"
            )
    if mu_dtype is not None and as_dtype(mu_dtype) != FLOAT32:
        raise ValueError(f"mu_dtype: got {as_dtype(mu_dtype)}, expected float32 or None")

    def init(params: Any) -> AdamWState:
        def zeros() -> Any:
            return jax.tree.map(lambda p: jnp.zeros_like(p, wide(jnp.result_type(p))), params)

        return AdamWState(jnp.zeros((), np.int32), zeros(), zeros())

    def decays(params: Any) -> list[float]:
        flags = True if mask is None else mask(params) if callable(mask) else mask
        spread = jax.tree.map(lambda flag, part: jax.tree.map(lambda _: bool(flag), part), flags, params)
        return [settings.weight_decay * flag for flag in jax.tree.leaves(spread)]

    def step(grads: Any, state: AdamWState, params: Any, in_place: bool) -> tuple[Any, AdamWState]:
        tensors = _checked_leaves(params, state, grads)
        rate = jnp.asarray(learning_rate(state.count) if callable(learning_rate) else learning_rate)
        if rate.size != 1:
            check_shape("learning_rate", rate, ())
        own_decay, structure = decays(params), jax.tree.structure(params)
        results: list[Any] = [None] * len(tensors)
        if in_place:
            for decay in sorted(set(own_decay)):
                places = [i for i, own in enumerate(own_decay) if own == decay]
                part = _adam(
                    settings._replace(weight_decay=decay), [tensors[i] for i in places], state.count, rate
                )
                for i, result in zip(places, part, strict=True):
                    results[i] = result
        elif tensors:  # a step from zero is the update itself, with no cancellation
            from_zero = [(jnp.zeros_like(m), m, v, g) for _, m, v, g in tensors]
            steps = _adam(settings._replace(weight_decay=0.0), from_zero, state.count, rate)
            results = [
                ((moved - rate * decay * p.astype(m.dtype) if decay else moved).astype(p.dtype), m, v)
                for (p, *_), (moved, m, v), decay in zip(tensors, steps, own_decay, strict=True)
            ]
        first, mu, nu = (jax.tree.unflatten(structure, [r[k] for r in results]) for k in range(3))
        return first, AdamWState(state.count + 1, mu, nu)

    def update(updates: Any, state: AdamWState, params: Any = None, **_: Any) -> tuple[Any, AdamWState]:
        return step(updates, state, params, in_place=False)

    optimizer = AdamW(init, update)
    optimizer.apply = functools.partial(step, in_place=True)
    return optimizer
