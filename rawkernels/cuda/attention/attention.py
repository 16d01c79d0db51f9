"""Launches the attention kernels: attention*.cu."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ..._records import Array, Attention, Extent
from ..._rounding import ceil_div
from ..block import Block
from ..common.dropout import dropout_fields
from ..common.tensor_map import tensor_map
from ..device import HOPPER, Properties
from .attention_tile import (
    FULL_MASK,
    JOINT_HEAD,
    KEY_BLOCK,
    KEY_MASK,
    NO_MASK,
    Choice,
    Features,
    accumulator_width,
    choose,
    choose_bits,
    joint_far_bytes,
    joint_fits,
    joint_pays,
    uses_wgmma,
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


def _waiting_size(properties: Properties, extent: Extent) -> int:
    """For the sums of dq in attention_joint.cu, if it may run and have a second tile."""
    head = extent.hidden // extent.heads
    features = Features(extent.dtype, head, False, extent.max_length, NO_MASK, False)
    if extent.max_length <= min(_TILE_ROWS) or head > JOINT_HEAD or uses_wgmma(properties, features):
        return 0
    rows = 16 * _slots(extent.tokens, extent.sequences, 16)
    return 4 * extent.heads * rows * accumulator_width(extent.dtype, head)


def scratch_size(properties: Properties, extent: Extent) -> int:
    """For the two arrays of `struct Gradients`, and the joint kernels' sums."""
    gradients = max(
        _slots(extent.tokens, extent.sequences, rows)
        * (8 * extent.heads * rows + 12 * extent.hidden * rows // 64)
        for rows in _TILE_ROWS
    )
    return gradients + _far_size(properties, extent) + _waiting_size(properties, extent)


def _features(qkv: Array, spec: Attention) -> Features:
    mask = NO_MASK if spec.mask is None else FULL_MASK if spec.mask.shape[2] > 1 else KEY_MASK
    length = 64 if spec.max_length <= 64 else 128 if spec.max_length <= 128 else 256
    return Features(
        qkv.dtype, qkv.shape[1] // 3 // spec.heads, spec.causal, length, mask, spec.dropout is not None
    )


def _tiles(choice: Choice, spec: Attention) -> int:
    return ceil_div(spec.max_length, choice.rows)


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


def _grid(choice: Choice, spec: Attention, head: int) -> tuple[int, int]:
    """A block for each tile, and for each part of a wide head."""
    return (spec.offsets.size - 1) * spec.heads * _tiles(choice, spec), ceil_div(head, choice.width)


def _resident_blocks(block: Block, choice: Choice, spec: Attention) -> int:
    return min(_grid(choice, spec, 1)[0], block.properties.multiprocessors)


def _maps(choice: Choice, spec: Attention, head: int, *boxes: tuple[Array, int]) -> Iterator[bytes]:
    """For each matrix and the rows of its box, the axes that `load_head` expects."""
    window, panel = _tiles(choice, spec) * choice.rows, min(choice.width, 64)
    for matrix, rows in boxes:
        tokens, columns = matrix.shape
        sizes, strides = (head, columns // head, window, tokens + 1), (2 * head, 2 * columns, 2 * columns)
        yield tensor_map(matrix.data.ptr - window * 2 * columns, sizes, strides, (panel, 1, rows, 1))


def _product_flops(out: Array, spec: Attention) -> int:
    """Of one product, for profiles, as if all sequences had the mean length."""
    return int(2 * out.size * out.shape[0] // (spec.offsets.size - 1) // (1 + spec.causal))


def attention(block: Block, qkv: Array, spec: Attention, out: Array, lse: Array, bits: Array | None) -> None:
    features = _features(qkv, spec)
    choice = choose("attention", block.properties, features)
    inputs: Iterable[Any] = (qkv.data.ptr,)
    grid = _grid(choice, spec, features.head)
    if uses_wgmma(block.properties, features):
        inputs = _maps(choice, spec, features.head, (qkv, choice.rows), (qkv, choice.step))
        grid = _resident_blocks(block, choice, spec), 1
    arguments = *inputs, out, *_fields(choice, spec, qkv.shape[0], lse, bits)
    block.launch(choice.entry, grid, *arguments, flops=2 * _product_flops(out, spec), moved=[qkv])


def attention_bits(block: Block, spec: Attention, tokens: int, bits: Array) -> None:
    choice = choose_bits(spec.causal)
    block.launch(choice.entry, _grid(choice, spec, 1), *_fields(choice, spec, tokens, None, bits))


class _Backward(NamedTuple):
    """One call of `attention_backward`, and its four ways to run."""

    block: Block
    dout: Array
    qkv: Array
    out: Array
    lse: Array
    bits: Array | None
    spec: Attention
    dqkv: Array
    dbias: Array
    accumulate: bool

    @property
    def extent(self) -> Extent:
        (tokens, hidden), spec = self.out.shape, self.spec
        return Extent(tokens, spec.offsets.size - 1, spec.max_length, hidden, spec.heads, 0, self.qkv.dtype)

    def joint(self, joint: Choice) -> None:
        extent = self.extent
        fields = self._structs(joint, partial_rows=extent.sequences)
        waiting = self.block.take(_waiting_size(self.block.properties, extent))
        inputs = self.qkv.data.ptr, self.out.data.ptr, self.dout.data.ptr
        self._launch(
            joint, extent.sequences * extent.heads, (*inputs, *fields, waiting), products=5, passes=8
        )

    def split(self, dq: Choice, dkv: Choice) -> None:
        extent, (qkv, out, dout) = self.extent, (x.data.ptr for x in (self.qkv, self.out, self.dout))
        fields = self._structs(dkv, partial_rows=_slots(extent.tokens, extent.sequences, dkv.rows))
        grid = _grid(dq, self.spec, extent.hidden // extent.heads)
        self._launch(dq, grid, (qkv, out, dout, *fields), products=3, passes=6)
        self._launch(dkv, grid, (qkv, dout, *fields), products=4, passes=6)

    def joint_on_wgmma(self, joint: Choice) -> None:
        extent, properties = self.extent, self.block.properties
        fields = self._structs(joint, self._wgmma_partial_rows(joint), keeps_queries=False)
        steps = ((matrix, joint.step) for matrix in (self.qkv, self.out, self.dout))
        maps = self._maps(joint, (self.qkv, joint.rows), *steps)
        heads = extent.sequences * extent.heads
        blocks = min(heads, properties.multiprocessors)
        uneven = extent.tokens < extent.sequences * extent.max_length and blocks < heads
        arguments = *maps, *fields, self.block.take(_far_size(properties, extent)), uneven
        self._launch(joint, blocks, arguments, products=5, passes=8)

    def split_on_wgmma(self, dq: Choice, dkv: Choice) -> None:
        qkv, out, dout, rows = self.qkv, self.out, self.dout, dkv.rows
        fields = self._structs(dkv, self._wgmma_partial_rows(dkv))
        blocks = _resident_blocks(self.block, dq, self.spec)
        dq_maps = self._maps(dq, (qkv, rows), (qkv, dq.step), (out, rows), (dout, rows))
        dkv_maps = self._maps(dkv, (qkv, rows), (qkv, dkv.step), (dout, dkv.step))
        self._launch(dq, blocks, (*dq_maps, *fields), products=3, passes=6)
        self._launch(dkv, blocks, (*dkv_maps, *fields), products=4, passes=6)

    def _wgmma_partial_rows(self, choice: Choice) -> int:
        """One for each warpgroup of each tile."""
        return _slots(self.out.shape[0], self.spec.offsets.size - 1, choice.rows) * choice.rows // 64

    def _structs(self, choice: Choice, partial_rows: int, keeps_queries: bool = True) -> tuple[Any, ...]:
        """Those of `struct Attention` and `struct Gradients`."""
        tokens, spec = self.out.shape[0], self.spec
        slots = _slots(tokens, spec.offsets.size - 1, choice.rows)
        queries = self.block.take(8 * spec.heads * slots * choice.rows) if keeps_queries else None
        partial = self.block.partial_sums(partial_rows, self.dbias, self.accumulate)
        return (
            *_fields(choice, spec, tokens, self.lse, self.bits),
            self.dqkv.data.ptr,
            queries,
            partial,
            slots,
        )

    def _maps(self, choice: Choice, *boxes: tuple[Array, int]) -> Iterator[bytes]:
        return _maps(choice, self.spec, self.out.shape[1] // self.spec.heads, *boxes)

    def _launch(
        self,
        choice: Choice,
        grid: int | tuple[int, int],
        arguments: Iterable[Any],
        products: int,
        passes: int,
    ) -> None:
        """For profiles: the kernel does `products`, and reads or writes `passes` arrays like `out`."""
        flops, moved = products * _product_flops(self.out, self.spec), [passes * self.out.nbytes]
        self.block.launch(choice.entry, grid, *arguments, flops=flops, moved=moved)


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
    backward = _Backward(block, dout, qkv, out, lse, bits, spec, dqkv, dbias, accumulate)
    features, properties, extent = _features(qkv, spec), block.properties, backward.extent
    wgmma = uses_wgmma(properties, features)
    if joint_fits(extent) and joint_pays(properties.multiprocessors, extent):
        run_joint = backward.joint_on_wgmma if wgmma else backward.joint
        run_joint(choose("attention_joint", properties, features))
    else:
        run_split = backward.split_on_wgmma if wgmma else backward.split
        run_split(choose("attention_dq", properties, features), choose("attention_dkv", properties, features))
