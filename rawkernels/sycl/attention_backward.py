"""Attention's gradients."""

from .._records import Array, Attention, Extent
from .._rounding import round_up
from .attention import PADDING, Footprint, choose_tiling, launch_tiled
from .block import Block, scratch_bytes
from .column_sum import column_sum
from .shapes import Shapes

_FOOTPRINT = Footprint(heads=6, scores=2, rows=6)


def scratch_size(shapes: Shapes, extent: Extent) -> int:
    """Enough for the forward pass too, whose tiles are smaller."""
    head_size = extent.hidden // extent.heads
    tiling = choose_tiling(shapes, _FOOTPRINT, head_size)
    sums = 3 * extent.heads * extent.tokens * round_up(head_size, PADDING)
    return scratch_bytes(sums, shapes.resident_teams * tiling.floats * tiling.spills)


def attention_backward(
    block: Block,
    dout: Array,
    qkv: Array,
    out: Array,
    lse: Array,
    bits: Array | None,
    spec: Attention,
    dqkv: Array,
    dbias: Array,
    accumulate: bool,
    d_distance: Array | None = None,
) -> None:
    tokens, head_size, scratch = out.shape[0], out.shape[1] // spec.heads, block.scratch()
    tiling, tasks = choose_tiling(block.shapes, _FOOTPRINT, head_size), (spec.offsets.size - 1) * spec.heads
    sums = scratch.take(3, spec.heads, tokens, round_up(head_size, PADDING))
    launch_tiled(block, "attention_backward", spec, tiling, tasks, scratch, dout, qkv, out, lse, sums, dqkv)
    column_sum(block, dqkv, dbias, accumulate)
