"""Matrix products in float32: our own kernel, or oneMKL and then a pass for bias, activation and rounding.

16-bit operands are first widened into scratch, which is exact, unless the CPU multiplies bfloat16 itself.
"""

from .._dtypes import BFLOAT16, FLOAT32
from .._records import Activation, Array, Dropout, Extent, Norm
from .activation_backward import activation_backward
from .add_norm import add_norm
from .block import Block, Scratch, scratch_bytes
from .column_sum import sums_size
from .copy import copy
from .finish import Finish, finish_product
from .onemkl import multiply
from .product import own_product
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
    finish: Finish | None = None,
) -> Array:
    """The float32 product, in `out` if that has the type and is no addend, or else in scratch.

    With `finish`, only what that stores is of use.
    """

    def widened(matrix: Array) -> Array:
        if matrix.dtype == FLOAT32:
            return matrix
        wide = scratch.take(*matrix.shape)
        copy(block, matrix, wide)
        return wide

    is_free = out.dtype == FLOAT32 and not (finish and finish.add is out)
    product = out if is_free else scratch.take(*out.shape)
    finish = finish or Finish(product)
    if block.shapes.bfloat16_products and a.dtype == b.dtype == BFLOAT16:
        multiply(block.stream, a, b, product, transpose_a, transpose_b)
    elif block.shapes.own_products and transpose_b:  # backward's products are as fast in oneMKL
        own_product(block, widened(a), b, product, finish)
        return product
    else:
        multiply(block.stream, widened(a), widened(b), product, transpose_a, transpose_b)
    finish_product(block, product, finish)
    return product


def linear(block: Block, x: Array, weight: Array, bias: Array | None, out: Array) -> None:
    wide_product(block, block.scratch(), x, weight, out, transpose_b=True, finish=Finish(out, bias))


def linear_activation(
    block: Block,
    x: Array,
    weight: Array,
    bias: Array | None,
    activation: Activation,
    preactivation: Array | None,
    out: Array,
) -> None:
    finish = Finish(out, bias, activation=activation, preactivation=preactivation)
    place = out if preactivation is None else preactivation
    wide_product(block, block.scratch(), x, weight, place, transpose_b=True, finish=finish)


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
    wide_product(block, block.scratch(), dy, weight, out, finish=Finish(out, add=add))


def linear_grad_weight(block: Block, dy: Array, x: Array, dweight: Array, accumulate: bool) -> None:
    finish = Finish(dweight, add=dweight if accumulate else None)
    wide_product(block, block.scratch(), dy, x, dweight, transpose_a=True, finish=finish)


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
