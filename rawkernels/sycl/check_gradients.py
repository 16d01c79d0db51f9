"""The gradients' norm, and what follows from it."""

from .._records import Array, LossScaling
from .block import Block
from .table import Table


def check_gradients(
    block: Block, table: Table, state: Array, max_norm: float, scaling: LossScaling | None
) -> None:
    window, hysteresis, minimum = scaling or LossScaling(window=0)
    rule = float(max_norm), int(window), int(hysteresis), float(minimum)
    block.launch("check_gradients.square_gradients", table.chunks, table.packed, state, keep=table)
    block.launch("check_gradients.check_gradients", 1, table.packed, state, *rule, keep=table)
