"""One array that holds every buffer of a model, and grows to suit the largest batch."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from rawkernels._backend import Backend
from rawkernels._records import Array

from .limits import allocate
from .planner import BYTE, Plan

T = TypeVar("T")


class Workspace(Generic[T]):
    """The array, and for recent shapes whatever the model made of its views.

    All shapes share the same bytes, so nothing in it outlives a pass with another key.
    """

    def __init__(self, backend: Backend, capacity: int = 64) -> None:
        self.backend = backend
        self.memory: Array | None = None
        self._stream: object = None  # the one that `memory` was allocated on
        self._capacity = capacity
        self._bound: OrderedDict[Hashable, T] = OrderedDict()

    @property
    def size(self) -> int:
        return 0 if self.memory is None else int(self.memory.size)

    def reserve(self, size: int, advice: str) -> None:
        """Grow to at least `size` bytes. Growing loses the contents, and so does failing to."""
        if self.memory is not None and size <= self.size:
            return
        stream = self.backend.follow(None)
        if self.memory is not None and stream != self._stream:
            self.backend.synchronize()  # the other stream could reuse the bytes at once
        self.forget()
        self.memory = None  # first, so that the old and the new array need not both fit
        self.memory, self._stream = allocate(self.backend, size, BYTE, advice), stream

    def forget(self) -> None:
        """Drop what `bind` stored."""
        self._bound.clear()

    def get(self, key: Hashable) -> T | None:
        """What `bind` stored under `key`, if it is still valid."""
        bound = self._bound.get(key)
        if bound is not None:
            self._bound.move_to_end(key)
        return bound

    def bind(self, key: Hashable, plan: Plan, build: Callable[[dict[str, Array]], T]) -> T:
        """Store under `key` what `build` makes of the views of `plan`, for which room is reserved."""
        bound = self._bound[key] = build(plan.bind(self.backend, self.memory))
        if len(self._bound) > self._capacity:
            self._bound.popitem(last=False)
        return bound
