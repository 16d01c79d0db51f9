"""Host-to-device copies that return at once and leave the host's array free."""

import ctypes
from collections import deque
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime
from numpy.typing import NDArray

from ..._rounding import ceil_div, round_up
from ..block import Block
from ..compiler import variant
from ..errors import with_room
from ..kernel import Entry
from ..stream import is_capturing

_UPLOAD = Entry(variant("upload"), 256)
_FETCH = _UPLOAD._replace(name="fetch_pinned")
_PAYLOAD, _MOST_FETCHED = 1024, 64 << 10
_RING_SIZE = 8 << 20


def _copy(block: Block, source: int, target: int, size: int) -> None:
    """Through the block, so that a profile does not count it as part of the next kernel."""
    kind = runtime.memcpyHostToDevice
    block.call("memcpy from the host", lambda stream: runtime.memcpyAsync(target, source, size, kind, stream))


class Uploader:
    """Small arrays travel as kernel arguments, and middling ones through a ring of pinned memory."""

    def __init__(self) -> None:
        self._ring: Any = None
        self._position = 0  # counts on past the ring's end
        self._in_flight: deque[tuple[int, Any]] = deque()  # where each copy starts, and its event

    def upload(self, block: Block, host: NDArray[Any], address: int) -> None:
        data = np.ascontiguousarray(host).reshape(-1).view(np.uint8)
        # A graph would read the ring again at each replay, long after it was reused.
        if data.size <= _PAYLOAD or is_capturing(block.stream):
            for start in range(0, data.size, _PAYLOAD):
                piece = data[start : start + _PAYLOAD].tobytes()
                block.launch(_UPLOAD, 1, address + start, len(piece), piece)
            return
        if data.size > _RING_SIZE // 2:  # the driver stages it, and returns once it has been read
            _copy(block, data.ctypes.data, address, data.size)
            runtime.streamSynchronize(block.stream)  # unless it was pinned already
            return
        start = self._reserve(data.size)
        staged = self._ring.ptr + start % _RING_SIZE
        ctypes.memmove(staged, data.ctypes.data, data.size)
        if data.size <= _MOST_FETCHED and not (address | data.size) % 16:
            block.launch(_FETCH, ceil_div(data.size, 16 * _FETCH.threads), address, staged, data.size // 16)
        else:
            _copy(block, staged, address, data.size)
        copied = cupy.cuda.Event(disable_timing=True)
        runtime.eventRecord(copied.ptr, block.stream)
        self._in_flight.append((start, copied))

    def _reserve(self, size: int) -> int:
        """Waits only if the host is a whole ring ahead of the device."""
        if self._ring is None:
            doing = f"pinning {_RING_SIZE:,} bytes of host memory"
            self._ring = with_room(doing, lambda: cupy.cuda.PinnedMemory(_RING_SIZE))
        start = round_up(self._position, 256)
        if start % _RING_SIZE + size > _RING_SIZE:
            start = round_up(start, _RING_SIZE)
        self._position = start + size
        while self._in_flight and self._in_flight[0][0] < self._position - _RING_SIZE:
            _, copied = self._in_flight.popleft()
            if not copied.done:
                copied.synchronize()
        return start
