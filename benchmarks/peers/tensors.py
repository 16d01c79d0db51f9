"""Moving NumPy data to PyTorch's device and back, and waiting for that device."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from ..inputs import UNSCORED, Arrays
from ..worker import Bench, Loop


def device_of(bench: Bench) -> str:
    return "cuda" if bench.on_gpu else "cpu"


def put(bench: Bench, array: NDArray[Any] | Tensor, dtype: str | None = None, grad: bool = False) -> Tensor:
    tensor = torch.as_tensor(array).to(device_of(bench), getattr(torch, dtype) if dtype else None, copy=True)
    return tensor.requires_grad_(grad)


def put_all(bench: Bench, arrays: Mapping[str, Any], dtype: str, grad: bool = True) -> dict[str, Tensor]:
    return {name: put(bench, array, dtype, grad) for name, array in arrays.items()}


def put_scored(bench: Bench, labels: NDArray[Any]) -> tuple[Tensor, Tensor]:
    """The scored rows of the flattened batch, and their labels."""
    (rows,) = (labels.ravel() != UNSCORED).nonzero()
    return put(bench, rows, "int64"), put(bench, labels.ravel()[rows], "int64")


def fetch(tensors: Mapping[str, Tensor]) -> Arrays:
    return {name: tensor.detach().float().cpu().numpy() for name, tensor in tensors.items()}


def with_gradients(y: Tensor, dy: Tensor, leaves: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The output as "y", and each leaf's gradient under the leaf's name."""
    gradients = torch.autograd.grad(y, list(leaves.values()), dy)
    return {"y": y.detach(), **dict(zip(leaves, gradients, strict=True))}


def expect_finite(bench: Bench, tensors: Mapping[str, Tensor]) -> None:
    bench.expect("values that are not finite", sum(int((~t.isfinite()).sum()) for t in tensors.values()), 0)


def wait(bench: Bench) -> None:
    if bench.on_gpu:
        torch.cuda.synchronize()


def loop(bench: Bench, step: Callable[[], object], finish: Callable[[], None] | None = None) -> Loop:
    return Loop(step, lambda: wait(bench), finish=finish)
