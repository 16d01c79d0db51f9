"""A matrix in FP8, as products take it. `rawkernels.numpy.fp8` is the reference for its codes and scale."""

from typing import NamedTuple

from ._dtypes import DType
from ._records import Array
from ._rounding import round_up

#: The columns of an `Fp8` are a multiple of this, and its transposed rows are filled up to one.
GROUP = 16


class Fp8(NamedTuple):
    """A matrix that is `scale` times its 8-bit codes: E4M3, or E5M2 for a gradient.

    Whoever writes one starts from the scale that it finds, which is the last pass's, and keeps it if the
    matrix's largest value suits it. Otherwise it chooses another and writes the codes again. So nothing is
    ever clipped, and any first scale will do. An infinite value makes the scale NaN, and so every product.

    Tensor cores read FP8 only along the inner dimension, so a product takes `codes` to sum over columns and
    `transposed` to sum over rows. In both, each `GROUP` bytes hold values 0, 8, 1, 9, ..., 7, 15: that is
    how accumulators lie in registers, and a sum does not mind an order that both its operands share.
    """

    shape: tuple[int, int]
    dtype: DType  # of `values`, and of the products' results
    gradient: bool
    scale: Array  # one float32, a power of two
    codes: Array | None = None  # bytes of `shape`
    transposed: Array | None = None  # bytes of `transposed_shape`, with zeros as a gradient's filling
    values: Array | None = None  # the matrix itself, where something other than a product needs it
    real_rows: Array | None = None  # one int32, never for a gradient; later rows set no scale

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]


def transposed_shape(rows: int, columns: int) -> tuple[int, int]:
    return columns, round_up(rows, GROUP)
