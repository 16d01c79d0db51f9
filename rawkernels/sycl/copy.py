"""Moving data: copies between any strides and types, zeros, and rows picked by index."""

import math
import struct

from .._records import Array
from .._rounding import ceil_div
from .arrays import strides
from .block import Block

_AXES = 8  # as in copy.cpp
_MOST_TEAMS = 2**16


def _merged_axes(x: Array, out: Array) -> list[tuple[int, int, int]]:
    """(size, stride in x, stride in out), last axis first, with neighbours joined where both allow it."""
    axes: list[tuple[int, int, int]] = []
    for size, step_in, step_out in reversed(list(zip(out.shape, strides(x), strides(out), strict=True))):
        if size == 1:
            continue
        if axes and (step_in, step_out) == (axes[-1][0] * axes[-1][1], axes[-1][0] * axes[-1][2]):
            axes[-1] = (axes[-1][0] * size, *axes[-1][1:])
        else:
            axes.append((size, step_in, step_out))
    return axes or [(1, 0, 0)]


def copy(block: Block, x: Array, out: Array, factor: Array | None = None) -> None:
    if not out.size:
        return
    axes, span = _merged_axes(x, out), block.shapes.span
    if len(axes) > _AXES:
        for i in range(out.shape[0]):
            copy(block, x[i], out[i], factor)
        return
    tasks = ceil_div(axes[0][0], span) * math.prod(axis[0] for axis in axes[1:])
    padded = axes + [(0, 0, 0)] * (_AXES - len(axes))
    layout = struct.pack(f"{1 + 3 * _AXES}q", len(axes), *(axis[i] for i in range(3) for axis in padded))
    teams = min(tasks, ceil_div(out.size, span), _MOST_TEAMS)
    block.launch("copy.copy", teams, x, out, factor, layout, span, tasks)


def zero(block: Block, out: Array) -> None:
    size, span = out.size * out.dtype.itemsize, 4 * block.shapes.span
    block.launch("copy.zero", ceil_div(size, span), out, size, span)


def take_rows(block: Block, x: Array, index: Array, out: Array) -> None:
    rows = block.rows(out.shape[0], math.prod(out.shape[1:]) * out.dtype.itemsize)
    block.launch("copy.take_rows", rows.teams, rows.packed, x, index, out)
