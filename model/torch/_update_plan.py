"""An optimizer's tensors as tables on their devices, and a cheap test that those are still right.

A step over thousands of small tensors is bound by the host. So each step only rereads addresses and
layouts, through `map`, which runs no Python for each tensor. All else waits until one has changed.
State tensors are too many even for that. A change shows in their identities, in the death of a
storage, or, when all of them are moved at once, in a sample of their addresses.
"""

import itertools
import operator
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rawkernels._dtypes import FLOATS
from rawkernels._records import TENSOR_ROW
from rawkernels._tables import object_ids

from ._tensors import backend_for, numpy_dtype

_SAMPLE = 64
_address = Tensor.data_ptr
_grad, _bytes = operator.attrgetter("grad"), operator.attrgetter("nbytes")

#: The field of a row that each key of a parameter's state fills.
FIELDS = {
    "step": "step",
    "exp_avg": "m",
    "exp_avg_sq": "v",
    "max_exp_avg_sq": "v_max",
    "master_param": "param",
}


def with_gradients(params: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    grads = list(map(_grad, params))
    present = list(map(operator.is_not, grads, itertools.repeat(None)))
    if all(present):
        return list(params), grads
    return list(itertools.compress(params, present)), list(itertools.compress(grads, present))


def capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


@contextmanager
def _graph_memory(device: torch.device) -> Iterator[None]:
    """While a CUDA graph is captured only PyTorch may allocate, and the graph keeps what it gave."""
    if not capturing(device):
        yield
        return
    from cupy import cuda

    def allocate(size: int) -> Any:
        block = torch.empty(size, dtype=torch.uint8, device=device)
        return cuda.MemoryPointer(cuda.UnownedMemory(block.data_ptr(), size, block, device.index), 0)

    with cuda.using_allocator(allocate):
        yield


def _steps(tensor: Tensor) -> list[int]:
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def _is_dense(tensor: Tensor) -> bool:
    """Whether it is contiguous in some order of its axes, such as channels last."""
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True)).is_contiguous()


def _share_a_layout(tensors: Sequence[Tensor]) -> bool:
    first = tensors[0]
    return all(map(Tensor.is_contiguous, tensors)) or (
        _is_dense(first) and all(_steps(tensor) == _steps(first) for tensor in tensors)
    )


class Part:
    """The parameters of one group that one back end updates, in one launch."""

    def __init__(self, group: int, keys: Sequence[str], params: list[Tensor], states: list[Any]) -> None:
        self.group, self.params, self.device = group, params, params[0].device
        self.backend = backend_for(params[0])
        self.keys = keys
        self.staged: list[tuple[Tensor, Tensor]] = []  # strided tensors and their contiguous stand-ins
        self.written: list[tuple[Tensor, Tensor]] = []
        self.rows = np.array(list(map(self._row, params, states)), TENSOR_ROW)
        self._table: Any = None

    def _row(self, param: Tensor, state: Mapping[str, Tensor]) -> tuple[int, ...]:
        assert param.grad is not None
        tensors = {"param": param.detach(), "grad": param.grad.detach()}
        if "master_param" in self.keys:
            tensors["working"] = tensors["param"]
        tensors |= {FIELDS[key]: state[key] for key in self.keys if key != "step"}
        if not _share_a_layout(list(tensors.values())):
            for field, tensor in tensors.items():
                if not tensor.is_contiguous():
                    tensors[field] = tensor.contiguous()
                    (self.staged if field == "grad" else self.written).append((tensor, tensors[field]))
        addresses = [
            _address(tensors[f]) if f in tensors else 0
            for f in ("grad", "param", "m", "v", "v_max", "working")
        ]
        types = (tensors["grad"], tensors["param"], tensors["m"], param)
        return (
            *addresses,
            _address(state["step"]),
            param.numel(),
            *(FLOATS.index(numpy_dtype(t.dtype)) for t in types),
        )

    def table(self) -> Any:
        """Call it in the device's order. A captured table is filled only by replays, so it is not kept."""
        if capturing(self.device):
            return make_table([self])
        if self._table is None:
            self._table = make_table([self])
        return self._table

    def move_gradients(self, addresses: Any) -> None:
        self.rows["grad"], self._table = addresses, None


def make_table(parts: Sequence[Part]) -> Any:
    with _graph_memory(parts[0].device):
        return parts[0].backend.tensor_table(np.concatenate([part.rows for part in parts]))


class UpdatePlan:
    """The parts for some parameters with gradients. `groups` gives each one's group and state keys."""

    def __init__(
        self,
        params: list[Tensor],
        grads: list[Tensor],
        state: Mapping[Tensor, Any],
        groups: Sequence[tuple[int, tuple[str, ...]]],
    ) -> None:
        members: dict[Any, list[int]] = {}
        for i, (param, group) in enumerate(zip(params, groups, strict=True)):
            members.setdefault((*group, param.device, backend_for(param)), []).append(i)
        self.parts = [
            Part(group, keys, [params[i] for i in places], [state[params[i]] for i in places])
            for (group, keys, *_), places in members.items()
        ]
        self._places = [np.array(places) for places in members.values()]
        self._check_disjoint()

        held = [(param, key) for part in self.parts for param in part.params for key in part.keys]
        self._sample = held[:: len(held) // _SAMPLE + 1]
        self._spoiled: list[object] = [part for part in self.parts if part.staged or part.written]
        self._watchers = [
            weakref.ref(state[p][key].untyped_storage(), self._spoiled.append) for p, key in held
        ]
        self._fingerprint = self._read(params, grads, state)
        self._grad_addresses = list(map(_address, grads))

    def _check_disjoint(self) -> None:
        for part in self.parts:
            rows = np.sort(part.rows[part.rows["size"] > 0], order="param")
            item_sizes = np.array([dtype.itemsize for dtype in FLOATS])[rows["param_type"]]
            ends = rows["param"] + (rows["size"] * item_sizes).astype(np.uint64)
            if (ends[:-1] > rows["param"][1:]).any():
                raise ValueError(
                    f"params: got two that share memory in group {part.group}, expected each once"
                )

    def _read(self, params: list[Tensor], grads: list[Tensor], state: Mapping[Tensor, Any]) -> list[object]:
        """Whatever the rows depend on, but for the gradients' addresses."""
        return [
            object_ids(params),
            list(map(_address, params)),
            list(map(_bytes, grads)),
            all(map(Tensor.is_contiguous, grads)) or list(map(Tensor.stride, grads)),
            object_ids(itertools.chain.from_iterable(map(dict.values, state.values()))),
            [(_address(state[param][key]), param.dtype) for param, key in self._sample],
        ]

    def follow(self, params: list[Tensor], grads: list[Tensor], state: Mapping[Tensor, Any]) -> bool:
        """Whether the plan still holds. It follows gradients that have only moved, as most do."""
        try:
            if self._spoiled or self._read(params, grads, state) != self._fingerprint:
                return False
            addresses = list(map(_address, grads))
        except (KeyError, TypeError, RuntimeError):  # edited state, or a sparse gradient: look closely
            return False
        if addresses != self._grad_addresses:
            self._grad_addresses, column = addresses, np.array(addresses, np.uint64)
            for part, places in zip(self.parts, self._places, strict=True):
                part.move_gradients(column[places])
        return True
