"""From the buffers that XLA lends a callback to a back end, its arrays and its stream."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np

from rawkernels._backend import Backend
from rawkernels._dtypes import FLOAT64, DType
from rawkernels._records import Array
from rawkernels._select import get_backend
from rawkernels._tables import backend_of

_DLPACK_HOST = 1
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
    if kind == _DLPACK_HOST:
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
