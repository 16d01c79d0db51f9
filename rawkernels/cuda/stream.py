"""Streams by their raw handles, and changing CuPy's current stream for a while."""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import cupy
from cupy.cuda import runtime


class _RawStream(NamedTuple):
    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


class Place(NamedTuple):
    """Where a caller queues work. All threads' own default streams have one handle, but are not one."""

    stream: Any
    thread: int | None

    @classmethod
    def current(cls, device: int) -> "Place":
        stream = cupy.cuda.get_current_stream(device)
        return cls(stream, threading.get_ident() if stream.ptr == runtime.streamPerThread else None)

    def wait_for(self, earlier: "Place") -> None:
        """Order this place's next work after all that `earlier` has. The GPU is the current one."""
        if is_capturing(self.stream.ptr) or is_capturing(earlier.stream.ptr):
            return  # a capture may not be tied to work outside it
        # Another thread's default stream has no handle here, but the legacy stream waits for it.
        source = earlier.stream.ptr if earlier.thread is None else runtime.streamLegacy
        done = cupy.cuda.Event(disable_timing=True)
        runtime.eventRecord(done.ptr, source)
        runtime.streamWaitEvent(self.stream.ptr, done.ptr)


@functools.lru_cache(maxsize=256)
def external_stream(device: int, handle: int) -> Any:
    return cupy.cuda.Stream.from_external(_RawStream(handle)) if handle else cupy.cuda.Stream.null


def is_capturing(handle: int) -> bool:
    """The default stream never is, and asking it during another's capture may be an error."""
    return bool(handle and runtime.streamIsCapturing(handle))


@contextmanager
def current_stream(stream: Any) -> Iterator[Any]:
    """Unlike `with stream`, this also returns to a stream that the caller chose with `use()`."""
    previous = cupy.cuda.get_current_stream()
    stream.use()
    try:
        yield stream
    finally:
        previous.use()
