"""A user's mask as the one that attention adds."""

import struct

from .._records import Array
from .arrays import strides
from .block import Block


def broadcast_strides(array: Array) -> list[int]:
    """In bytes, and 0 along axes of size 1."""
    return [stride if size > 1 else 0 for size, stride in zip(array.shape, strides(array), strict=True)]


def prepare_mask(block: Block, mask: Array, causal: bool, out: Array) -> None:
    batch, heads, queries, padded = out.shape
    rows = block.rows(batch * heads * queries, padded)
    layout = struct.pack("7q", heads, queries, mask.shape[3], *broadcast_strides(mask))
    block.launch("prepare_mask.prepare_mask", rows.teams, rows.packed, mask, layout, int(causal), out)
