"""Launches quantize.cu, alone or after a kernel that writes no FP8 itself."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from ..._dtypes import DType
from ..._fp8 import Fp8
from ..._records import Array
from ..._rounding import ceil_div
from ..block import Block
from ..compiler import variant
from ..kernel import ELEMENTS, Entry
from .fp8 import MOST_MAXIMA, NO_FP8, fp8_fields, launch_again

_SIDE, _MATRICES = 128, 5
_FEWER_AGAIN = 8  # so that the second launch's blocks all start at once


@functools.cache
def _entry(dtype: DType, gradient: bool) -> Entry:
    return Entry(variant("quantize", ELEMENT=ELEMENTS[dtype], GRADIENT=gradient), 256)


def _blocks(matrix: Fp8) -> int:
    return min(ceil_div(matrix.shape[0], _SIDE) * ceil_div(matrix.shape[1], _SIDE), MOST_MAXIMA)


def _fields(matrices: Sequence[Fp8], outs: Sequence[Sequence[Any]], blocks: Sequence[int]) -> list[Any]:
    """Those of `struct Matrices`."""
    each = zip(matrices, outs, blocks, strict=True)
    given = [field for m, out, count in each for field in (m.values, *out, *m.shape, count)]
    return given + [None, *NO_FP8, 0, 0, 0] * (_MATRICES - len(matrices))


def quantize(block: Block, matrices: Sequence[Fp8]) -> None:
    blocks = [_blocks(matrix) for matrix in matrices]
    outs = [fp8_fields(block, *pair) for pair in zip(matrices, blocks, strict=True)]
    entry = _entry(matrices[0].dtype, matrices[0].gradient)
    block.launch(entry, sum(blocks), *_fields(matrices, outs, blocks), False)
    quantize_again(block, matrices, outs)


def quantize_again(block: Block, matrices: Sequence[Fp8], outs: Sequence[Sequence[Any]]) -> None:
    """The second launch for any kernel that has stored their values too. `outs` are its `fp8_fields`."""
    blocks = [ceil_div(_blocks(matrix), _FEWER_AGAIN) for matrix in matrices]
    entry = _entry(matrices[0].dtype, matrices[0].gradient)
    launch_again(block, entry, sum(blocks), _fields(matrices, outs, blocks))


def quantize_weights_again(block: Block, dtype: DType, grid: tuple[int, int], copies: int) -> None:
    block.launch(_entry(dtype, False)._replace(name="quantize_weights_again"), grid, copies)


@contextmanager
def quantized_after(block: Block, *results: Fp8 | None) -> Iterator[list[Array | None]]:
    """Gives a place for the values of each, and then writes their codes."""
    with ExitStack() as loans:
        places = [result and result.values for result in results]
        for i, result in enumerate(results):
            if result is not None and result.values is None:
                places[i] = loans.enter_context(block.borrow_array(result.shape, result.dtype))
        yield places
        for result, values in zip(results, places, strict=True):
            if result is not None:
                quantize(block, [result._replace(values=values)])
