"""Launches check_gradients.cu."""

from ..._records import Array, LossScaling
from ..block import Block
from .tensor_table import TensorTable


def check_gradients(
    block: Block, table: TensorTable, state: Array, max_norm: float, scaling: LossScaling | None
) -> None:
    if table.chunks:
        entry = table.entry("check_gradients", "sum_squares")
        block.launch(entry, table.chunks, *table.fields, moved=[table.sizes["grad"]])
    entry = table.entry("check_gradients", "decide_step")._replace(threads=1024)
    block.launch(entry, 1, *table.fields, state, max_norm, *(scaling or (0, 0, 0.0)))
