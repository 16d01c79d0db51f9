"""The constants of multiplier.cuh and matrix.cuh, which serve the kernels that multiply without wgmma."""

from typing import Literal

from ..._dtypes import DType
from ..device import AMPERE, Properties

Multiplier = Literal["MMA_K16", "MMA_K8", "SPLIT_TF32", "FMA"]

#: The data centre's cards, whose TF32 is at least seven times as fast as their multiply-adds. On the others
#: it is at most twice as fast, and a split product takes three.
_FAST_TF32 = (80, 90, 100, 103)


def multiplier_for(properties: Properties, dtype: DType) -> Multiplier:
    if dtype.itemsize == 2:
        return "MMA_K16" if properties.architecture >= AMPERE else "MMA_K8"
    return "SPLIT_TF32" if properties.architecture in _FAST_TF32 else "FMA"


def has_async_copies(properties: Properties, dtype: DType) -> bool:
    """Multiply-adds gain more from eight warps, for which 100 KB has room only without a second stage."""
    return multiplier_for(properties, dtype) in ("MMA_K16", "SPLIT_TF32")


def multiplier_constants(properties: Properties, dtype: DType, shared_bytes: int) -> dict[str, object]:
    return {
        "MULTIPLIER": multiplier_for(properties, dtype),
        "ASYNC_COPIES": has_async_copies(properties, dtype),
        "SHARED_BYTES": shared_bytes,
    }


def matrix_bytes(rows: int, columns: int, dtype: DType) -> int:
    """Of a `SharedMatrix`."""
    return rows * columns * dtype.itemsize
