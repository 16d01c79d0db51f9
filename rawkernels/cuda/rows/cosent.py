"""Launches cosent.cu."""

from ..._records import Array, Extent
from ..._rounding import ceil_div
from ..block import Block
from ..compiler import variant
from ..kernel import Entry

_SIMILARITIES, _TERMS, _COSENT = (
    Entry(variant("cosent"), 128, name) for name in ("cosent_similarities", "cosent_terms", "cosent")
)


def scratch_size(extent: Extent) -> int:
    return 3 * 4 * extent.tokens


def cosent(
    block: Block,
    first: Array,
    second: Array,
    targets: Array,
    loss_weight: Array,
    loss: Array,
    dfirst: Array | None = None,
    dsecond: Array | None = None,
    loss_scale: Array | None = None,
) -> None:
    rows, columns = first.shape
    blocks = ceil_div(rows, 4)
    similarities, as_lower, as_higher = (block.take(4 * rows) for _ in range(3))
    block.launch(_SIMILARITIES, blocks, first, second, similarities, rows, columns)
    block.launch(_TERMS, blocks, similarities, targets, as_lower, as_higher, rows)
    inputs = first, second, targets, as_lower, as_higher, loss_weight, loss_scale
    block.launch(_COSENT, blocks, *inputs, loss, dfirst, dsecond, rows, columns)
