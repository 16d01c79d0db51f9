"""Streams by their raw handles, and changing CuPy's current stream for a while."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import cupy
from cupy.cuda import runtime


class _RawStream(NamedTuple):
    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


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
