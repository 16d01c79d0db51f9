"""Bias, dropout, residual and LayerNorm."""

import struct

from .._records import Array, Dropout, Norm
from .block import Block
from .stream import dropout_bytes, tensor_bytes


def norm_bytes(norm: Norm | None) -> bytes:
    """A `Norm` of norm.hpp."""
    gain, shift, eps, centred = norm or (None, None, 0, True)
    return tensor_bytes(gain) + tensor_bytes(shift) + struct.pack("qf4x", centred, eps)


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
    rows = block.rows(*x.shape)
    values = x, bias, dropout_bytes(dropout), residual, total, norm_bytes(norm), out, stats
    block.launch("add_norm.add_norm", rows.teams, rows.packed, *values, keep=(dropout, norm))
