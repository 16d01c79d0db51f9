"""An optimizer's tensors as tables on their devices, and a cheap test that those are still right.

A step over thousands of small tensors is bound by the host. So each step only rereads addresses and
layouts, by mapping PyTorch's own accessors over the tensors. All else waits until one has changed.
An address could also be freed and given to another tensor, so the death of a storage ends a plan too.
"""

import itertools
import operator
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rawkernels._dtypes import FLOATS
from rawkernels._records import TENSOR_ROW

from ._tensors import addresses, backend_for, capturing, is_lazy, numpy_dtype
from ._update_memory import WrittenMemory

State = Mapping[Tensor, dict[str, Any]]

_grad, _dtype, _device = map(operator.attrgetter, ("grad", "dtype", "device"))
_version = operator.attrgetter("_version")  # autograd's count of writes, which `increment_version` advances

#: The field of a row that each key of a parameter's state fills.
FIELDS = {
    "step": "step",
    "exp_avg": "m",
    "exp_avg_sq": "v",
    "max_exp_avg_sq": "v_max",
    "master_param": "param",
}


class Member(NamedTuple):
    """A parameter that this step updates."""

    name: str
    group: int
    param: Tensor
    grad: Tensor
    state: dict[str, Tensor]  # the entries that the update uses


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

    def __init__(self, members: Sequence[Member]) -> None:
        self.group, self.params = members[0].group, [member.param for member in members]
        self.device, self.backend = self.params[0].device, backend_for(self.params[0])
        self.staged: list[tuple[Tensor, Tensor]] = []  # strided tensors and their contiguous stand-ins
        self.written: list[tuple[Tensor, Tensor]] = []
        self.rows = np.array(list(map(self._row, members)), TENSOR_ROW)
        self._table: Any = None

    def _row(self, member: Member) -> tuple[int, ...]:
        param, state = member.param, member.state
        tensors = {"param": param.detach(), "grad": member.grad.detach()}
        if "master_param" in state:
            tensors["working"] = tensors["param"]
        tensors |= {FIELDS[key]: tensor for key, tensor in state.items() if key != "step"}
        if any(map(is_lazy, tensors.values())) or not _share_a_layout(list(tensors.values())):
            for field, tensor in tensors.items():
                if is_lazy(tensor) or not tensor.is_contiguous():
                    tensors[field] = tensor.clone(memory_format=torch.contiguous_format)
                    (self.staged if field == "grad" else self.written).append((tensor, tensors[field]))
        fields = "grad", "param", "m", "v", "v_max", "working"
        starts = [tensors[field].data_ptr() if field in tensors else 0 for field in fields]
        types = (tensors["grad"], tensors["param"], tensors["m"], param)
        return (
            *starts,
            state["step"].data_ptr(),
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

    def move_gradients(self, starts: NDArray[np.uint64]) -> None:
        self.rows["grad"], self._table = starts, None


def make_table(parts: Sequence[Part]) -> Any:
    with _graph_memory(parts[0].device):
        return parts[0].backend.tensor_table(np.concatenate([part.rows for part in parts]))


def _entries(state: State) -> list[Any]:
    """The values of every parameter's dictionary."""
    return list(itertools.chain.from_iterable(map(dict.values, state.values())))


class UpdatePlan:
    """The parts for those of `params` that have gradients, which are the `members`."""

    def __init__(self, params: Sequence[Tensor], members: Sequence[Member], state: State) -> None:
        self.params, grads = [member.param for member in members], [member.grad for member in members]
        written = {member.name: member.param for member in members}
        written |= {f"{key} of {m.name}": tensor for m in members for key, tensor in m.state.items()}
        self._written = WrittenMemory(written, {f"the gradient of {m.name}": m.grad for m in members})

        places: dict[object, list[int]] = {}
        for i, (_, group, param, _, own) in enumerate(members):
            places.setdefault((group, *own, param.device, backend_for(param)), []).append(i)
        self.parts = [Part([members[i] for i in part]) for part in places.values()]
        self._places = [np.array(part) for part in places.values()]

        self._spoiled: list[object] = [part for part in self.parts if part.staged or part.written]
        self._watchers = [weakref.ref(t.untyped_storage(), self._spoiled.append) for t in written.values()]
        planned = set(map(id, written.values()))
        self._is_planned = [id(entry) in planned for entry in _entries(state)]
        self._state_reading = self._read_state(state)
        self._idle = [param for param in params if param.grad is None]
        self._is_strided = [not tensor.is_contiguous() for tensor in (*self.params, *grads)]
        self._reading = self._read(params, grads)
        self._devices = list(map(_device, grads))
        self._grad_addresses = addresses(grads)
        self._grad_sizes = np.array([grad.nbytes for grad in grads], np.uint64)
        self._grad_item_sizes = np.array([grad.itemsize for grad in grads], np.uint64)
        self._mastered = [member.param for member in members if "master_param" in member.state]
        self.note_versions()

    def note_versions(self) -> None:
        """From here on, a write to a parameter that has a master copy is somebody else's."""
        self._versions = list(map(_version, self._mastered))

    def _read_state(self, state: State) -> list[list[int]]:
        entries = _entries(state)
        planned = itertools.compress(entries, self._is_planned)
        # `tensor.data = ...` shows only in the address.
        return [list(map(id, itertools.chain(state, entries))), list(map(Tensor.data_ptr, planned))]

    def has_state(self, state: State) -> bool:
        """Whether its tensors are still the planned ones, on the same memory."""
        try:
            return self._read_state(state) == self._state_reading
        except (TypeError, RuntimeError):  # something is no dense tensor, which a new plan will say
            return False

    def _read(self, params: Sequence[Tensor], grads: Sequence[Tensor]) -> list[list[Any]]:
        """What the tables assume of these, except where the gradients are. It keeps no tensor alive."""
        operands = [*self.params, *grads]
        strided = itertools.compress(operands, self._is_strided)
        return [
            list(map(id, params)),
            list(map(Tensor.data_ptr, self.params)),
            list(map(Tensor.is_neg, grads)),
            list(map(_dtype, operands)),
            # A contiguous tensor is updated as a flat one. These two take a third of the time of its layout.
            list(map(Tensor.is_contiguous, operands)),
            list(map(Tensor.numel, operands)),
            [(tensor.shape, tensor.stride()) for tensor in strided],
        ]

    def follow(self, params: Sequence[Tensor]) -> list[Tensor] | None:
        """The gradients, if the plan still holds. It follows those that have only moved, as most do."""
        if (
            self._spoiled
            or any(param.grad is not None for param in self._idle)
            or list(map(_version, self._mastered)) != self._versions
        ):
            return None
        grads = list(map(_grad, self.params))
        try:
            reading, starts = self._read(params, grads), addresses(grads)
        except (AttributeError, TypeError, RuntimeError):  # None, or no dense tensor: a new plan will say
            return None
        if reading != self._reading:
            return None
        if not np.array_equal(starts, self._grad_addresses):
            if not self._can_move(grads, starts):
                return None
            self._grad_addresses = starts
            for part, places in zip(self.parts, self._places, strict=True):
                part.move_gradients(starts[places])
        return grads

    def _can_move(self, grads: Sequence[Tensor], starts: NDArray[np.uint64]) -> bool:
        """Whether the gradients have memory of their own, on the same devices as before."""
        offsets = np.fromiter(map(Tensor.storage_offset, grads), np.uint64) * self._grad_item_sizes
        return (
            list(map(_device, grads)) == self._devices
            and not self._grad_sizes[starts == offsets].any()
            and not self._written.meets(starts, starts + self._grad_sizes)
        )
