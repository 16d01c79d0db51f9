"""Launches the attention kernels: attention*.cu."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ..._fp8 import Fp8
from ..._records import Array, Attention, Extent
from ..._rounding import ceil_div
from ..block import Block
from ..common.fp8 import NO_FP8, fp8_fields, launch_again
from ..common.quantize import quantize_again, quantized_after
from ..common.tensor_map import tensor_map
from ..device import HOPPER, Properties
from ..kernel import Entry
from ..linear.activation import column_sum
from ..rows.heads import turn_heads
from . import attention_distance
from . import attention_launch as launch
from . import attention_relay_hopper as relay
from .attention_tile import (
    JOINT_HEAD,
    JOINT_LONGEST,
    KEY_BLOCK,
    NO_MASK,
    Choice,
    Features,
    accumulator_width,
    can_turn_back,
    can_write_codes,
    choose,
    choose_bits,
    joint_fits,
    joint_pays,
    uses_wgmma,
)
from .prepare_distance_bias import prepare_distance_bias

_TILE_ROWS = (64, 128)  # what the backward kernels may have


def bits_size(extent: Extent) -> int:
    """Sixteen bytes for a query and a block of keys, and room for the last tile to read past the end."""
    return 16 * (extent.heads * ceil_div(extent.max_length, KEY_BLOCK) * extent.tokens + max(_TILE_ROWS))


def _waiting_size(properties: Properties, extent: Extent) -> int:
    """For the sums of dq in attention_joint.cu, if it may run and have a second tile."""
    head = extent.head
    features = Features(extent.dtype, head, False, extent.max_length, NO_MASK, False)
    if extent.max_length <= min(_TILE_ROWS) or head > JOINT_HEAD or uses_wgmma(properties, features):
        return 0
    rows = 16 * launch.slots(extent.tokens, extent.sequences, 16)
    return 4 * extent.heads * rows * accumulator_width(extent.dtype, head)


def _distance_sums_size(properties: Properties, extent: Extent) -> int:
    """For each sequence's gradient of a bias by distance, from attention_joint_hopper.cu."""
    if properties.family != HOPPER or "distance_bias" not in extent.features:
        return 0
    return 4 * extent.sequences * 2 * min(extent.max_length, JOINT_LONGEST) * extent.heads


def scratch_size(properties: Properties, extent: Extent) -> int:
    """For the two arrays of `struct Gradients`, and the joint kernels' sums."""
    gradients = max(
        launch.slots(extent.tokens, extent.sequences, rows)
        * (8 * extent.heads * rows + 12 * extent.hidden * rows // 64)
        for rows in _TILE_ROWS
    )
    return (
        gradients
        + _waiting_size(properties, extent)
        + relay.scratch_size(properties, extent)
        + _distance_sums_size(properties, extent)
        + attention_distance.scratch_size(properties, extent)
    )


def may_need_values(properties: Properties, extent: Extent) -> bool:
    """Whether a `dqkv` in FP8 might have to pass through scratch in 16 bits."""
    if "head_norm" in extent.features:  # whose backward needs them in any case
        return False
    features = Features(extent.dtype, extent.head, False, extent.max_length, NO_MASK, False)
    unusual = extent.features & {"rotary", "grouped_heads", "distance_qk"}
    return bool(unusual or relay.scratch_size(properties, extent)) or not can_write_codes(
        properties, features
    )


def _resident_blocks(block: Block, choice: Choice, spec: Attention) -> int:
    return min(launch.grid(choice, spec, 1)[0], block.properties.multiprocessors)


def _maps(choice: Choice, spec: Attention, head: int, *boxes: tuple[Array, int]) -> Iterator[bytes]:
    """For each matrix and the rows of its box, the axes that `load_head` expects."""
    window, panel = launch.tiles(choice, spec) * choice.rows, min(choice.width, 64)
    for matrix, rows in boxes:
        tokens, columns = matrix.shape
        sizes, strides = (head, columns // head, window, tokens + 1), (2 * head, 2 * columns, 2 * columns)
        yield tensor_map(matrix.data.ptr - window * 2 * columns, sizes, strides, (panel, 1, rows, 1))


def attention(block: Block, qkv: Array, spec: Attention, out: Array, lse: Array, bits: Array | None) -> None:
    features = launch.features_of(qkv, spec)
    if isinstance(out, Fp8) and not can_write_codes(block.properties, features):
        with quantized_after(block, out) as (values,):
            _forward(block, features, qkv, spec, values, lse, bits)
    else:
        _forward(block, features._replace(codes=isinstance(out, Fp8)), qkv, spec, out, lse, bits)


def _forward(
    block: Block, features: Features, qkv: Array, spec: Attention, out: Array, lse: Array, bits: Array | None
) -> None:
    if features.distance_qk:
        attention_distance.attention(block, qkv, spec, out, lse, bits)
        return
    choice, flops = choose("attention", block.properties, features), 2 * launch.product_flops(out, spec)
    distance_bias = prepare_distance_bias(block, spec, features.head)
    fields = launch.attention_fields(choice, spec, qkv.shape[0], lse, bits, distance_bias)
    if not uses_wgmma(block.properties, features):
        block.launch(choice.entry, launch.grid(choice, spec, features.head), qkv, out, *fields, flops=flops)
        return
    maps = _maps(choice, spec, features.head, (qkv, choice.rows), (qkv, choice.step))
    blocks = _resident_blocks(block, choice, spec)
    values, codes = (out.values, fp8_fields(block, out, blocks)) if features.codes else (out, NO_FP8)
    block.launch(choice.entry, blocks, *maps, values, *fields, *codes, flops=flops, moved=[qkv])
    if features.codes:
        quantize_again(block, [out], [codes])


def attention_bits(block: Block, spec: Attention, tokens: int, bits: Array) -> None:
    choice = choose_bits(spec.causal, launch.window_of(spec))
    block.launch(
        choice.entry, launch.grid(choice, spec, 1), *launch.attention_fields(choice, spec, tokens, None, bits)
    )


class _Backward(NamedTuple):
    """One call of `attention_backward`, and its five ways to run."""

    block: Block
    dout: Array
    qkv: Array
    out: Array
    lse: Array
    bits: Array | None
    spec: Attention
    dqkv: Array
    dbias: Array | None  # if the kernels are to sum it
    accumulate: bool
    distance_bias: int | None  # prepared
    d_distance: Array | None

    @property
    def extent(self) -> Extent:
        (tokens, hidden), spec = self.out.shape, self.spec
        return Extent(tokens, spec.offsets.size - 1, spec.max_length, hidden, spec.heads, 0, self.qkv.dtype)

    def relays(self, features: Features) -> bool:
        extent = self.extent
        return relay.fits(self.block.properties, features, extent) and relay.pays(
            features, extent, self.spec.any_order
        )

    def run(self, features: Features) -> None:
        properties, extent = self.block.properties, self.extent
        wgmma = uses_wgmma(properties, features)
        joint = joint_fits(properties, features, extent) and joint_pays(properties.multiprocessors, extent)
        if self.relays(features):
            self.relay(
                choose("attention_relay", properties, features._replace(any_order=self.spec.any_order))
            )
        elif joint:
            run_joint = self.joint_on_wgmma if wgmma else self.joint
            run_joint(choose("attention_joint", properties, features))
        else:
            run_split = self.split_on_wgmma if wgmma else self.split
            run_split(
                choose("attention_dq", properties, features), choose("attention_dkv", properties, features)
            )
        if self.d_distance is not None and not (joint and wgmma):  # which sums it on the way
            arrays = self.dout, self.qkv, self.out, self.lse, self.bits, self.spec, self.dqkv
            attention_distance.backward(self.block, *arrays, self.d_distance, self.distance_bias)

    def joint(self, joint: Choice) -> None:
        extent = self.extent
        fields = *self._attention(joint), *self._gradients(joint, partial_rows=extent.sequences)
        waiting = self.block.take(_waiting_size(self.block.properties, extent))
        inputs = self.qkv.data.ptr, self.out.data.ptr, self.dout.data.ptr
        self._launch(
            joint, extent.sequences * extent.heads, (*inputs, *fields, waiting), products=5, passes=8
        )

    def split(self, dq: Choice, dkv: Choice) -> None:
        extent, (qkv, out, dout) = self.extent, (x.data.ptr for x in (self.qkv, self.out, self.dout))
        gradients = self._gradients(dkv, partial_rows=launch.slots(extent.tokens, extent.sequences, dkv.rows))
        for choice, inputs, products in (dq, (qkv, out, dout), 3), (dkv, (qkv, dout), 4):
            arguments = *inputs, *self._attention(choice), *gradients
            self._launch(choice, launch.grid(choice, self.spec, extent.head), arguments, products, passes=6)

    def joint_on_wgmma(self, joint: Choice) -> None:
        extent, properties = self.extent, self.block.properties
        results = self.qkv if isinstance(self.dqkv, Fp8) else self.dqkv  # codes need no map
        steps = ((matrix, joint.step) for matrix in (self.qkv, self.out, self.dout, results))
        maps = self._maps(joint, (self.qkv, joint.rows), *steps)
        heads = extent.sequences * extent.heads
        blocks = min(heads, properties.multiprocessors)
        gradients = self._gradients(joint, self._wgmma_partial_rows(joint), False, maxima=blocks)
        uneven = extent.tokens < extent.sequences * extent.max_length and blocks < heads
        by_distance = None
        if self.d_distance is not None:
            by_distance = self.block.partial_sums(extent.sequences, self.d_distance, True)
        arguments = *maps, *self._attention(joint), *gradients, uneven, by_distance, extent.max_length
        self._launch(joint, blocks, (*arguments, False), products=5, passes=8)
        if isinstance(self.dqkv, Fp8):
            launch_again(self.block, joint.entry, blocks, arguments)

    def split_on_wgmma(self, dq: Choice, dkv: Choice) -> None:
        qkv, out, dout, rows = self.qkv, self.out, self.dout, dkv.rows
        maxima, launched = _resident_blocks(self.block, dq, self.spec), []  # dkv has no more blocks
        gradients = self._gradients(dkv, self._wgmma_partial_rows(dkv), maxima=maxima)
        dq_maps = self._maps(dq, (qkv, rows), (qkv, dq.step), (out, rows), (dout, rows))
        dkv_maps = self._maps(dkv, (qkv, rows), (qkv, dkv.step), (dout, dkv.step))
        for choice, maps, products in (dq, dq_maps, 3), (dkv, dkv_maps, 4):
            arguments = *maps, *self._attention(choice), *gradients
            blocks = _resident_blocks(self.block, choice, self.spec)
            self._launch(choice, blocks, (*arguments, False), products, passes=6)
            launched.append((choice.entry, blocks, arguments))
        for each in launched if isinstance(self.dqkv, Fp8) else ():
            launch_again(self.block, *each)

    def relay(self, main: Choice) -> None:
        block, qkv, tiles = self.block, self.qkv, launch.grid(main, self.spec, 1)
        gradients = self._gradients(main, self._wgmma_partial_rows(main))
        own = relay.fields(block, self.extent, main.step, self.spec.any_order)
        structs = *self._attention(main), *gradients, *own
        maps = self._maps(main, (qkv, main.rows), (qkv, main.step), (self.dout, main.step))
        start, finish = (
            Entry(main.entry.variant, 2 * main.rows, f"attention_{name}_relay")
            for name in ("start", "finish")
        )
        block.launch(start, tiles, self.out, self.dout, *structs)
        self._launch(main, _resident_blocks(block, main, self.spec), (*maps, *structs), products=5, passes=8)
        block.launch(finish, tiles, *structs, moved=[3 * self.out.nbytes])

    def _wgmma_partial_rows(self, choice: Choice) -> int:
        """One for each warpgroup of each tile."""
        return launch.slots(self.out.shape[0], self.spec.offsets.size - 1, choice.rows) * choice.rows // 64

    def _attention(self, choice: Choice) -> tuple[Any, ...]:
        return launch.attention_fields(
            choice, self.spec, self.out.shape[0], self.lse, self.bits, self.distance_bias
        )

    def _gradients(
        self, choice: Choice, partial_rows: int, keeps_queries: bool = True, maxima: int = 0
    ) -> tuple[Any, ...]:
        partial = None
        if self.dbias is not None:
            partial = self.block.partial_sums(partial_rows, self.dbias, self.accumulate)
        return launch.gradients_fields(
            self.block, choice, self.spec, self.dqkv, partial, keeps_queries, maxima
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
        flops, moved = products * launch.product_flops(self.out, self.spec), [passes * self.out.nbytes]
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
    dbias: Array | None,
    accumulate: bool,
    d_distance: Array | None = None,
) -> None:
    features = launch.features_of(qkv, spec)
    # The kernels sum dbias only if its keys' part is zero. Few other models have one, and it takes a pass.
    can_sum = spec.rotary is None and spec.group == 1 and not features.distance_qk
    dbias_within, dbias_after = (dbias, None) if can_sum else (None, dbias)
    turns = spec.rotary is not None and can_turn_back(features)
    turns_after = spec.rotary is not None and not turns
    arrays = dout, qkv, out, lse, bits, spec
    distance_bias = prepare_distance_bias(block, spec, features.head)
    backward = _Backward(block, *arrays, dqkv, dbias_within, accumulate, distance_bias, d_distance)
    features = features._replace(rotary=turns, bias_sums=dbias_within is not None)

    def to_values(values: Array) -> None:
        if features.distance_qk:
            attention_distance.backward(block, *arrays, values, d_distance, None)
        else:
            backward._replace(dqkv=values).run(features)
        if turns_after:
            turn_heads(block, values, spec, back=True)
        if dbias_after is not None:
            column_sum(block, values, dbias_after, accumulate)

    passes_follow = turns_after or dbias_after is not None
    if not isinstance(dqkv, Fp8):
        to_values(dqkv)
    elif can_write_codes(block.properties, features) and not (passes_follow or backward.relays(features)):
        backward.run(features._replace(codes=True))
    else:
        with quantized_after(block, dqkv) as (values,):
            to_values(values)
