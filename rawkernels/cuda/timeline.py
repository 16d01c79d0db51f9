"""Each kernel's time and work, while a profile is taken."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import cupy
from cupy.cuda import runtime


class Launch(NamedTuple):
    kernel: str
    seconds: float
    flops: int
    bytes: int


class Timeline:
    """An event after each kernel. Kernels then neither overlap nor start early."""

    def __init__(self) -> None:
        self._events: list[Any] = []
        self._work: list[tuple[str, int, int]] = []
        self._description = ""

    def mark(self, stream: int) -> None:
        self._events.append(cupy.cuda.Event())
        runtime.eventRecord(self._events[-1].ptr, stream)

    def describe_next(self, description: str) -> None:
        self._description = description

    def add(self, name: str, stream: int, flops: int, moved: Iterable[Any]) -> None:
        """`moved` has arrays, or counts of bytes."""
        size = sum(item if isinstance(item, int) else item.nbytes for item in moved if item is not None)
        self._work.append((self._description or name, flops, size))
        self._description = ""
        self.mark(stream)

    def launches(self) -> list[Launch]:
        self._events[-1].synchronize()
        spans = zip(self._work, self._events, self._events[1:], strict=False)
        return [
            Launch(name, cupy.cuda.get_elapsed_time(start, end) / 1000, flops, size)
            for (name, flops, size), start, end in spans
        ]
