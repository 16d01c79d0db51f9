"""Attention's gradients."""

from .._records import Array, Attention, Extent
from .._rounding import round_up
from .attention import PADDING, Footprint, choose_tiling, features_of, launch_tiled, packed_spec
from .block import Block, scratch_bytes
from .column_sum import column_sum
from .heads import turn_heads
from .shapes import Shapes

_FOOTPRINT = Footprint(heads=6, scores=2, rows=6)


def _distance_sums(tokens: int, heads: int, head_size: int, features: frozenset[str]) -> int:
    """The floats of `DistanceSums`."""
    width = 2 * round_up(head_size, PADDING) if "distance_qk" in features else "distance_bias" in features
    return heads * 2 * tokens * width


def scratch_size(shapes: Shapes, extent: Extent) -> int:
    """Enough for the forward pass too, whose tiles are smaller."""
    tiling = choose_tiling(shapes, _FOOTPRINT, extent.head, extent.features)
    sums = 3 * extent.heads * extent.tokens * round_up(extent.head, PADDING)
    by_distance = _distance_sums(extent.tokens, extent.heads, extent.head, extent.features)
    return scratch_bytes(sums, by_distance, shapes.resident_teams * tiling.floats * tiling.spills)


def attention_backward(
    block: Block,
    dout: Array,
    qkv: Array,
    out: Array,
    lse: Array,
    bits: Array | None,
    spec: Attention,
    dqkv: Array,
    dbias: Array | None,
    accumulate: bool,
    d_distance: Array | None = None,
) -> None:
    tokens, head_size, scratch, features = len(out), spec.head_size(qkv), block.scratch(), features_of(spec)
    tiling = choose_tiling(block.shapes, _FOOTPRINT, head_size, features)
    sums = scratch.take(3, spec.heads, tokens, round_up(head_size, PADDING))
    by_distance = scratch.take(_distance_sums(tokens, spec.heads, head_size, features)) if features else None
    tasks, arrays = (spec.offsets.size - 1) * spec.kv_heads, (dout, qkv, out, lse, sums, by_distance, dqkv)
    launch_tiled(block, "attention_backward", spec, tiling, tasks, scratch, *arrays)
    if d_distance is not None:
        rows = block.rows(*d_distance.shape)
        values = packed_spec(spec, tiling, *out.shape), rows.packed, by_distance, d_distance
        block.launch("distance_sums.finish_distance_sums", rows.teams, *values, keep=spec)
    if spec.rotary:
        turn_heads(block, spec, dqkv, dqkv, -1.0)
    if dbias is not None:
        column_sum(block, dqkv, dbias, accumulate)
