"""Launches adam.cu."""

from ..._records import Update
from ..block import Block
from .tensor_table import TensorTable
from .update import begin_update, change_weights


def adam(block: Block, table: TensorTable, update: Update, decoupled: bool) -> None:
    fields = begin_update(block, "adam", table, update)
    if table.chunks:
        sizes = table.sizes
        moved = sizes["grad"] + 2 * sizes["param"] + 4 * sizes["m"] + sizes["working"]
        change_weights(block, table.update_entry("adam", "adam"), table, *fields, decoupled, moved=moved)
