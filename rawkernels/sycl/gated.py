"""The products of a gated feed-forward: each in float32, and then one pass."""

from .._dtypes import FLOAT32
from .._records import Activation, Array, Dropout, Extent
from . import linear
from .activation_backward import ACTIVATIONS
from .block import Block, scratch_bytes
from .column_sum import column_sum
from .shapes import Shapes
from .stream import dropout_bytes


def scratch_size(shapes: Shapes, extent: Extent) -> int:
    """In float32 too, a product may have no output of its shape to go to."""
    needed = "gated" in extent.features and extent.dtype == FLOAT32
    return scratch_bytes(extent.tokens * extent.inner) * needed


def linear_gated(
    block: Block,
    x: Array,
    weight: Array,
    bias: Array | None,
    activation: Activation,
    dropout: Dropout | None,
    preactivation: Array | None,
    out: Array,
) -> None:
    scratch, rows, code = block.scratch(), block.rows(*out.shape), ACTIVATIONS.index(activation)
    place = scratch.take(len(x), len(weight)) if preactivation is None else preactivation
    product = linear.wide_product(block, scratch, x, weight, place, transpose_b=True)
    values = product, bias, code, dropout_bytes(dropout), preactivation, out
    block.launch("gated.finish_gated", rows.teams, rows.packed, *values, keep=dropout)


def linear_grad_gated(
    block: Block,
    dy: Array,
    weight: Array,
    preactivation: Array,
    activation: Activation,
    dropout: Dropout | None,
    out: Array,
    dbias: Array | None,
    accumulate: bool,
    rebuilt: Array | None = None,
) -> None:
    scratch, shape = block.scratch(), (len(dy), weight.shape[1])
    product, rows = linear.wide_product(block, scratch, dy, weight, scratch.take(*shape)), block.rows(*shape)
    values = product, preactivation, ACTIVATIONS.index(activation), dropout_bytes(dropout), out, rebuilt
    block.launch("gated.gated_backward", rows.teams, rows.packed, *values, keep=dropout)
    if dbias is not None:
        column_sum(block, out, dbias, accumulate)
