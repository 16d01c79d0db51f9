"""Launches norm_fp8.cu."""

from ..._fp8 import Fp8
from ..._records import Array, Norm
from ..._rounding import ceil_div
from ..block import Block
from ..common.fp8 import MOST_MAXIMA, fp8_fields, launch_again
from .row import norm_constants, row_kernel

#: The rows that row_codes.cuh gathers, and the most columns for which shared memory holds them.
BAND, WIDEST_BAND = 32, 1024


def norm_fp8(block: Block, x: Array, norm: Norm, out: Fp8, stats: Array | None) -> None:
    rows, columns = x.shape
    entry, _ = row_kernel("norm_fp8", x.dtype, columns, 32, 256, **norm_constants(norm))
    blocks = min(ceil_div(rows, BAND), MOST_MAXIMA)
    arguments = x, *norm[:3], out.values, stats, rows, *fp8_fields(block, out, blocks)
    block.launch(entry, blocks, *arguments, False)
    launch_again(block, entry, min(blocks, block.properties.multiprocessors), arguments)
