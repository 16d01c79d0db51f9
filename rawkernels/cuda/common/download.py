"""Device-to-host copies that are waited for later, and not for the work that is queued after them."""

from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime
from numpy.typing import NDArray

from ..._records import Array
from ..errors import with_room

_POOL = cupy.cuda.PinnedMemoryPool()  # pinning takes longer than the copy


class Download:
    """Made with the array's GPU current. Calling it gives the values, in pinned memory."""

    _copied: Any = None

    def __init__(self, array: Array) -> None:
        size, stream = array.nbytes, cupy.cuda.get_current_stream()
        pinned = with_room(f"pinning {size:,} bytes of host memory", lambda: _POOL.malloc(max(size, 1)))
        self._host: NDArray[Any] = np.ndarray(array.shape, array.dtype, pinned)
        if size:
            runtime.memcpyAsync(pinned.ptr, array.data.ptr, size, runtime.memcpyDeviceToHost, stream.ptr)
            self._copied = stream.record(cupy.cuda.Event(disable_timing=True))

    def __call__(self) -> NDArray[Any]:
        if self._copied is not None:
            self._copied.synchronize()
            self._copied = None
        return self._host

    def __del__(self) -> None:
        if self._copied is not None:  # the pool must not hand out memory that is still being written
            self._copied.synchronize()
