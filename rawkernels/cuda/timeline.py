"""Each kernel's time and work, while a profile is taken."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import cupy
from cuda.bindings import driver

from .kernel import check


class Launch(NamedTuple):
    kernel: str
    seconds: float
    flops: int
    bytes: int


class Timeline:
    """Events between the kernels of a graph that is being captured. Each replay times them afresh."""

    def __init__(self) -> None:
        self._events: list[Any] = []
        self._work: list[tuple[str, int, int]] = []
        self._description = ""

    def mark(self, stream: int) -> None:
        self._events.append(cupy.cuda.Event())
        flag = driver.CUevent_record_flags.CU_EVENT_RECORD_EXTERNAL  # a node of the graph, not an edge
        (status,) = driver.cuEventRecordWithFlags(self._events[-1].ptr, stream, flag)
        check(status, "timing a kernel")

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
