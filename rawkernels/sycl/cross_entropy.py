"""The softmax loss and its gradient."""

from .._records import Array, Extent
from .block import Block, scratch_bytes
from .shapes import Shapes


def scratch_size(shapes: Shapes, extent: Extent) -> int:
    return scratch_bytes(extent.tokens)


def cross_entropy(
    block: Block,
    logits: Array,
    labels: Array,
    classes: int,
    loss_weight: Array,
    loss: Array,
    dlogits: Array | None = None,
    loss_scale: Array | None = None,
    class_weights: Array | None = None,
) -> None:
    rows, losses = block.rows(*logits.shape), block.scratch().take(logits.shape[0])
    values = logits, labels, int(classes), class_weights, loss_weight, loss_scale, losses, dlogits
    block.launch("cross_entropy.cross_entropy", rows.teams, rows.packed, *values)
    finish_loss(block, losses, loss_weight, loss)


def finish_loss(block: Block, row_losses: Array, loss_weight: Array, loss: Array) -> None:
    block.launch("cross_entropy.finish_loss", 1, row_losses, row_losses.size, loss_weight, loss)
