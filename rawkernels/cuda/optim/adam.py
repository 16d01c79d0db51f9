"""Launches adam.cu."""

from ..._records import Update
from ..block import Block
from .tensor_table import TensorTable
from .update import begin_update, change_weights


def adam(block: Block, table: TensorTable, update: Update, decoupled: bool) -> None:
    blanks = update.blanks if table.copies is None else None  # FP8 cuts a matrix into other chunks
    entry = table.update_entry("adam", "adam", BLANKS=blanks is not None)
    fields = begin_update(block, entry, table, update)
    if table.chunks:
        sizes = table.sizes
        moved = sizes["grad"] + 2 * sizes["param"] + 4 * sizes["m"] + sizes["working"]
        change_weights(block, entry, table, *fields, decoupled, blanks, moved=moved)
