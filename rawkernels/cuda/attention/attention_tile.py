"""Which attention kernels suit a problem, and in what tiles."""

import functools
import math
from typing import Literal, NamedTuple

from ..._dtypes import FLOAT32, DType
from ..._records import Extent
from ..._rounding import ceil_div
from ..common.tensor_map import HOPPER_SHARED_BYTES
from ..compiler import variant
from ..device import AMPERE, HOPPER
from ..kernel import ELEMENTS, Entry

Pass = Literal["attention", "attention_dq", "attention_dkv", "attention_joint"]
Path = Literal["wgmma", "mma", "plain"]

KEY_BLOCK = 128
NO_MASK, KEY_MASK, FULL_MASK = range(3)


class Features(NamedTuple):
    dtype: DType
    head: int
    causal: bool
    max_length: int  # rounded up to 64, 128 or 256, which stands for any more
    mask: int
    dropout: bool


class Tiling(NamedTuple):
    """The constants of attention_tile.cuh, and for Hopper those of attention_pipeline.cuh."""

    rows: int
    step: int
    stages: int = 0
    tile_buffers: int = 0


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
    ("attention_joint", 64): Tiling(128, 64, 4, 2),
}

#: The joint kernel's limits: a wider head would not fit its registers, nor a longer one's dq stay in L2.
_JOINT_HEAD, _JOINT_LONGEST = 64, 512
_JOINT_COST = 0.8  # its time for a tile of scores, as a share of dq's and dkv's


class Choice(NamedTuple):
    entry: Entry
    tiling: Tiling
    width: int


def choose_path(family: int, features: Features) -> Path:
    if family < AMPERE or features.dtype.itemsize > 2 or features.head > 128:
        return "plain"
    # Hopper's tiles would be mostly empty on short sequences, and its copy engine needs 16-byte rows.
    return "wgmma" if family == HOPPER and features.max_length > 64 and features.head % 8 == 0 else "mma"


def joint_pays(multiprocessors: int, extent: Extent) -> bool:
    """Whether Hopper's backward should be one kernel. It does less work, but cannot split a head."""
    if extent.hidden > _JOINT_HEAD * extent.heads or extent.max_length > _JOINT_LONGEST:
        return False
    heads = extent.sequences * extent.heads
    longest, mean = ceil_div(extent.max_length, KEY_BLOCK), extent.tokens / extent.sequences / KEY_BLOCK
    # What the busiest block does, in tiles of keys. The longest sequence sets the price of one.
    joint = max(longest, ceil_div(heads, multiprocessors) * mean)
    split = math.ceil(heads * mean / multiprocessors)
    return _JOINT_COST * joint <= split


def joint_far_bytes(head: int) -> int:
    """A block's scratch for a head's dq, at three bytes a value. Shared memory holds a narrower head's."""
    return 3 * _JOINT_HEAD * _JOINT_LONGEST if 32 < head <= _JOINT_HEAD else 0


def _constants(features: Features, tiling: Tiling, width: int) -> dict[str, object]:
    return {
        "ELEMENT": ELEMENTS[features.dtype],
        "HEAD": features.head,
        "SCALE": f"{features.head**-0.5:.9e}f",
        "WIDTH": width,
        "CAUSAL": features.causal,
        "MASK": features.mask,
        "DROPOUT": features.dropout,
        **{name.upper(): value for name, value in tiling._asdict().items() if value},
    }


@functools.cache
def choose(source: Pass, path: Path, features: Features) -> Choice:
    width = 32 if features.head <= 32 else 64 if features.head <= 64 or path == "plain" else 128
    if path == "wgmma":
        tiling = _HOPPER_TILINGS[source, width]
        tiling = tiling._replace(rows=128) if features.max_length <= 128 else tiling
        constants = _constants(features, tiling, width)
        threads = 2 * tiling.rows + 128
        if source == "attention_joint":
            constants |= {"LONGEST": _JOINT_LONGEST, "GLOBAL_DQ_BYTES": joint_far_bytes(features.head)}
            threads += 128
        kernel = variant(f"{source}_hopper", **constants, SHARED_BYTES=HOPPER_SHARED_BYTES)
        return Choice(Entry(kernel, threads, shared=HOPPER_SHARED_BYTES), tiling, width)

    resident = 1 if source == "attention" else 2
    if path == "mma":
        tiling = Tiling(64, 32 if width == 128 and resident == 2 else 64)
        shared = (resident * tiling.rows + 4 * tiling.step) * (width + 8) * 2
    else:
        tiling = Tiling(64, 32)
        shared = (resident * tiling.rows + tiling.step) * (width + 4) * 4
    kernel = variant(
        source, **_constants(features, tiling, width), TENSOR_CORES=path == "mma", SHARED_BYTES=shared
    )
    return Choice(Entry(kernel, 2 * tiling.rows, shared=shared), tiling, width)


@functools.cache
def choose_bits(causal: bool) -> Choice:
    tiling = Tiling(64, KEY_BLOCK)
    features = Features(FLOAT32, 32, causal, 256, NO_MASK, True)
    return Choice(
        Entry(variant("attention_bits", **_constants(features, tiling, 32)), 2 * tiling.rows), tiling, 32
    )
