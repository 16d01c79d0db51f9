"""Launches check_gradients.cu."""

from ..._records import Array, LossScaling
from ..block import Block
from .tensor_table import TensorTable


def check_gradients(
    block: Block, table: TensorTable, state: Array, max_norm: float, scaling: LossScaling | None
) -> None:
    tally, tallied, chunks, gaps = block.device.tally, 0, table.chunks, b""
    if tally and tally.table is table and tally.count:
        tallied, (chunks, gaps) = tally.count, tally.rest()
    if chunks:
        entry, moved = (
            table.entry("check_gradients", "sum_squares"),
            table.sizes["grad"] * chunks // table.chunks,
        )
        block.launch(entry, chunks, *table.fields, tallied, gaps, moved=[moved])
    entry = table.entry("check_gradients", "decide_step")._replace(threads=1024)
    block.launch(entry, 1, table.partial, tallied + chunks, state, max_norm, *(scaling or (0, 0, 0.0)))
