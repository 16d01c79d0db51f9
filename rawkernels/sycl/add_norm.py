"""Bias, dropout, residual and LayerNorm."""

from .._records import Array, Dropout, Norm
from .block import Block
from .stream import dropout_bytes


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
    if total is None and out is None:
        return
    rows, (gain, shift, eps, _) = block.rows(*x.shape), norm or (None, None, 0, True)
    values = x, bias, dropout_bytes(dropout), residual, total, gain, shift, float(eps), out, stats
    block.launch("add_norm.add_norm", rows.teams, rows.packed, *values, keep=dropout)
