"""From PyTorch's tensors to a back end, its arrays and its stream."""

import functools
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from numpy.typing import NDArray

from rawkernels._backend import Backend, BackendUnavailableError
from rawkernels._checks import ARRAY_ALIGNMENT
from rawkernels._dtypes import DType, as_dtype
from rawkernels._records import Array
from rawkernels._select import get_backend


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


def capturing(device: torch.device) -> bool:
    """Whether PyTorch is recording a CUDA graph."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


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


def check_strided(name: str, value: object) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name}: got a {type(value).__name__}, expected a tensor")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name}: got a sparse or nested tensor, expected a dense one")


def addresses(tensors: Sequence[torch.Tensor]) -> NDArray[np.uint64]:
    return np.fromiter(map(torch.Tensor.data_ptr, tensors), np.uint64, len(tensors))


def reach(tensor: torch.Tensor) -> int:
    """Bytes from the first element to the end of the last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


def check_memory(name: str, tensor: torch.Tensor) -> None:
    """Sharded tensors have no memory at their address, nor have those that were offloaded by resizing."""
    if not tensor.numel() or tensor._is_zerotensor():
        return
    offset = tensor.storage_offset() * tensor.itemsize
    if tensor.data_ptr() == offset or tensor.untyped_storage().nbytes() < offset + reach(tensor):
        raise TypeError(
            f"{name}: got a {type(tensor).__name__} without memory for its values,"
            " expected one that is neither sharded nor offloaded"
        )


def is_lazy(tensor: torch.Tensor) -> bool:
    """Whether its memory does not hold its values: autograd makes unstored zeros and negated views."""
    return tensor.is_neg() or tensor._is_zerotensor()


def plain(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """`tensor`, or a copy if its values are not in memory, contiguous and aligned."""
    check_memory(name, tensor)
    if tensor.is_contiguous() and tensor.data_ptr() % ARRAY_ALIGNMENT == 0 and not is_lazy(tensor):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def explain_lack_of_memory(error: Exception, need: str, advice: str) -> None:
    """If an allocation failed, raise again with more to go on.

    Tools that search for a batch size know the error by its type and by PyTorch's words, so both stay.
    """
    if isinstance(error, MemoryError):
        raise MemoryError(f"{need}. {advice}. {error}") from None
    if isinstance(error, torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error):
        raise torch.OutOfMemoryError(f"{need}. {advice}. {error}") from None


def as_array(backend: Backend, tensor: torch.Tensor) -> Array:
    """A contiguous tensor as the back end's array on the same memory."""
    return backend.wrap(tensor.data_ptr(), tuple(tensor.shape), numpy_dtype(tensor.dtype), tensor)
