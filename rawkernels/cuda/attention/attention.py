"""Launches the attention kernels: attention*.cu."""

from collections.abc import Iterable, Iterator
from typing import Any

from ..._records import Array, Attention, Extent
from ..._rounding import ceil_div
from ..block import Block
from ..common.dropout import dropout_fields
from ..common.tensor_map import tensor_map
from ..device import HOPPER, Properties
from .attention_tile import (
    FULL_MASK,
    KEY_BLOCK,
    KEY_MASK,
    NO_MASK,
    Choice,
    Features,
    choose,
    choose_bits,
    choose_path,
    joint_far_bytes,
    joint_pays,
)

_TILE_ROWS = (64, 128)  # what the backward kernels may have


def bits_size(extent: Extent) -> int:
    """Sixteen bytes for a query and a block of keys, and room for the last tile to read past the end."""
    return 16 * (extent.heads * ceil_div(extent.max_length, KEY_BLOCK) * extent.tokens + max(_TILE_ROWS))


def _slots(tokens: int, sequences: int, rows: int) -> int:
    return tokens // rows + sequences


def _far_size(properties: Properties, extent: Extent) -> int:
    if properties.family != HOPPER or extent.dtype.itemsize > 2 or extent.max_length <= KEY_BLOCK:
        return 0
    blocks = min(extent.sequences * extent.heads, properties.multiprocessors)
    return blocks * joint_far_bytes(extent.hidden // extent.heads)


def scratch_size(properties: Properties, extent: Extent) -> int:
    """For the two arrays of `struct Gradients`, and the joint kernel's sums."""
    return _far_size(properties, extent) + max(
        _slots(extent.tokens, extent.sequences, rows)
        * (8 * extent.heads * rows + 12 * extent.hidden * rows // 64)
        for rows in _TILE_ROWS
    )


def _features(qkv: Array, spec: Attention) -> Features:
    mask = NO_MASK if spec.mask is None else FULL_MASK if spec.mask.shape[2] > 1 else KEY_MASK
    length = 64 if spec.max_length <= 64 else 128 if spec.max_length <= 128 else 256
    return Features(
        qkv.dtype, qkv.shape[1] // 3 // spec.heads, spec.causal, length, mask, spec.dropout is not None
    )


def _tiles(choice: Choice, spec: Attention) -> int:
    return ceil_div(spec.max_length, choice.tiling.rows)


def _fields(
    choice: Choice, spec: Attention, tokens: int, lse: Array | None, bits: Array | None
) -> tuple[Any, ...]:
    """Those of `struct Attention`."""
    strides = [0, 0, 0]
    if spec.mask is not None:
        strides = [
            stride // 4 * (size > 1)
            for size, stride in zip(spec.mask.shape, spec.mask.strides[:3], strict=False)
        ]
    divisors = (field for n in (spec.heads, _tiles(choice, spec)) for field in (ceil_div(2**63, n), n))
    sizes = tokens, spec.offsets.size - 1, ceil_div(spec.max_length, KEY_BLOCK)
    return *divisors, spec.offsets, spec.mask, *strides, *sizes, lse, bits, *dropout_fields(spec.dropout)


def _grid(block: Block, choice: Choice, spec: Attention, head: int) -> tuple[int, int]:
    items = (spec.offsets.size - 1) * spec.heads * _tiles(choice, spec)
    if choice.tiling.stages:
        return min(items, block.properties.multiprocessors), 1
    return items, ceil_div(head, choice.width)


def _maps(choice: Choice, spec: Attention, head: int, *boxes: tuple[Array, int]) -> Iterator[bytes]:
    """For each matrix and the rows of its box, the axes that `load_head` expects."""
    window, panel = _tiles(choice, spec) * choice.tiling.rows, min(choice.width, 64)
    for matrix, rows in boxes:
        tokens, columns = matrix.shape
        sizes, strides = (head, columns // head, window, tokens + 1), (2 * head, 2 * columns, 2 * columns)
        yield tensor_map(matrix.data.ptr - window * 2 * columns, sizes, strides, (panel, 1, rows, 1))


def _product_flops(out: Array, spec: Attention) -> int:
    """Of one product, for profiles, as if all sequences had the mean length."""
    return int(2 * out.size * out.shape[0] // (spec.offsets.size - 1) // (1 + spec.causal))


def attention(block: Block, qkv: Array, spec: Attention, out: Array, lse: Array, bits: Array | None) -> None:
    features = _features(qkv, spec)
    path = choose_path(block.properties.family, features)
    choice = choose("attention", path, features)
    boxes = (qkv, choice.tiling.rows), (qkv, choice.tiling.step)
    inputs = _maps(choice, spec, features.head, *boxes) if path == "wgmma" else (qkv.data.ptr,)
    arguments = *inputs, out, *_fields(choice, spec, qkv.shape[0], lse, bits)
    grid = _grid(block, choice, spec, features.head)
    block.launch(choice.entry, grid, *arguments, flops=2 * _product_flops(out, spec), moved=[qkv])


def attention_bits(block: Block, spec: Attention, tokens: int, bits: Array) -> None:
    choice = choose_bits(spec.causal)
    block.launch(choice.entry, _grid(block, choice, spec, 1), *_fields(choice, spec, tokens, None, bits))


def attention_backward(
    block: Block,
    dout: Array,
    qkv: Array,
    out: Array,
    lse: Array,
    bits: Array | None,
    spec: Attention,
    dqkv: Array,
    dbias: Array,
    accumulate: bool,
    d_distance: Array | None = None,
) -> None:
    features, properties = _features(qkv, spec), block.properties
    path, head = choose_path(properties.family, features), features.head
    (tokens, hidden), sequences = out.shape, spec.offsets.size - 1
    extent = Extent(tokens, sequences, spec.max_length, hidden, spec.heads, 0, qkv.dtype)
    joint = path == "wgmma" and joint_pays(properties.multiprocessors, extent)
    keys = choose("attention_joint" if joint else "attention_dkv", path, features)
    rows, step = keys.tiling.rows, keys.tiling.step
    slots = _slots(tokens, sequences, rows)
    queries = None if joint else block.take(8 * spec.heads * slots * rows)
    partial = block.partial_sums(slots * rows // 64, dbias, accumulate)
    fields = *_fields(keys, spec, tokens, lse, bits), dqkv.data.ptr, queries, partial, slots
    flops = _product_flops(out, spec)

    if joint:
        maps = _maps(keys, spec, head, (qkv, rows), (qkv, step), (out, step), (dout, step))
        blocks = min(sequences * spec.heads, properties.multiprocessors)
        uneven = tokens < sequences * spec.max_length and blocks < sequences * spec.heads
        arguments = *maps, *fields, block.take(_far_size(properties, extent)), uneven
        block.launch(keys.entry, blocks, *arguments, flops=5 * flops, moved=[8 * out.nbytes])
        return

    dq = choose("attention_dq", path, features)
    dq_inputs: Iterable[Any] = qkv.data.ptr, out.data.ptr, dout.data.ptr
    dkv_inputs: Iterable[Any] = qkv.data.ptr, dout.data.ptr
    if path == "wgmma":
        dq_inputs = _maps(dq, spec, head, (qkv, rows), (qkv, dq.tiling.step), (out, rows), (dout, rows))
        dkv_inputs = _maps(keys, spec, head, (qkv, rows), (qkv, step), (dout, step))
    grid, moved = _grid(block, dq, spec, head), [6 * out.nbytes]
    block.launch(dq.entry, grid, *dq_inputs, *fields, flops=3 * flops, moved=moved)
    block.launch(keys.entry, grid, *dkv_inputs, *fields, flops=4 * flops, moved=moved)
