"""From the buffers that XLA lends a callback to a back end, its arrays and its stream."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np

from rawkernels._backend import Backend
from rawkernels._dtypes import FLOAT64, DType
from rawkernels._host import DLPACK_HOST
from rawkernels._records import Array
from rawkernels._select import get_backend
from rawkernels._tables import backend_of

_host_lock = threading.Lock()  # XLA may run independent callbacks on several threads


def host_backend(dtype: DType) -> Backend:
    return get_backend("numpy") if dtype == FLOAT64 else backend_of("array", np.empty(1, dtype))


def possible_backends(dtype: DType) -> tuple[Backend, ...]:
    """Those that a traced call may run on, the host's first. A tracer does not name its device."""
    platform = jax.default_backend()
    if platform not in ("cpu", "gpu"):
        raise ValueError(f"jax: got the platform {platform!r}, expected the CPU or CUDA")
    gpus = jax.local_devices() if platform == "gpu" and dtype != FLOAT64 else []
    return host_backend(dtype), *(get_backend(f"cuda:{gpu.local_hardware_id}") for gpu in gpus)


@contextmanager
def backend_in_callback(context: Any, buffer: Any, dtype: DType, host: Backend) -> Iterator[Backend]:
    """The back end for `buffer`. Kernels of the block are ordered with XLA's other work."""
    kind, index = buffer.__dlpack_device__()
    if kind in DLPACK_HOST:
        with _host_lock:
            try:
                yield host
            finally:
                host.synchronize()
        return
    backend = get_backend(f"cuda:{index}")
    if dtype not in backend.dtypes:
        raise TypeError(
            f"dtype: got {dtype}, expected one of {', '.join(map(str, backend.dtypes))} on the GPU"
        )
    with backend.on_stream(context.stream):
        yield backend


def device_memory() -> int | None:
    """The most bytes that XLA could get on the default device, if that is known."""
    if jax.default_backend() == "gpu":
        limit: int | None = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
        return limit
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else None


def _varying_axes(tree: Any) -> set[Any]:
    return {axis for leaf in jax.tree.leaves(tree) for axis in jax.typeof(leaf).manual_axis_type.varying}


def varying_like(tree: Any, others: Any) -> Any:
    """`tree`, marked as differing between the devices of a `shard_map` wherever any of `others` does.

    JAX takes a callback's results to be equal on all of them.
    """
    axes = _varying_axes(others)
    if not axes:
        return tree
    return jax.tree.map(lambda x: jax.lax.pcast(x, tuple(axes - _varying_axes(x)), to="varying"), tree)


def spec(shape: tuple[int, ...], dtype: Any) -> Any:
    """What a callback is told of each of its results."""
    return jax.ShapeDtypeStruct(shape, dtype)  # type: ignore[no-untyped-call]


def like(array: jax.Array) -> Any:
    return spec(array.shape, array.dtype)


def address(backend: Backend, buffer: Any) -> int:
    if backend.name == "cuda":
        return int(buffer.__cuda_array_interface__["data"][0])
    return np.asarray(buffer).ctypes.data


def as_array(backend: Backend, buffer: Any) -> Array:
    """Valid only until the callback returns."""
    return backend.wrap(address(backend, buffer), buffer.shape, np.dtype(buffer.dtype), None)
