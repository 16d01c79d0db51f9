"""Losses that compare each logit with a target of its own."""

from .._records import Array, CellLoss
from .block import Block
from .cross_entropy import finish_loss


def cell_loss(
    block: Block,
    logits: Array,
    targets: Array,
    kind: CellLoss,
    loss_weight: Array,
    loss: Array,
    dlogits: Array | None = None,
    loss_scale: Array | None = None,
    positive_weights: Array | None = None,
) -> None:
    rows, losses = block.rows(*logits.shape), block.scratch().take(logits.shape[0])
    inputs = logits, targets, targets.shape[1], int(kind == "squared_error"), positive_weights
    block.launch(
        "cell_loss.cell_loss", rows.teams, rows.packed, *inputs, loss_weight, loss_scale, losses, dlogits
    )
    finish_loss(block, losses, loss_weight, loss)
