"""What the launchers of one block of operations share: the stream, the scratch and deferred work."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import cupy
from cupy.cuda import runtime

from .._dtypes import FLOATS, DType
from .._records import Array
from .common.finish_sums import Sum, finish_sums
from .cublas import WORKSPACE_SIZE
from .device import Device
from .kernel import Entry

SCRATCH_ALIGNMENT = 256
SHARED_WORKSPACE_SIZE = 2 * WORKSPACE_SIZE  # cuBLASLt's, for the block's stream and the one beside it


class Block:
    def __init__(self, device: Device, scratch: Array | None) -> None:
        self.device, self.properties = device, device.properties
        self._scratch = scratch
        self._used, self._end = 0, 0 if scratch is None else scratch.size  # what lies between is free
        self._workspace: int | None = None
        self._deferred: dict[Callable[[Block, list[Any]], None], list[Any]] = {}
        self._sums: list[Sum] = []
        self._settled = False
        self._side: tuple[Any, Any] | None = None

    def __enter__(self) -> Self:
        self.device.__enter__()
        self.stream: int = cupy.cuda.get_current_stream().ptr
        return self

    def __exit__(self, error_type: object, *error: object) -> None:
        try:
            if error_type is None:
                for finish, items in self._deferred.items():
                    finish(self, items)
                finish_sums(self.launch, self._sums, self._settled)
            self._join()
        finally:
            self.device.__exit__()

    def defer(self, finish: Callable[["Block", list[Any]], None], item: Any) -> None:
        """As the block ends, `finish` gets all the items that were left for it."""
        self._deferred.setdefault(finish, []).append(item)

    def launch(
        self,
        entry: Entry,
        grid: int | tuple[int, int],
        *arguments: Any,
        flops: int = 0,
        moved: Sequence[Any] = (),
        writes_no_sums: bool = False,
    ) -> None:
        """`flops` and `moved` are for profiles: the bytes are those of the array arguments and of `moved`.

        If a block ends with a kernel that `writes_no_sums`, its `partial_sums` are finished beside that one.
        """
        if self.device.wanted is not None:
            self.device.wanted.add(entry)
            return
        kernel, self._settled = self.device.kernel(entry), writes_no_sums
        kernel.launch((grid, 1) if isinstance(grid, int) else grid, arguments, self.stream)
        if self.device.timeline:
            arrays = (argument for argument in arguments if isinstance(argument, cupy.ndarray))
            self.device.timeline.add(entry.function, self.stream, flops, (*arrays, *moved))

    def call(
        self, name: str, queue: Callable[[int], object], *moved: Any, flops: int = 0, beside: bool = False
    ) -> None:
        """Queue a library's work, through `queue(stream)`; if `beside`, off the block's critical path."""
        if self.device.wanted is not None:
            return
        self._settled = False
        forks = beside and self.device.allows_side_streams and not self.device.timeline
        queue(self._fork() if forks else self.stream)
        if self.device.timeline:
            self.device.timeline.add(name, self.stream, flops, moved)

    def _fork(self) -> int:
        side, event = self._side = self.device.side_stream(self.stream)
        runtime.eventRecord(event.ptr, self.stream)
        runtime.streamWaitEvent(side.ptr, event.ptr)
        return int(side.ptr)

    def _join(self) -> None:
        if self._side:
            (side, event), self._side = self._side, None
            runtime.eventRecord(event.ptr, side.ptr)
            runtime.streamWaitEvent(self.stream, event.ptr)

    def take(self, size: int) -> int:
        """The address of `size` bytes of scratch, which are the caller's until the block ends."""
        start = 0 if self._scratch is None else self._scratch.data.ptr
        offset = self._used + -(start + self._used) % SCRATCH_ALIGNMENT
        if offset + size > self._end:
            raise ValueError(f"scratch: got {self._end} bytes, expected at least {offset + size}")
        self._used = offset + size
        return start + offset

    def take_array(self, shape: tuple[int, ...], dtype: DType) -> Array:
        """`take`, as an array."""
        address = self.take(math.prod(shape) * dtype.itemsize)
        assert self._scratch is not None
        return cupy.ndarray(shape, dtype, self._scratch.data + (address - self._scratch.data.ptr))

    @contextmanager
    def borrow_array(self, shape: tuple[int, ...], dtype: DType) -> Iterator[Array]:
        """Scratch for one operation, from the far end."""
        assert self._scratch is not None
        end, offset = self._end, self._end - math.prod(shape) * dtype.itemsize
        offset -= (self._scratch.data.ptr + offset) % SCRATCH_ALIGNMENT
        if offset < self._used:
            raise ValueError(f"scratch: got {self._scratch.size} bytes, expected {self._used - offset} more")
        self._end = offset
        yield cupy.ndarray(shape, dtype, self._scratch.data + offset)
        self._end = end

    def product_workspace(self, stream: int) -> int:
        if self._workspace is None:
            self._workspace = self.take(SHARED_WORKSPACE_SIZE)
        return self._workspace + WORKSPACE_SIZE * (stream != self.stream)

    def shared_workspace(self) -> int:
        """Both streams' workspaces as one, for a kernel of ours. Work beside the block ends first."""
        self._join()
        return self.product_workspace(self.stream)

    def partial_sums(self, rows: int, out: Array, accumulate: bool) -> int:
        """The address of float32 [rows, out.size], whose columns are summed into `out` as the block ends."""
        address = self.take(4 * rows * out.size)
        self._sums.append(Sum(address, out, rows, out.size, FLOATS.index(out.dtype), accumulate))
        return address
