"""Where named tensors lie in one flat array. Models and the frameworks' adapters share this layout."""

import math
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from .planner import ALIGNMENT

Shapes: TypeAlias = Mapping[str, tuple[int, ...]]

_STEP = ALIGNMENT // 2  # in elements, so that tensors are aligned in 16 bits too


class Slot(NamedTuple):
    """Where a tensor lies, in elements."""

    offset: int
    shape: tuple[int, ...]
    padded_shape: tuple[int, ...]  # with rows of zeros that only kernels see

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def gap_after(size: int) -> int:
    """How many zeros follow a tensor of this size, to align the next."""
    return -size % _STEP


def lay_out(shapes: Shapes, padded_rows: Mapping[str, int] | None = None) -> tuple[dict[str, Slot], int]:
    """Each tensor's slot, in order, and the size of the whole array."""
    slots, end = {}, 0
    for name, shape in shapes.items():
        padded = (padded_rows[name], *shape[1:]) if padded_rows and name in padded_rows else shape
        slots[name] = Slot(end, shape, padded)
        end += math.prod(padded)
        end += gap_after(end)
    return slots, end
