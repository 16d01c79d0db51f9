"""Matrix products: oneMKL in float32, and then one pass for the bias, activation and rounding.

dpnp has no product for bfloat16, so 16-bit operands are first widened into scratch, which is exact.
"""

from .._dtypes import FLOAT32
from .._records import Activation, Array, Dropout, Extent, Norm
from .activation_backward import ACTIVATIONS, activation_backward
from .add_norm import add_norm
from .block import Block, Scratch, scratch_bytes
from .column_sum import sums_size
from .copy import copy
from .onemkl import multiply
from .shapes import Shapes


def scratch_size(shapes: Shapes, extent: Extent) -> int:
    tokens, hidden, widest = extent.tokens, extent.hidden, max(3 * extent.hidden, extent.inner)
    sums = sums_size(shapes, tokens, widest)
    if extent.dtype == FLOAT32:
        return max(sums, scratch_bytes(hidden * widest))  # a weight gradient that is to be added
    return sums + scratch_bytes(tokens * hidden, tokens * widest, hidden * widest)


def wide_product(
    block: Block,
    scratch: Scratch,
    a: Array,
    b: Array,
    out: Array,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    keep_out: bool = False,
) -> Array:
    """The float32 product: in `out` if that has the type and may be overwritten, or else in scratch."""

    def widened(matrix: Array) -> Array:
        if matrix.dtype == FLOAT32:
            return matrix
        wide = scratch.take(*matrix.shape)
        copy(block, matrix, wide)
        return wide

    product = out if out.dtype == FLOAT32 and not keep_out else scratch.take(*out.shape)
    multiply(block.stream, widened(a), widened(b), product, transpose_a, transpose_b)
    return product


def _finish(
    block: Block,
    product: Array,
    out: Array,
    *,
    bias: Array | None = None,
    add: Array | None = None,
    activation: Activation | None = None,
    preactivation: Array | None = None,
) -> None:
    if product is out and bias is None and add is None and activation is None:
        return
    rows, code = block.rows(*out.shape), ACTIVATIONS.index(activation)
    block.launch(
        "linear.finish_linear", rows.teams, rows.packed, product, bias, add, code, preactivation, out
    )


def linear(block: Block, x: Array, weight: Array, bias: Array | None, out: Array) -> None:
    _finish(block, wide_product(block, block.scratch(), x, weight, out, transpose_b=True), out, bias=bias)


def linear_activation(
    block: Block,
    x: Array,
    weight: Array,
    bias: Array | None,
    activation: Activation,
    preactivation: Array | None,
    out: Array,
) -> None:
    product = wide_product(
        block, block.scratch(), x, weight, out if preactivation is None else preactivation, transpose_b=True
    )
    _finish(block, product, out, bias=bias, activation=activation, preactivation=preactivation)


def linear_add_norm(
    block: Block,
    x: Array,
    weight: Array,
    bias: Array | None,
    dropout: Dropout | None,
    residual: Array,
    total: Array,
    norm: Norm | None = None,
    out: Array | None = None,
    stats: Array | None = None,
) -> None:
    linear(block, x, weight, None, total)
    add_norm(
        block,
        total,
        bias=bias,
        dropout=dropout,
        residual=residual,
        total=total,
        norm=norm,
        out=out,
        stats=stats,
    )


def linear_grad_input(block: Block, dy: Array, weight: Array, out: Array, add: Array | None = None) -> None:
    _finish(block, wide_product(block, block.scratch(), dy, weight, out), out, add=add)


def linear_grad_weight(block: Block, dy: Array, x: Array, dweight: Array, accumulate: bool) -> None:
    product = wide_product(block, block.scratch(), dy, x, dweight, transpose_a=True, keep_out=accumulate)
    _finish(block, product, dweight, add=dweight if accumulate else None)


def linear_grad_activation(
    block: Block,
    dy: Array,
    weight: Array,
    preactivation: Array,
    activation: Activation,
    out: Array,
    dbias: Array | None,
    accumulate: bool,
    rebuilt: Array | None = None,
) -> None:
    scratch = block.scratch()
    product = wide_product(block, scratch, dy, weight, out)
    activation_backward(block, product, preactivation, activation, out, dbias, accumulate, rebuilt, scratch)
