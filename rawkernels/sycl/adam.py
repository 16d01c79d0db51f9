"""Adam and AdamW."""

from .._records import Update
from .block import Block
from .table import Table, update_bytes


def advance_steps(block: Block, table: Table, update: Update) -> None:
    if table.has_counters:
        block.launch("adam.advance_steps", 1, table.packed, update_bytes(update), keep=(table, update))


def adam(block: Block, table: Table, update: Update, decoupled: bool) -> None:
    advance_steps(block, table, update)
    block.launch(
        "adam.adam", table.chunks, table.packed, update_bytes(update), int(decoupled), keep=(table, update)
    )
