"""What the launchers of kernels on fp8.cuh share."""

from collections.abc import Sequence
from typing import Any

import cupy

from ..._fp8 import Fp8
from ..block import Block
from ..kernel import Entry

#: The most maxima that a first launch leaves for one matrix.
MOST_MAXIMA = 4096

NO_FP8: tuple[Any, ...] = None, None, None, None, None, 0


def fp8_fields(block: Block, out: Fp8, maxima: int) -> tuple[Any, ...]:
    """Those of `struct Fp8`."""
    return out.codes, out.transposed, out.scale, out.real_rows, block.take(4 * (maxima + 1)), maxima


def launch_again(block: Block, entry: Entry, blocks: int, arguments: Sequence[Any]) -> None:
    """The second launch. It gets addresses, so that a profile counts no bytes for it."""
    if block.device.timeline:
        block.device.timeline.describe_next(f"{entry.function} again")
    addresses = (each.data.ptr if isinstance(each, cupy.ndarray) else each for each in arguments)
    block.launch(entry, blocks, *addresses, True)
