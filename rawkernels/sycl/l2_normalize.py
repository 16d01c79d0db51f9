"""Rows, or their first columns, scaled to one length."""

from .._records import Array
from .block import Block


def l2_normalize(block: Block, x: Array, out: Array, scale: float = 1.0) -> None:
    rows = block.rows(*x.shape)
    block.launch("l2_normalize.l2_normalize", rows.teams, rows.packed, x, out, out.shape[1], float(scale))


def l2_normalize_backward(
    block: Block, dout: Array, x: Array, dx: Array, scale: float = 1.0, accumulate: bool = False
) -> None:
    rows = block.rows(*x.shape)
    values = dout, x, dx, dout.shape[1], float(scale), int(accumulate)
    block.launch("l2_normalize.l2_normalize_backward", rows.teams, rows.packed, *values)
