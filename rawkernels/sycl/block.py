"""What launchers work with: a stream and the scratch memory of one block of operations."""

import math
import struct
from typing import NamedTuple

from .._dtypes import FLOAT32
from .._records import Array
from .._rounding import ceil_div, round_up
from .arrays import view
from .stream import Stream


class Rows(NamedTuple):
    """A matrix shared out among teams."""

    teams: int
    packed: bytes  # a `Rows` of team.hpp


def scratch_bytes(*sizes: int) -> int:
    """What `Scratch` needs for float32 arrays of these sizes."""
    return sum(round_up(4 * size, 64) for size in sizes)


class Scratch:
    """Hands out float32 arrays for one operation. The next operation may overwrite them."""

    def __init__(self, memory: Array | None) -> None:
        self.memory, self.used = memory, 0

    def take(self, *shape: int) -> Array:
        start, size = self.used, 0 if self.memory is None else self.memory.size
        self.used += scratch_bytes(math.prod(shape))
        if self.used > size:
            raise ValueError(f"scratch: got {size} bytes, expected at least {self.used}")
        return view(self.memory, start, shape, FLOAT32)


class Block:
    def __init__(self, stream: Stream, scratch: Array | None) -> None:
        self.stream, self.shapes, self.launch = stream, stream.shapes, stream.launch
        self._scratch = scratch

    def scratch(self) -> Scratch:
        return Scratch(self._scratch)

    def rows(self, count: int, columns: int) -> Rows:
        run = self.shapes.run(count)
        return Rows(ceil_div(count, run), struct.pack("3q", count, columns, run))
