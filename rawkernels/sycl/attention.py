"""Attention's forward pass, and the tiling that it shares with backward."""

import struct
from typing import NamedTuple

from .._records import Array, Attention
from .._rounding import ceil_div, round_up
from .arrays import address
from .block import Block, Scratch
from .prepare_mask import broadcast_strides
from .shapes import Shapes
from .stream import LocalMemory, dropout_bytes, tensor_bytes

PADDING = 16  # as in tiles.hpp


class Footprint(NamedTuple):
    """The tiles that a kernel takes from its `TileMemory`."""

    heads: int  # of tile × head size
    scores: int  # of tile × tile
    rows: int  # of 1 × tile, at most

    def floats(self, tile: int, head_size: int) -> int:
        return tile * (self.heads * round_up(head_size, PADDING) + self.scores * tile + self.rows)


class Tiling(NamedTuple):
    tile: int
    floats: int  # a team's tile memory
    spills: bool  # that is too much for local memory, and lies in scratch


_FOOTPRINT = Footprint(heads=3, scores=1, rows=32)
#: What `DistanceTerms` takes beside that.
_BY_DISTANCE = {"distance_bias": Footprint(0, 0, rows=2), "distance_qk": Footprint(heads=5, scores=4, rows=0)}


def features_of(spec: Attention) -> frozenset[str]:
    """Those that need memory."""
    return frozenset(name for name in _BY_DISTANCE if getattr(spec, name) is not None)


def choose_tiling(shapes: Shapes, own: Footprint, head_size: int, features: frozenset[str]) -> Tiling:
    parts = own, *(more for name, more in _BY_DISTANCE.items() if name in features)
    footprint = Footprint(*map(sum, zip(*parts, strict=True)))
    for tile in shapes.tiles:
        if 4 * footprint.floats(tile, head_size) <= shapes.local_bytes:
            return Tiling(tile, footprint.floats(tile, head_size), spills=False)
    return Tiling(shapes.tiles[-1], footprint.floats(shapes.tiles[-1], head_size), spills=True)


def packed_spec(spec: Attention, tiling: Tiling, tokens: int, hidden: int) -> bytes:
    """An `Attention` of attention.hpp."""
    mask_strides = [0] * 3 if spec.mask is None else [step // 4 for step in broadcast_strides(spec.mask)[:3]]
    window = spec.max_length if spec.window is None else min(spec.window, spec.max_length)
    numbers = struct.pack(
        "13q2Q",
        *(tokens, spec.offsets.size - 1, spec.max_length, spec.heads, hidden // spec.heads),
        *(bool(spec.causal), window, spec.group, tiling.tile, tiling.floats, *mask_strides),
        *(address(spec.offsets), 0 if spec.mask is None else address(spec.mask)),
    )
    return numbers + tensor_bytes(spec.distance_bias) + tensor_bytes(spec.distance_qk)


def launch_tiled(
    block: Block, kernel: str, spec: Attention, tiling: Tiling, tasks: int, scratch: Scratch, *arrays: Array
) -> None:
    """`arrays` start with one of [tokens, hidden]."""
    packed = packed_spec(spec, tiling, *arrays[0].shape)
    source, teams, spill, local = kernel, tasks, None, LocalMemory(4 * tiling.floats)
    if tiling.spills:
        source, teams = f"{kernel}_wide", min(tasks, block.shapes.resident_teams)
        spill, local = scratch.take(teams, tiling.floats), LocalMemory(4)
    block.launch(
        f"{source}.{kernel}", teams, packed, dropout_bytes(spec.dropout), *arrays, spill, local, keep=spec
    )


def attention(block: Block, qkv: Array, spec: Attention, out: Array, lse: Array, bits: Array | None) -> None:
    tiling = choose_tiling(block.shapes, _FOOTPRINT, spec.head_size(qkv), features_of(spec))
    tasks = (spec.offsets.size - 1) * spec.heads * ceil_div(spec.max_length, tiling.tile)
    launch_tiled(block, "attention", spec, tiling, tasks, block.scratch(), out, qkv, lse)


def attention_bits(block: Block, spec: Attention, tokens: int, bits: Array) -> None:
    """There are none to draw: backward makes its own."""
