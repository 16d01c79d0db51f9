"""Rotary positions, and the RMS norm of each head of q and k."""

import struct

from .._records import Array, Attention, HeadNorm
from .block import Block
from .column_sum import finish, partial_sums
from .linear import wide_product


def _heads(spec: Attention, qkv: Array) -> bytes:
    return struct.pack("3q", spec.heads, spec.kv_heads, spec.head_size(qkv))


def turn_heads(
    block: Block,
    spec: Attention,
    source: Array,
    qkv: Array,
    direction: float,
    bias: Array | None = None,
    norm: HeadNorm | None = None,
    unnormed: Array | None = None,
) -> None:
    assert spec.rotary is not None
    rows, (*gains, eps) = block.rows(*qkv.shape), norm or (None, None, 0)
    values = source, bias, *gains, float(eps), *spec.rotary, direction, unnormed, qkv
    block.launch("heads.turn_heads", rows.teams, rows.packed, _heads(spec, qkv), *values)


def linear_rotary(
    block: Block,
    x: Array,
    weight: Array,
    bias: Array | None,
    spec: Attention,
    qkv: Array,
    norm: HeadNorm | None = None,
    unnormed: Array | None = None,
) -> None:
    product = wide_product(block, block.scratch(), x, weight, qkv, transpose_b=True)
    turn_heads(block, spec, product, qkv, 1.0, bias, norm, unnormed)


def head_norm_backward(
    block: Block,
    dqkv: Array,
    unnormed: Array,
    spec: Attention,
    norm: HeadNorm,
    dquery_gain: Array,
    dkey_gain: Array,
    accumulate: bool,
) -> None:
    rows, scratch, gradients = block.rows(*dqkv.shape), block.scratch(), (dquery_gain, dkey_gain)
    sums = [partial_sums(scratch, rows, gradient) for gradient in gradients]
    values = dqkv, unnormed, norm.query_gain, norm.key_gain, float(norm.eps), *sums
    block.launch("heads.head_norm_backward", rows.teams, rows.packed, _heads(spec, dqkv), *values)
    for partial, gradient in zip(sums, gradients, strict=True):
        finish(block, partial, gradient, accumulate)
