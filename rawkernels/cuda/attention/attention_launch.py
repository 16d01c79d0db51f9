"""What all launchers of attention share: a call's features, its grid and the fields of its structs."""

from typing import Any

from ..._fp8 import Fp8
from ..._records import Array, Attention
from ..._rounding import ceil_div
from ..block import Block
from ..common.dropout import dropout_fields
from ..common.fp8 import NO_FP8, fp8_fields
from .attention_tile import FULL_MASK, KEY_BLOCK, KEY_MASK, NO_MASK, NO_WINDOW, Choice, Features


def window_of(spec: Attention) -> int:
    """One that hides nothing counts as none."""
    return NO_WINDOW if spec.window is None or spec.window >= spec.max_length - 1 else spec.window


def features_of(qkv: Array, spec: Attention) -> Features:
    mask = NO_MASK if spec.mask is None else FULL_MASK if spec.mask.shape[2] > 1 else KEY_MASK
    length = 64 if spec.max_length <= 64 else 128 if spec.max_length <= 128 else 256
    usual = qkv.dtype, spec.head_size(qkv), spec.causal, length, mask, spec.dropout is not None
    distances = spec.distance_bias is not None, spec.distance_qk is not None
    return Features(*usual, window_of(spec), spec.group, *distances)


def slots(tokens: int, sequences: int, rows: int) -> int:
    """See `Tile::slot`."""
    return tokens // rows + sequences


def tiles(choice: Choice, spec: Attention) -> int:
    return ceil_div(spec.max_length, choice.rows)


def grid(choice: Choice, spec: Attention, head: int) -> tuple[int, int]:
    """A block for each tile, and for each part of a wide head."""
    heads = (spec.offsets.size - 1) * spec.heads // choice.tile_heads
    return heads * tiles(choice, spec), ceil_div(head, choice.width)


def attention_fields(
    choice: Choice,
    spec: Attention,
    tokens: int,
    lse: Array | None,
    bits: Array | None,
    distance_bias: int | None = None,
) -> tuple[Any, ...]:
    """Those of `struct Attention`."""
    strides = [0, 0, 0]
    if spec.mask is not None:
        strides = [
            stride // 4 * (size > 1)
            for size, stride in zip(spec.mask.shape, spec.mask.strides[:3], strict=False)
        ]
    counts = spec.heads // choice.tile_heads, tiles(choice, spec)
    divisors = (field for n in counts for field in (ceil_div(2**63, n), n))
    sizes = tokens, spec.offsets.size - 1, ceil_div(spec.max_length, KEY_BLOCK)
    last = *dropout_fields(spec.dropout), distance_bias
    return *divisors, spec.offsets, spec.mask, *strides, *sizes, lse, bits, *last


def gradients_fields(
    block: Block,
    choice: Choice,
    spec: Attention,
    dqkv: Array,
    partial: int | None,
    keeps_queries: bool = True,
    maxima: int = 0,
) -> tuple[Any, ...]:
    """Those of `struct Gradients`. Its `queries` and an `Fp8`'s `maxima` are taken from the scratch."""
    count = slots(dqkv.shape[0], spec.offsets.size - 1, choice.rows)
    queries = block.take(8 * spec.heads * count * choice.rows) if keeps_queries else None
    if isinstance(dqkv, Fp8):
        values, codes = None, fp8_fields(block, dqkv, maxima)
    else:
        values, codes = dqkv.data.ptr, NO_FP8
    return values, queries, partial, count, *(spec.rotary or (None, None)), *codes


def product_flops(out: Array, spec: Attention) -> int:
    """Of one product, for profiles, as if all sequences had the mean length."""
    keys = out.shape[0] / (spec.offsets.size - 1)
    if spec.window is not None:
        keys = min(keys, 2 * spec.window + 1)
    return int(2 * out.size * keys / (1 + spec.causal))
