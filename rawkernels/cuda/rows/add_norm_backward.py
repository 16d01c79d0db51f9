"""Launches add_norm_backward.cu."""

from ..._fp8 import Fp8
from ..._records import Array, Dropout, Extent, Norm
from ..._rounding import ceil_div
from ..block import Block
from ..common.dropout import dropout_fields
from ..common.fp8 import NO_FP8, fp8_fields, launch_again
from ..common.quantize import quantized_after
from ..device import AMPERE, Properties
from .norm_fp8 import BAND, WIDEST_BAND
from .row import norm_constants, row_kernel

_THREADS = 384
_RESIDENT = 2  # blocks on each multiprocessor


def scratch_size(properties: Properties, extent: Extent) -> int:
    """For the six sums of a layer's backward pass."""
    resident = _RESIDENT + extent.fp8
    return 6 * 4 * extent.hidden * min(extent.tokens, resident * properties.multiprocessors)


def _threads_for_bands(columns: int) -> int:
    """Their teams must share a band evenly."""
    team = 32 * ceil_div(columns, 32 * 8)
    return team << ((_THREADS // team).bit_length() - 1)


def add_norm_backward(
    block: Block,
    dout: Array,
    *,
    norm: Norm | None = None,
    total: Array | None = None,
    stats: Array | None = None,
    dskip: Array | None = None,
    dropout: Dropout | None = None,
    dropout_last: bool = False,
    dtotal: Array | None = None,
    dx: Array | None = None,
    dgain: Array | None = None,
    dshift: Array | None = None,
    dbias: Array | None = None,
    accumulate: bool = False,
    rebuilt: Array | None = None,
) -> None:
    rows, columns = dout.shape
    # Turing's code needs more registers than two blocks have, and one block keeps its memory busy.
    fits = dout.dtype.itemsize == 2 and columns <= 8 * _THREADS and block.properties.capability >= AMPERE
    threads, resident = _THREADS, _RESIDENT if fits else 1
    if fp8 := isinstance(dx, Fp8) and columns <= WIDEST_BAND:
        threads = _threads_for_bands(columns)
        resident = _RESIDENT * _THREADS // threads
    entry, teams = row_kernel(
        "add_norm_backward",
        dout.dtype,
        columns,
        8,
        threads,
        FP8=fp8,
        RESIDENT=resident,
        NORM=norm is not None,
        **norm_constants(norm),
        SKIP=dskip is not None,
        DROP_DOUT=dropout is not None and dropout_last,
        DROP_DX=dropout is not None and not dropout_last,
        BIAS=dbias is not None,
        REBUILT=rebuilt is not None,
    )
    blocks = min(ceil_div(rows, BAND if fp8 else teams), resident * block.properties.multiprocessors)
    sums = [
        None if out is None else block.partial_sums(blocks, out, accumulate) for out in (dgain, dshift, dbias)
    ]
    inputs = dout, total, stats, *((norm.gain, norm.shift) if norm else (None, None)), dskip
    too_wide = dx if isinstance(dx, Fp8) and not fp8 else None
    with quantized_after(block, too_wide) as (place,):
        dx = dx if place is None else place
        values, codes = (None, fp8_fields(block, dx, blocks)) if isinstance(dx, Fp8) else (dx, NO_FP8)
        arguments = *inputs, rebuilt, dtotal, values, *sums, rows, *dropout_fields(dropout), *codes
        block.launch(entry, blocks, *arguments, False)
    if fp8:
        launch_again(block, entry, blocks, arguments)
