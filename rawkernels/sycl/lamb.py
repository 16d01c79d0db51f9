"""LAMB."""

from .._records import Array, Update
from .adam import advance_steps
from .block import Block
from .table import Table, update_bytes


def lamb(
    block: Block,
    table: Table,
    update: Update,
    eps_inside_sqrt: bool,
    limits: tuple[float, float],
    coefficients: Array,
) -> None:
    def launch(kernel: str, teams: int, *values: object) -> None:
        block.launch(
            f"lamb.{kernel}", teams, table.packed, update_bytes(update), *values, keep=(table, update)
        )

    advance_steps(block, table, update)
    launch("lamb_moments", table.chunks, int(eps_inside_sqrt))
    launch("lamb_coefficients", table.tensors, *map(float, limits), coefficients)
    launch("lamb_step", table.chunks, int(eps_inside_sqrt), coefficients)
