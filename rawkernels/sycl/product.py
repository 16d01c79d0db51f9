"""Our own matrix product, for the CPUs on which it is faster than oneMKL's. product.cpp explains it."""

import struct
from typing import NamedTuple

from .._records import Array
from .._rounding import ceil_div, round_up
from .block import Block
from .finish import Finish
from .shapes import Shapes
from .stream import LocalMemory

_STRIP, _PANEL = 6, 16  # rows and columns of the sums in registers, as in product.cpp
_MOST_SLAB = 384  # a deeper one leaves a band too few columns to repay fetching `a`
_MOST_PACKED = 62 * 1024  # floats of `b` and the bias, which leave room in an L2 cache of 512 KB
_LEAST_RUN, _MOST_RUN = 96, 768  # a shorter run does not repay its packing


class Pieces(NamedTuple):
    run: int  # a team's rows
    band: int  # its columns
    slab: int  # the depth that it packs at once


def pieces(shapes: Shapes, rows: int, columns: int, depth: int) -> Pieces:
    """The slab follows from the depth alone, so a row's sums do not depend on the batch."""
    packed = min(_MOST_PACKED, shapes.local_bytes // 4 - _STRIP * _PANEL)
    deepest = min(_MOST_SLAB, (packed // _PANEL - 1) // _PANEL * _PANEL)
    slab = _part(depth, ceil_div(depth, deepest), _PANEL)
    bands = ceil_div(columns, packed // (slab + 1) // _PANEL * _PANEL)
    teams = round_up(bands * ceil_div(rows, _MOST_RUN), shapes.resident_teams)
    runs = min(ceil_div(teams, bands), ceil_div(rows, _LEAST_RUN))
    return Pieces(_part(rows, runs, _STRIP), _part(columns, max(bands, teams // runs), _PANEL), slab)


def _part(size: int, parts: int, unit: int) -> int:
    return round_up(ceil_div(size, parts), unit)


def own_product(block: Block, a: Array, b: Array, partial: Array, finish: Finish) -> None:
    """finish(a bᵀ). `a` and `partial` are float32."""
    if not partial.size:
        return
    (rows, columns), depth = partial.shape, a.shape[1]
    run, band, slab = pieces(block.shapes, rows, columns, depth)
    shape = struct.pack("6q", rows, columns, depth, run, band, slab)
    teams = ceil_div(rows, run) * ceil_div(columns, band)
    local = LocalMemory(4 * (_STRIP * _PANEL + (slab + 1) * band))
    block.launch("product.product", teams, shape, a, b, partial, finish.packed(), local, keep=finish)
