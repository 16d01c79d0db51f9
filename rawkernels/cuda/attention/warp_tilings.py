"""The tiles of the attention kernels without wgmma: the largest that suit a card's shared memory."""

from typing import Literal, NamedTuple

from ..._dtypes import DType
from ..common.multiplier import Multiplier, has_async_copies, matrix_bytes, multiplier_for
from ..device import Properties

Pass = Literal["attention", "attention_dq", "attention_dkv", "attention_joint", "attention_relay"]


class WarpTiling(NamedTuple):
    """The constants of attention_tile.cuh and attention_operands.cuh."""

    rows: int
    step: int
    fragments: int = 1
    held: bool = False
    blocks: int = 1


#: By multiplier, pass and accumulator width, best first. dq and dkv must have the same rows.
_TILINGS: dict[tuple[Multiplier, Pass, int], list[WarpTiling]] = {
    ("MMA_K16", "attention", 32): [WarpTiling(128, 64, 2, True, 2), WarpTiling(64, 64, 1, True, 4)],
    ("MMA_K16", "attention", 64): [WarpTiling(128, 64, 2, False, 2), WarpTiling(64, 64, 1, False, 3)],
    ("MMA_K16", "attention", 128): [WarpTiling(64, 64, 1, True, 2), WarpTiling(64, 32, 1, True, 2)],
    ("MMA_K16", "attention_joint", 32): [WarpTiling(128, 64, 1, True), WarpTiling(64, 32, 1, True, 3)],
    ("MMA_K16", "attention_joint", 64): [WarpTiling(128, 64, 1, True), WarpTiling(64, 32, 1, False, 2)],
    ("MMA_K16", "attention_dq", 32): [WarpTiling(64, 64, 1, True, 3)],
    ("MMA_K16", "attention_dq", 64): [WarpTiling(64, 32, 1, True, 3)],
    ("MMA_K16", "attention_dkv", 32): [WarpTiling(64, 64, 1, True, 3)],
    ("MMA_K16", "attention_dkv", 64): [WarpTiling(64, 64, 1, True, 2), WarpTiling(64, 32, 1, True, 2)],
    ("MMA_K8", "attention", 32): [WarpTiling(128, 64, 2, True, 2), WarpTiling(64, 64, 1, True, 3)],
    ("MMA_K8", "attention", 64): [WarpTiling(128, 32, 2, True, 2), WarpTiling(64, 64, 1, True, 2)],
    ("MMA_K8", "attention_joint", 32): [WarpTiling(128, 64, 1, True), WarpTiling(64, 32, 1, True, 2)],
    ("MMA_K8", "attention_joint", 64): [WarpTiling(128, 32, 1, True)],
    ("SPLIT_TF32", "attention", 32): [WarpTiling(128, 32, 2, False, 2), WarpTiling(64, 32, 1, False, 3)],
    ("SPLIT_TF32", "attention", 64): [WarpTiling(64, 32, 1, False, 2)],
    ("FMA", "attention", 64): [WarpTiling(128, 32)],
    ("FMA", "attention_joint", 64): [WarpTiling(128, 32)],
}
_SMALLEST = WarpTiling(64, 32)  # which fits every card
_QUERY_RECORD_BYTES = 24  # dropout bits, lse and delta


def _shared_bytes(source: Pass, tiling: WarpTiling, dtype: DType, width: int, stages: int, wide: bool) -> int:
    """The size of the kernel's `Memory`, which the source checks."""
    resident = 1 if wide or source == "attention" else 2
    streamed = 1 if wide else 2 * stages
    size = matrix_bytes(resident * tiling.rows + streamed * tiling.step, width, dtype)
    if source in ("attention_dkv", "attention_joint"):
        size += 2 * _QUERY_RECORD_BYTES * tiling.step
    if source == "attention_joint":
        size += matrix_bytes(tiling.rows, tiling.step, dtype)  # ds
        size += matrix_bytes(tiling.step, width, dtype) * (stages > 1)  # out
    return size


def warp_tiling(
    source: Pass, properties: Properties, dtype: DType, head: int, width: int, max_length: int
) -> tuple[WarpTiling, int]:
    """The tiling, and its bytes of shared memory."""
    wide, stages = head > width, 1 + has_async_copies(properties, dtype)
    # On short sequences forward wants more blocks, but a second tile would cost backward a pass over dq.
    most_rows = 64 if max_length <= (128 if source == "attention" else 64) else 128
    for tiling in [] if wide else _TILINGS.get((multiplier_for(properties, dtype), source, width), []):
        size = _shared_bytes(source, tiling, dtype, width, stages, wide)
        if tiling.rows <= most_rows and size <= properties.shared_bytes(min(tiling.blocks, 2)):
            return tiling, size
    return _SMALLEST, _shared_bytes(source, _SMALLEST, dtype, width, stages, wide)
