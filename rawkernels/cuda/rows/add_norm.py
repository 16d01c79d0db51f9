"""Launches add_norm.cu."""

from ..._fp8 import Fp8
from ..._records import Array, Dropout, Norm
from ..._rounding import ceil_div
from ..block import Block
from ..common.dropout import dropout_fields
from ..common.quantize import quantized_after
from .norm_fp8 import WIDEST_BAND, norm_fp8
from .row import norm_constants, row_kernel

#: With fewer rows, a row spread over several warps is done sooner than one that needs no barrier.
_MANY_ROWS = 2048


def values_per_thread(rows: int) -> int:
    return 32 if rows >= _MANY_ROWS else 8


def _norm_to_fp8(block: Block, x: Array, norm: Norm, out: Fp8, stats: Array | None) -> None:
    if x.shape[1] <= WIDEST_BAND:
        norm_fp8(block, x, norm, out, stats)
        return
    with quantized_after(block, out) as (values,):
        add_norm(block, x, norm=norm, out=values, stats=stats)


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
    if isinstance(out, Fp8):
        assert norm is not None
        if total is not None:
            add_norm(block, x, bias=bias, dropout=dropout, residual=residual, total=total)
        _norm_to_fp8(block, x if total is None else total, norm, out, stats)
        return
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
