"""Checks on the memory of an optimizer's tensors, which its kernels know only by address."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rawkernels._checks import check_writable
from rawkernels._select import get_backend
from rawkernels._tables import check_disjoint, footprint

from ._tensors import check_memory, check_strided, reach

NARROW = torch.float16, torch.bfloat16


def check_parameter(name: str, param: Tensor, grad: Tensor) -> None:
    if grad.layout != torch.strided:
        raise RuntimeError(
            f"{name}: got a sparse gradient, expected a dense one; torch.optim.SparseAdam takes those"
        )
    for label, tensor in (name, param), (f"the gradient of {name}", grad):
        check_strided(label, tensor)
        wide = (torch.float32, torch.float64) if param.is_cpu else (torch.float32,)
        if tensor.dtype not in (*wide, *NARROW):
            raise TypeError(
                f"{label}: got dtype {tensor.dtype}, expected float32, float16 or bfloat16 on {tensor.device}"
            )
        check_memory(label, tensor)
    if grad.dtype == torch.float64 != param.dtype:
        raise TypeError(f"the gradient of {name}: got dtype {grad.dtype}, expected {param.dtype}")
    if (grad.shape, grad.device) != (param.shape, param.device):
        raise ValueError(
            f"{name}: got a gradient of shape {list(grad.shape)} on {grad.device},"
            f" expected {list(param.shape)} on {param.device}"
        )


def _footprint(tensor: Tensor) -> NDArray[Any]:
    strides = [step * tensor.itemsize for step in tensor.stride()]
    return footprint(tensor.data_ptr(), tensor.shape, strides, tensor.itemsize)


def _footprints(tensors: Mapping[str, Tensor]) -> dict[str, NDArray[Any]]:
    """Of those that have memory, which empty tensors and autograd's unstored zeros do not."""
    return {name: _footprint(tensor) for name, tensor in tensors.items() if tensor.data_ptr()}


def _ranges(tensors: Mapping[str, Tensor]) -> tuple[NDArray[np.uint64], NDArray[np.uint64]]:
    """The starts and ends of the tensors that are not empty, by start."""
    pairs = sorted((tensor.data_ptr(), reach(tensor)) for tensor in tensors.values() if tensor.numel())
    starts, sizes = np.array(pairs, np.uint64).reshape(-1, 2).T
    return starts.copy(), starts + sizes


class WrittenMemory:
    """What a step writes. It raises unless each element is written once and read by nothing else."""

    def __init__(self, written: Mapping[str, Tensor], read: Mapping[str, Tensor]) -> None:
        host = get_backend("numpy")
        for name, tensor in written.items():
            if not tensor.is_contiguous():
                check_writable(host, name, tensor, _footprint(tensor))
        self._starts, ends = _ranges(written)
        self._ends_before = np.maximum.accumulate(np.concatenate([np.zeros(1, np.uint64), ends]))
        if (self._ends_before[:-1] > self._starts).any() or self.meets(*_ranges(read)):
            # Ranges may meet while elements do not, as with the columns of one matrix.
            check_disjoint(host, _footprints(written), _footprints(read))

    def meets(self, starts: NDArray[np.uint64], ends: NDArray[np.uint64]) -> bool:
        """Whether any of these ranges reaches into that of a written tensor."""
        return bool((self._ends_before[self._starts.searchsorted(ends)] > starts).any())
