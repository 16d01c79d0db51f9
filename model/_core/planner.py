"""Placing buffers in one array, so that two share bytes only if they are never live together."""

import bisect
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from rawkernels._backend import Backend
from rawkernels._dtypes import DType
from rawkernels._records import Array
from rawkernels._rounding import round_up

ALIGNMENT = 256  # what cuBLASLt asks of its workspace, and more than any kernel needs
BYTE = np.dtype(np.uint8)


class Buffer(NamedTuple):
    """An array that is live from moment `first` to moment `last`, both included."""

    name: str
    shape: tuple[int, ...]
    dtype: DType
    first: int = 0
    last: int = 0

    @property
    def size(self) -> int:
        """Bytes, rounded up to the alignment."""
        return round_up(math.prod(self.shape) * self.dtype.itemsize, ALIGNMENT)


class Plan:
    """An offset for each buffer. Largest first, each takes the lowest gap that is free all its life."""

    def __init__(self, buffers: Iterable[Buffer]) -> None:
        self.buffers = tuple(buffers)
        self.offsets: dict[str, int] = {}
        placed: list[tuple[int, int, int, int]] = []  # (start, end, first, last), in order
        for buffer in sorted(self.buffers, key=lambda b: -b.size):
            offset, size = 0, buffer.size
            for start, end, first, last in placed:
                if first <= buffer.last and buffer.first <= last:
                    if offset + size <= start:
                        break
                    offset = max(offset, end)
            bisect.insort(placed, (offset, offset + size, buffer.first, buffer.last))
            self.offsets[buffer.name] = offset
        self.size = max((end for _, end, _, _ in placed), default=0)

    def bind(self, backend: Backend, memory: Array) -> dict[str, Array]:
        """The buffers as views of `memory`, a byte array of at least `size`."""
        return {b.name: backend.view(memory, self.offsets[b.name], b.shape, b.dtype) for b in self.buffers}
