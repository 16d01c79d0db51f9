"""Launches prepare_mask.cu."""

from ..._records import Array
from ..._rounding import ceil_div
from ..block import Block
from ..common.copy import type_name
from ..compiler import variant
from ..kernel import Entry


def prepare_mask(block: Block, mask: Array, causal: bool, out: Array) -> None:
    sequences, heads, queries, padded = out.shape
    rows = sequences * heads * queries
    source = variant("prepare_mask", FROM=type_name(mask.dtype), ADDITIVE=mask.dtype.kind not in "biu")
    strides = (stride if size > 1 else 0 for size, stride in zip(mask.shape, mask.strides, strict=True))
    sizes = rows, heads, queries, mask.shape[3], padded
    block.launch(Entry(source, 128), ceil_div(rows, 4), mask, *strides, out, *sizes, causal)
