"""Launches heads.cu."""

import functools
from typing import Any

from ..._dtypes import DType
from ..._records import Array, Attention, Extent, HeadNorm
from ..._rounding import ceil_div
from ..block import Block
from ..compiler import variant
from ..device import Properties
from ..kernel import ELEMENTS, Entry, vector_width

_THREADS = 256
_RESIDENT = 2  # blocks on each multiprocessor for q, and as many for k


def scratch_size(properties: Properties, extent: Extent) -> int:
    """For the two gains' sums."""
    return 2 * 4 * extent.head * _RESIDENT * properties.multiprocessors * ("head_norm" in extent.features)


@functools.cache
def _entry(name: str, dtype: DType, head: int, normed: bool) -> tuple[Entry, int]:
    """The kernel, and the heads that each of its blocks takes at once."""
    vector = vector_width(head // 2)
    team = min(1 << (head // 2 // vector - 1).bit_length(), 32)
    source = variant("heads", ELEMENT=ELEMENTS[dtype], HEAD=head, VECTOR=vector, TEAM=team, NORM=normed)
    return Entry(source, _THREADS, name), _THREADS // team


def norm_fields(norm: HeadNorm | None) -> tuple[Any, ...]:
    return norm or (None, None, 0.0)


def _fields(qkv: Array, unnormed: Array | None, spec: Attention, norm: HeadNorm | None) -> tuple[Any, ...]:
    """Those of `struct Heads`."""
    return qkv, unnormed, *norm_fields(norm), qkv.shape[0], spec.heads, spec.kv_heads


def turn_heads(
    block: Block,
    qkv: Array,
    spec: Attention,
    norm: HeadNorm | None = None,
    unnormed: Array | None = None,
    back: bool = False,
) -> None:
    assert spec.rotary is not None
    entry, teams = _entry("turn_heads", qkv.dtype, spec.head_size(qkv), norm is not None)
    blocks = ceil_div(qkv.shape[0] * (spec.heads + spec.kv_heads), teams)
    block.launch(entry, blocks, *_fields(qkv, unnormed, spec, norm), *spec.rotary, -1.0 if back else 1.0)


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
    entry, teams = _entry("head_norm_backward", dqkv.dtype, spec.head_size(dqkv), True)
    blocks = min(ceil_div(dqkv.shape[0] * spec.heads, teams), _RESIDENT * block.properties.multiprocessors)
    sums = [block.partial_sums(blocks, out, accumulate) for out in (dquery_gain, dkey_gain)]
    block.launch(entry, (blocks, 2), *_fields(dqkv, unnormed, spec, norm), *sums)
