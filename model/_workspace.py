"""One array that holds every buffer of a model, and grows to suit the largest batch."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from rawkernels._backend import Backend
from rawkernels._records import Array

from ._layer_memory import BYTE
from ._planner import Plan

T = TypeVar("T")


class Workspace(Generic[T]):
    """The array, and for recent shapes whatever the model made of its views.

    All shapes share the same bytes, so nothing in it outlives a pass with another key.
    """

    def __init__(self, backend: Backend, capacity: int = 64) -> None:
        self.backend = backend
        self.memory: Array | None = None
        self.generation = 0  # rises whenever the array moves, which makes recorded graphs stale
        self._capacity = capacity
        self._bound: OrderedDict[Hashable, T] = OrderedDict()

    @property
    def size(self) -> int:
        return 0 if self.memory is None else int(self.memory.size)

    def reserve(self, size: int) -> None:
        """Grow to at least `size` bytes. Growing loses the contents."""
        if self.memory is None or size > self.size:
            self.release()  # first, so that the old and the new array need not both fit
            self.memory = self.backend.empty(size, BYTE)

    def release(self) -> None:
        self._bound.clear()
        self.memory = None
        self.generation += 1

    def get(self, key: Hashable) -> T | None:
        """What `bind` stored under `key`, if it is still valid."""
        bound = self._bound.get(key)
        if bound is not None:
            self._bound.move_to_end(key)
        return bound

    def bind(self, key: Hashable, plan: Plan, build: Callable[[dict[str, Array]], T]) -> T:
        """Make room for `plan`, and store under `key` what `build` makes of its views."""
        self.reserve(plan.size)
        bound = self._bound[key] = build(plan.bind(self.backend, self.memory))
        if len(self._bound) > self._capacity:
            self._bound.popitem(last=False)
        return bound
