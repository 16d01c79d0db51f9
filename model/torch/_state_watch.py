"""Noticing that a tensor of an optimizer's state was replaced, or pointed at other memory.

Identities are cheap to compare, but `tensor.data = ...` shows only in the address, and reading three
addresses for each parameter would nearly double a step. They cannot change while nobody can reach the
tensors. So they are read after `optimizer.state` was asked for, and for as long as any part of it is held.
"""

import gc
import itertools
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor

from rawkernels._tables import object_ids

from ._tensors import addresses

State = Mapping[Tensor, Any]


def _entries(state: State) -> list[Any]:
    """The values of every parameter's dictionary, in half the time of a loop."""
    return gc.get_referents(*state.values())


def _identities(state: State) -> bytes:
    entries = _entries(state)
    return object_ids(state, len(state)) + object_ids(entries, len(entries))


def _are_held_elsewhere(objects: list[Any]) -> bool:
    """Whether any has a reference beside this list's and one owner's, which is all that `control` has."""
    control = object()
    objects.append(control)
    counts = list(map(sys.getrefcount, objects))
    return max(counts) > counts[-1]


class StateWatch:
    """`used` are the tensors of the state that a plan names. It keeps no reference to any of it."""

    def __init__(self, state: State, used: Iterable[Tensor]) -> None:
        wanted = set(map(id, used))
        self._is_used = [id(entry) in wanted for entry in _entries(state)]
        self._identities, self._addresses = _identities(state), addresses(self._used(state)).tobytes()
        self.within_reach = True  # whoever hands the state out sets it

    def _used(self, state: State) -> list[Tensor]:
        return list(itertools.compress(_entries(state), self._is_used))

    def is_unchanged(self, state: Callable[[], State]) -> bool:
        """The state comes from a function, since an argument would itself be a reference."""
        if _identities(state()) != self._identities:
            return False
        if not self.within_reach:
            return True
        self.within_reach = False  # first, so that another thread's look during this one is not forgotten
        if (
            _are_held_elsewhere([state()])
            or _are_held_elsewhere([*state().values()])
            or _are_held_elsewhere(self._used(state()))
        ):
            self.within_reach = True
        try:
            return addresses(self._used(state())).tobytes() == self._addresses
        except (TypeError, RuntimeError):  # what has taken a dead tensor's identity has no address
            return False
