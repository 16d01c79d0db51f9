"""Launches cell_loss.cu."""

from ..._records import Array, CellLoss
from ..._rounding import ceil_div
from ..block import Block
from ..compiler import variant
from ..kernel import ELEMENTS, Entry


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
    rows, columns = logits.shape
    entry = Entry(variant("cell_loss", ELEMENT=ELEMENTS[logits.dtype], LOSS=kind), 128)
    losses = block.partial_sums(rows, loss, False)
    inputs = logits, targets, positive_weights, loss_weight, loss_scale
    block.launch(entry, ceil_div(rows, 4), *inputs, losses, dlogits, rows, columns, targets.shape[1])
