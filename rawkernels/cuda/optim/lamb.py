"""Launches lamb.cu."""

from ..._records import Array, Update
from ..block import Block
from .tensor_table import TensorTable
from .update import begin_update, change_weights


def lamb(
    block: Block,
    table: TensorTable,
    update: Update,
    eps_inside_sqrt: bool,
    limits: tuple[float, float],
    coefficients: Array,
) -> None:
    measure = table.update_entry("lamb", "lamb_measure")
    fields, sizes = begin_update(block, measure, table, update), table.sizes
    if table.chunks:
        moved = sizes["grad"] + sizes["param"] + 4 * sizes["m"]
        block.launch(measure, table.chunks, *fields, eps_inside_sqrt, moved=[moved])
    if table.count:
        block.launch(table.update_entry("lamb", "lamb_trust"), table.count, *fields, *limits, coefficients)
    if table.chunks:
        moved = 2 * sizes["param"] + 2 * sizes["m"] + sizes["working"]
        entry = table.update_entry("lamb", "lamb_apply")
        change_weights(block, entry, table, *fields, eps_inside_sqrt, coefficients, moved=moved)
