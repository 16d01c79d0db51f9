"""Launches cross_entropy.cu."""

from ..._records import Array
from ..._rounding import ceil_div
from ..block import Block
from ..compiler import variant
from ..kernel import ELEMENTS, Entry, vector_width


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
    rows, columns = logits.shape
    vector, weighted = vector_width(columns), class_weights is not None
    source = variant("cross_entropy", ELEMENT=ELEMENTS[logits.dtype], VECTOR=vector, CLASS_WEIGHTS=weighted)
    entry = Entry(source, min(32 * ceil_div(columns, 32 * vector), 512))
    losses = block.partial_sums(rows, loss, False)
    block.launch(
        entry, rows, logits, labels, loss_weight, loss_scale, losses, dlogits, columns, classes, class_weights
    )
