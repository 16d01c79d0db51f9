"""Which attention kernels suit a problem, and in what tiles."""

import functools
import math
from typing import NamedTuple

from ..._dtypes import FLOAT32, DType
from ..._fp8 import GROUP
from ..._records import Extent
from ..._rounding import ceil_div
from ..common.multiplier import multiplier_constants
from ..common.tensor_map import HOPPER_SHARED_BYTES
from ..compiler import variant
from ..device import HOPPER, Properties
from ..kernel import ELEMENTS, Entry
from .warp_tilings import Pass, warp_tiling

KEY_BLOCK = 128
NO_MASK, KEY_MASK, FULL_MASK = range(3)
NO_WINDOW = -1


class Features(NamedTuple):
    dtype: DType
    head: int
    causal: bool
    max_length: int  # rounded up to 64, 128 or 256, which stands for any more
    mask: int
    dropout: bool
    window: int = NO_WINDOW
    group: int = 1
    distance_bias: bool = False
    distance_qk: bool = False
    rotary: bool = False  # whether backward's kernels turn dq and dk back themselves
    bias_sums: bool = False  # whether they sum dbias themselves
    any_order: bool = False  # only for the relay
    codes: bool = False  # whether the kernels write their results in FP8


class Tiling(NamedTuple):
    """The constants of attention_tile.cuh and attention_pipeline.cuh."""

    rows: int
    step: int
    stages: int
    tile_buffers: int


#: By pass and accumulator width. dq and dkv must have the same rows.
_HOPPER_TILINGS = {
    ("attention", 32): Tiling(192, 128, 4, 2),
    ("attention", 64): Tiling(192, 128, 4, 2),
    ("attention", 128): Tiling(128, 128, 3, 1),
    ("attention_dq", 32): Tiling(128, 128, 6, 2),
    ("attention_dq", 64): Tiling(128, 128, 3, 2),
    ("attention_dq", 128): Tiling(128, 64, 3, 1),
    ("attention_dkv", 32): Tiling(128, 64, 8, 2),
    ("attention_dkv", 64): Tiling(128, 64, 8, 2),
    ("attention_dkv", 128): Tiling(128, 64, 2, 2),
    ("attention_joint", 32): Tiling(128, 64, 8, 2),
    ("attention_joint", 64): Tiling(128, 64, 3, 2),
    ("attention_relay", 32): Tiling(128, 64, 8, 2),
    ("attention_relay", 64): Tiling(128, 64, 5, 2),
}

#: A window's tiles meet few keys, so shorter steps waste less, and the next tile must load beside this one.
_HOPPER_WINDOW_TILINGS = _HOPPER_TILINGS | {
    ("attention", 32): Tiling(192, 64, 12, 2),
    ("attention", 64): Tiling(192, 64, 10, 2),
    ("attention", 128): Tiling(128, 64, 5, 2),
    ("attention_dq", 32): Tiling(128, 64, 8, 2),
    ("attention_dq", 64): Tiling(128, 64, 6, 2),
}

#: The joint kernels' limits: a wider head would not fit their registers, nor a longer one's dq shared memory.
JOINT_HEAD, JOINT_LONGEST = 64, 512
_JOINT_COST = 0.8  # their time for a tile of scores, as a share of dq's and dkv's


class Choice(NamedTuple):
    entry: Entry
    rows: int
    step: int
    width: int
    tile_heads: int = 1


def uses_wgmma(properties: Properties, features: Features) -> bool:
    """Hopper's tiles would be mostly empty on short sequences, and its copy engine needs 16-byte rows."""
    suits = features.dtype.itemsize == 2 and features.head <= 128 and features.head % 8 == 0
    return properties.family == HOPPER and suits and features.max_length > 64


def can_write_codes(properties: Properties, features: Features) -> bool:
    """Each head must have whole groups of them."""
    return uses_wgmma(properties, features) and features.head % GROUP == 0 and not features.distance_qk


def joint_fits(properties: Properties, features: Features, extent: Extent) -> bool:
    """It gives a block one head of q, and without wgmma splits a row of dq among warps."""
    plain = features.window == NO_WINDOW and not features.rotary
    if features.group > 1 or not (plain or uses_wgmma(properties, features)):
        return False
    return extent.hidden <= JOINT_HEAD * extent.heads and extent.max_length <= JOINT_LONGEST


def joint_pays(multiprocessors: int, extent: Extent) -> bool:
    """Whether backward should be one kernel. It does less work, but cannot split a head."""
    heads = extent.sequences * extent.heads
    longest, mean = ceil_div(extent.max_length, KEY_BLOCK), extent.tokens / extent.sequences / KEY_BLOCK
    # What the busiest block does, in tiles of keys. The longest sequence sets the price of one.
    joint = max(longest, ceil_div(heads, multiprocessors) * mean)
    split = math.ceil(heads * mean / multiprocessors)
    return _JOINT_COST * joint <= split


def accumulator_width(dtype: DType, head: int) -> int:
    """The columns of a head that a block holds at once."""
    return 32 if head <= 32 else 64 if head <= 64 or dtype.itemsize > 2 else 128


def can_turn_back(features: Features) -> bool:
    """Whether a thread's accumulators hold both columns of each rotary pair."""
    return features.head % 16 == 0 and features.head <= accumulator_width(features.dtype, features.head)


def tile_constants(
    features: Features, rows: int, step: int, width: int, tile_heads: int = 1
) -> dict[str, object]:
    """Those of attention_tile.cuh."""
    terms = 3 if features.distance_qk else 1
    return {
        "ELEMENT": ELEMENTS[features.dtype],
        "HEAD": features.head,
        "SCALE": f"{(terms * features.head) ** -0.5:.9e}f",
        "WIDTH": width,
        "CAUSAL": features.causal,
        "MASK": features.mask,
        "DROPOUT": features.dropout,
        "ROWS": rows,
        "STEP": step,
        "WINDOW": features.window,
        "DISTANCE_BIAS": features.distance_bias,
        "GROUP": features.group,
        "TILE_HEADS": tile_heads,
        "ROTARY": features.rotary,
        "BIAS_SUMS": features.bias_sums,
    }


def _choose_for_wgmma(source: Pass, features: Features, width: int, tile_heads: int) -> Choice:
    tilings = _HOPPER_TILINGS if features.window == NO_WINDOW else _HOPPER_WINDOW_TILINGS
    rows, step, stages, tile_buffers = tilings[source, width]
    rows = 128 if features.max_length <= 128 else rows
    constants = tile_constants(features, rows, step, width, tile_heads) | {
        "STAGES": stages,
        "TILE_BUFFERS": tile_buffers,
        "CODES": features.codes,
    }
    threads = 2 * rows + 128 * (2 if source in ("attention_joint", "attention_relay") else 1)
    if source == "attention_joint":
        constants["LONGEST"] = JOINT_LONGEST
    if source == "attention_relay":
        constants["ANY_ORDER"] = features.any_order
    kernel = variant(f"{source}_hopper", **constants, SHARED_BYTES=HOPPER_SHARED_BYTES)
    return Choice(Entry(kernel, threads, shared=HOPPER_SHARED_BYTES), rows, step, width, tile_heads)


def _choose_for_warps(
    source: Pass, properties: Properties, features: Features, width: int, tile_heads: int
) -> Choice:
    tiling, shared = warp_tiling(
        source, properties, features.dtype, features.head, width, features.max_length
    )
    constants = tile_constants(features, tiling.rows, tiling.step, width, tile_heads)
    constants |= {"FRAGMENTS": tiling.fragments, "HELD": tiling.held, "BLOCKS": tiling.blocks}
    kernel = variant(source, **constants, **multiplier_constants(properties, features.dtype, shared))
    entry = Entry(kernel, 2 * tiling.rows // tiling.fragments, shared=shared)
    return Choice(entry, tiling.rows, tiling.step, width, tile_heads)


@functools.cache
def choose(source: Pass, properties: Properties, features: Features) -> Choice:
    width = accumulator_width(features.dtype, features.head)
    tile_heads = features.group if source == "attention_dkv" else 1
    if uses_wgmma(properties, features):
        return _choose_for_wgmma(source, features, width, tile_heads)
    return _choose_for_warps(source, properties, features, width, tile_heads)


@functools.cache
def choose_bits(causal: bool, window: int) -> Choice:
    rows, step, width = 64, KEY_BLOCK, 32
    constants = tile_constants(
        Features(FLOAT32, width, causal, 256, NO_MASK, True, window), rows, step, width
    )
    return Choice(Entry(variant("attention_bits", **constants), 2 * rows), rows, step, width)
