"""Launches add_norm.cu."""

from ..._records import Array, Dropout, Norm
from ..._rounding import ceil_div
from ..block import Block
from ..common.dropout import dropout_fields
from .row import norm_constants, row_kernel

#: With fewer rows, a row spread over several warps is done sooner than one that needs no barrier.
_MANY_ROWS = 2048


def values_per_thread(rows: int) -> int:
    return 32 if rows >= _MANY_ROWS else 8


def add_norm(
    block: Block,
    x: Array,
    *,
    bias: Array | None = None,
    dropout: Dropout | None = None,
    residual: Array | None = None,
    total: Array | None = None,
    norm: Norm | None = None,
    out: Array | None = None,
    stats: Array | None = None,
) -> None:
    rows, columns = x.shape
    entry, teams = row_kernel(
        "add_norm",
        x.dtype,
        columns,
        values_per_thread(rows),
        None,
        BIAS=bias is not None,
        DROPOUT=dropout is not None,
        RESIDUAL=residual is not None,
        NORM=norm is not None,
        **norm_constants(norm),
    )
    inputs = x, bias, residual, *(norm[:3] if norm else (None, None, 0.0))
    block.launch(entry, ceil_div(rows, teams), *inputs, total, out, stats, rows, *dropout_fields(dropout))
