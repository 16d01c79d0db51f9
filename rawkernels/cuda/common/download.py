"""Device-to-host copies that are waited for later, and not for the work that is queued after them."""

from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime
from numpy.typing import NDArray

from ..._records import Array
from ..context import on_device
from ..errors import with_room

_POOL = cupy.cuda.PinnedMemoryPool()  # pinning takes longer than the copy


class Download:
    """Made with the array's GPU, `number`, current. Calling it gives the values, in pinned memory."""

    _copied: Any = None

    def __init__(self, array: Array, number: int) -> None:
        self._number = number
        size, stream = array.nbytes, cupy.cuda.get_current_stream()
        pinned = with_room(f"pinning {size:,} bytes of host memory", lambda: _POOL.malloc(max(size, 1)))
        self._host: NDArray[Any] = np.ndarray(array.shape, array.dtype, pinned)
        if size:
            runtime.memcpyAsync(pinned.ptr, array.data.ptr, size, runtime.memcpyDeviceToHost, stream.ptr)
            self._copied = stream.record(cupy.cuda.Event(disable_timing=True))

    def __call__(self) -> NDArray[Any]:
        self._wait()
        return self._host

    def __del__(self) -> None:
        self._wait()  # the pool must not hand out memory that is still being written

    def _wait(self) -> None:
        if self._copied is not None:
            with on_device(self._number):  # or using and destroying the event would make a context on GPU 0
                self._copied.synchronize()
                self._copied = None
