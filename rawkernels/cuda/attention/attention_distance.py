"""Launches the kernels on attention_pair.cuh: attention_distance*.cu and attention_diagonals.cu."""

import functools

from ..._dtypes import FLOATS
from ..._records import Array, Attention, Extent
from ..._rounding import ceil_div
from ..block import Block
from ..common.multiplier import matrix_bytes, multiplier_constants
from ..compiler import variant
from ..device import HOPPER, Properties
from ..kernel import Entry
from . import attention_launch as launch
from .attention_tile import Choice, Features, tile_constants
from .prepare_distance_bias import prepared_size

_SIDE, _THREADS = 64, 128
_EXCHANGE_BYTES = 4 * _SIDE * (_SIDE + 4)
_TERMS_BYTES, _GRADIENTS_BYTES = 2 * _SIDE * (_SIDE + 16), 8 * _SIDE * _SIDE  # on wgmma


def _diagonals(max_length: int) -> int:
    return 2 * ceil_div(max_length, _SIDE) - 1


def _wanted_blocks(properties: Properties, distance_qk: bool) -> int:
    """Diagonals differ in length, which more blocks even out. Each leaves sums, and `distance_qk` many."""
    return properties.multiprocessors * (5 if distance_qk else 16)


def scratch_size(properties: Properties, extent: Extent) -> int:
    """For the prepared bias of both passes, each query's delta, and the diagonals' sums."""
    distance_qk = "distance_qk" in extent.features
    if not distance_qk and "distance_bias" not in extent.features:
        return 0
    in_a_share = extent.heads * _diagonals(extent.max_length)
    blocks = min(extent.sequences * in_a_share, _wanted_blocks(properties, distance_qk) + in_a_share)
    sums = 4 * blocks * 2 * _SIDE * (2 * extent.head if distance_qk else 1)
    deltas = 8 * extent.heads * _SIDE * launch.slots(extent.tokens, extent.sequences, _SIDE)
    return 2 * prepared_size(extent.heads, extent.max_length) + deltas + sums


def _shared_bytes(features: Features, width: int, resident: bool, beside: int = _EXCHANGE_BYTES) -> int:
    """The size of `PairMemory`, which has something `beside` the operands."""
    matrices = (4 if features.distance_qk else 2) * (1 + resident)
    return matrix_bytes(matrices * _SIDE, width, features.dtype) + beside


@functools.cache
def _choose(source: str, name: str, properties: Properties, features: Features) -> Choice:
    forward, narrow = source == "attention_distance", features.dtype.itemsize == 2
    wgmma = properties.family == HOPPER and features.distance_qk and narrow and features.head <= 64
    if wgmma:
        width, resident, blocks = 64, True, 3 if forward else 2
        shared = _shared_bytes(features, width, resident, _TERMS_BYTES + _GRADIENTS_BYTES * (not forward))
    else:
        widest, blocks = 32 if features.head <= 32 else 64, 3 if narrow and not features.distance_qk else 2
        forms = [(widest, True)] * (features.head <= widest) + [(widest, False), (32, False)]
        width, resident = next(f for f in forms if _shared_bytes(features, *f) <= properties.shared_bytes())
        shared = _shared_bytes(features, width, resident)
    kernel = variant(
        source,
        **tile_constants(features, _SIDE, _SIDE, width),
        **multiplier_constants(properties, features.dtype, shared),
        FRAGMENTS=1,
        HELD=False,
        BLOCKS=blocks,
        DISTANCE_QK=features.distance_qk,
        RESIDENT=resident,
        WGMMA=wgmma,
        FORWARD_ONLY=forward,
    )
    return Choice(Entry(kernel, _THREADS, name, shared), _SIDE, _SIDE, width)


def attention(block: Block, qkv: Array, spec: Attention, out: Array, lse: Array, bits: Array | None) -> None:
    """With `spec.distance_qk`."""
    features = launch.features_of(qkv, spec)
    choice = _choose("attention_distance", "", block.properties, features)
    fields = launch.attention_fields(choice, spec, qkv.shape[0], lse, bits)
    arguments = qkv, None, spec.distance_qk, spec.max_length, out, *fields
    flops = 4 * launch.product_flops(out, spec)
    block.launch(choice.entry, launch.grid(choice, spec, features.head), *arguments, flops=flops)


def backward(
    block: Block,
    dout: Array,
    qkv: Array,
    out: Array,
    lse: Array,
    bits: Array | None,
    spec: Attention,
    dqkv: Array,
    d_distance: Array,
    distance_bias: int | None,
) -> None:
    """`d_distance`, and with `spec.distance_qk` also `dqkv`."""
    features, flops = launch.features_of(qkv, spec), launch.product_flops(out, spec)
    choice = _choose("attention_diagonals", "", block.properties, features)
    structs = (
        *launch.attention_fields(choice, spec, qkv.shape[0], lse, bits, distance_bias),
        *launch.gradients_fields(block, choice, spec, dqkv, None),
    )
    inputs = qkv, dout, spec.distance_qk, spec.max_length
    tiles, parts = launch.grid(choice, spec, features.head)
    block.launch(choice.entry._replace(name="attention_deltas", shared=0), tiles, out, dout, *structs)
    if features.distance_qk:
        for name, products in ("attention_distance_dq", 6), ("attention_distance_dkv", 7):
            entry = _choose("attention_distance_backward", name, block.properties, features).entry
            block.launch(entry, (tiles, parts), *inputs, *structs, flops=products * flops)

    diagonals, columns = _diagonals(spec.max_length), d_distance.shape[1]
    wanted = _wanted_blocks(block.properties, features.distance_qk)
    shares = min(spec.offsets.size - 1, ceil_div(wanted, spec.heads * diagonals))
    sums = block.take(4 * shares * diagonals * 2 * _SIDE * columns), shares, diagonals, columns
    grid = shares * spec.heads * diagonals, parts if features.distance_qk else 1
    products = 6 if features.distance_qk else 2
    block.launch(choice.entry, grid, *inputs, *structs, *sums, flops=products * flops)
    finish = choice.entry._replace(name="finish_diagonals", shared=0)
    result = d_distance, FLOATS.index(d_distance.dtype), spec.max_length
    block.launch(finish, ceil_div(d_distance.size, _THREADS), *sums, *result)
