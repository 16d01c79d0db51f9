"""Launches prepare_distance_bias.cu."""

import functools

from ..._dtypes import DType
from ..._records import Attention
from ..._rounding import ceil_div
from ..block import Block
from ..compiler import variant
from ..kernel import ELEMENTS, Entry
from .attention_tile import KEY_BLOCK

_THREADS = 2 * KEY_BLOCK


def _reach(max_length: int) -> int:
    """As in `Tile::distance_bias`: no tile or step passes a sequence's end by two blocks of keys."""
    return (ceil_div(max_length, KEY_BLOCK) + 2) * KEY_BLOCK


def prepared_size(heads: int, max_length: int) -> int:
    return 8 * heads * 2 * _reach(max_length)


@functools.cache
def _entry(dtype: DType) -> Entry:
    return Entry(variant("prepare_distance_bias", ELEMENT=ELEMENTS[dtype]), _THREADS)


def prepare_distance_bias(block: Block, spec: Attention, head: int) -> int | None:
    """The address of `spec.distance_bias` in the form that the kernels read, if there is one."""
    if spec.distance_bias is None:
        return None
    out = block.take(prepared_size(spec.heads, spec.max_length))
    grid = 2 * _reach(spec.max_length) // _THREADS, spec.heads
    block.launch(_entry(spec.distance_bias.dtype), grid, spec.distance_bias, out, spec.max_length, head**0.5)
    return out
