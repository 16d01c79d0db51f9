"""The gradients of LayerNorm, residual, dropout and bias."""

from .._records import Array, Dropout, Extent, Norm
from .add_norm import add_norm
from .block import Block
from .column_sum import finish, partial_sums, sums_size
from .shapes import Shapes
from .stream import dropout_bytes


def scratch_size(shapes: Shapes, extent: Extent) -> int:
    return 3 * sums_size(shapes, extent.tokens, extent.hidden)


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
    if rebuilt is not None:
        add_norm(block, total, norm=norm, out=rebuilt)
    rows, scratch, gradients = block.rows(*dout.shape), block.scratch(), (dgain, dshift, dbias)
    sums = [partial_sums(scratch, rows, gradient) for gradient in gradients]
    gain, centred = (None, True) if norm is None else (norm.gain, norm.centred)
    dropouts = (dropout, None) if dropout_last else (None, dropout)
    values = dout, gain, int(centred), total, stats, dskip, *map(dropout_bytes, dropouts), dtotal, dx, *sums
    block.launch("add_norm_backward.add_norm_backward", rows.teams, rows.packed, *values, keep=dropout)
    for partial, gradient in zip(sums, gradients, strict=True):
        finish(block, partial, gradient, accumulate)
