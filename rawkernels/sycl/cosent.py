"""The CoSENT loss and its gradients."""

from .._records import Array, Extent
from .block import Block, scratch_bytes
from .shapes import Shapes


def scratch_size(shapes: Shapes, extent: Extent) -> int:
    return 3 * scratch_bytes(extent.tokens)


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
    rows, scratch = block.rows(*first.shape), block.scratch()
    similarities, as_lower, as_higher = (scratch.take(targets.size) for _ in range(3))
    block.launch("cosent.cosent_similarities", rows.teams, rows.packed, first, second, similarities)
    block.launch("cosent.cosent_terms", rows.teams, rows.packed, similarities, targets, as_lower, as_higher)
    inputs = first, second, targets, as_lower, as_higher, loss_weight, loss_scale
    block.launch("cosent.cosent", rows.teams, rows.packed, *inputs, loss, dfirst, dsecond)
