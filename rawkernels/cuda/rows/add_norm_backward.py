"""Launches add_norm_backward.cu."""

from ..._records import Array, Dropout, Extent, Norm
from ..._rounding import ceil_div
from ..block import Block
from ..common.dropout import dropout_fields
from ..device import AMPERE, Properties
from .row import norm_constants, row_kernel

_THREADS = 384
_RESIDENT = 2  # blocks on each multiprocessor


def scratch_size(properties: Properties, extent: Extent) -> int:
    """For the six sums of a layer's backward pass."""
    return 6 * 4 * extent.hidden * min(extent.tokens, _RESIDENT * properties.multiprocessors)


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
) -> None:
    rows, columns = dout.shape
    # Turing's code needs more registers than two blocks have, and one block keeps its memory busy.
    fits = dout.dtype.itemsize == 2 and columns <= 8 * _THREADS and block.properties.capability >= AMPERE
    resident = _RESIDENT if fits else 1
    entry, teams = row_kernel(
        "add_norm_backward",
        dout.dtype,
        columns,
        8,
        _THREADS,
        RESIDENT=resident,
        NORM=norm is not None,
        **norm_constants(norm),
        SKIP=dskip is not None,
        DROP_DOUT=dropout is not None and dropout_last,
        DROP_DX=dropout is not None and not dropout_last,
        BIAS=dbias is not None,
    )
    blocks = min(ceil_div(rows, teams), resident * block.properties.multiprocessors)
    sums = [
        None if out is None else block.partial_sums(blocks, out, accumulate) for out in (dgain, dshift, dbias)
    ]
    inputs = dout, total, stats, norm.gain if norm else None, dskip
    block.launch(entry, blocks, *inputs, dtotal, dx, *sums, rows, *dropout_fields(dropout))
