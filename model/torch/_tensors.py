"""From PyTorch's tensors to a back end, its arrays and its stream."""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from rawkernels._backend import Backend
from rawkernels._checks import ARRAY_ALIGNMENT
from rawkernels._dtypes import DType, as_dtype
from rawkernels._records import Array
from rawkernels._select import BackendUnavailableError, get_backend


@functools.cache
def numpy_dtype(dtype: torch.dtype) -> DType:
    return as_dtype(dtype)


def backend_for(tensor: torch.Tensor) -> Backend:
    """CPU tensors go to SYCL where it is installed, unless RAWKERNELS_BACKEND is "numpy"."""
    return _backend_for(
        tensor.device, tensor.dtype == torch.float64, os.environ.get("RAWKERNELS_BACKEND", "")
    )


@functools.cache
def _backend_for(device: torch.device, is_float64: bool, selected: str) -> Backend:
    if device.type == "cuda":
        return get_backend(f"cuda:{device.index}")
    if device.type == "xpu":
        return get_backend(f"sycl:{device.index}")
    if device.type != "cpu":
        raise ValueError(f"tensor: got one on {device}, expected one on the CPU, CUDA or XPU")
    selected = selected.strip().lower()
    if selected != "numpy" and not is_float64:
        try:
            return get_backend("sycl:cpu")
        except BackendUnavailableError:
            if selected.startswith("sycl"):
                raise
    return get_backend("numpy")


@contextmanager
def in_order(backend: Backend, device: torch.device) -> Iterator[None]:
    """Run the block's kernels after PyTorch's earlier work on `device`, and before its later work."""
    if device.type == "cuda":
        with backend.on_stream(torch._C._cuda_getCurrentRawStream(device.index)):
            yield
        return
    if device.type == "xpu":
        torch.xpu.synchronize(device)
    try:
        yield
    finally:
        backend.synchronize()


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor`, or a copy if it is not contiguous and aligned."""
    if tensor.is_contiguous() and tensor.data_ptr() % ARRAY_ALIGNMENT == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def as_array(backend: Backend, tensor: torch.Tensor, shape: tuple[int, ...] | None = None) -> Array:
    """A contiguous tensor as the back end's array on the same memory."""
    shape = tuple(tensor.shape) if shape is None else shape
    return backend.wrap(tensor.data_ptr(), shape, numpy_dtype(tensor.dtype), tensor)
