"""Sums over rows: each team's partial sums, and then their total."""

from .._records import Array
from .._rounding import ceil_div, round_up
from .block import Block, Rows, Scratch, scratch_bytes
from .shapes import Shapes


def sums_size(shapes: Shapes, rows: int, columns: int) -> int:
    """Scratch for the partial sums of up to `rows` rows."""
    return scratch_bytes(min(ceil_div(rows, shapes.least_run), shapes.most_teams) * round_up(columns, 8))


def partial_sums(scratch: Scratch, rows: Rows, out: Array | None) -> Array | None:
    return None if out is None else scratch.take(rows.teams, round_up(out.size, 8))


def finish(block: Block, sums: Array | None, out: Array | None, accumulate: bool) -> None:
    if sums is None or out is None:
        return
    span = block.shapes.column_span
    teams = ceil_div(out.size, span)
    block.launch(
        "column_sum.finish_column_sum", teams, sums, sums.shape[0], out.size, span, out, int(accumulate)
    )


def column_sum(block: Block, dy: Array, dbias: Array, accumulate: bool) -> None:
    rows = block.rows(*dy.shape)
    sums = partial_sums(block.scratch(), rows, dbias)
    block.launch("column_sum.column_sum", rows.teams, rows.packed, dy, sums)
    finish(block, sums, dbias, accumulate)
