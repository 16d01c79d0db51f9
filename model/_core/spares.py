"""Stand-ins for users' arrays that kernels cannot take as they are."""

import math

import numpy as np

from rawkernels._backend import Backend
from rawkernels._checks import is_plain
from rawkernels._records import Array

from .limits import FOR_A_RESULT, allocate
from .planner import BYTE


class Spares:
    """One array for each role, such as "x" or "out", which is kept for the next call."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._memory: dict[str, Array] = {}

    def like(self, role: str, array: Array) -> Array:
        size = math.prod(array.shape) * array.dtype.itemsize
        if role not in self._memory or self._memory[role].size < size:
            self._memory[role] = allocate(self._backend, size, BYTE, FOR_A_RESULT)
        return self._backend.view(self._memory[role], 0, array.shape, array.dtype)

    def copy(self, source: Array, target: Array) -> None:
        if source is not target:
            with self._backend.operations() as ops:
                ops.copy(source, target)

    def plain(self, role: str, array: Array, on_device: bool, force_copy: bool = False) -> Array:
        """`array` itself if it is on the device, contiguous and aligned, and else a copy that is."""
        if on_device and not force_copy and is_plain(self._backend, array):
            return array
        spare = self.like(role, array)
        if on_device:
            self.copy(array, spare)
        else:
            self._backend.upload(np.ascontiguousarray(array), spare)
        return spare
