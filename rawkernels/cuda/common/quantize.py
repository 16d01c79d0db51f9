"""Launches quantize.cu, alone or after a kernel that writes no FP8 itself."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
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


def quantize(block: Block, matrices: Sequence[Fp8]) -> None:
    blocks = [min(ceil_div(m.shape[0], _SIDE) * ceil_div(m.shape[1], _SIDE), MOST_MAXIMA) for m in matrices]
    fixed = [(m.values, *fp8_fields(block, m, n), *m.shape) for m, n in zip(matrices, blocks, strict=True)]

    def fields(counts: list[int]) -> list[Any]:
        given = [field for some, count in zip(fixed, counts, strict=True) for field in (*some, count)]
        return given + [None, *NO_FP8, 0, 0, 0] * (_MATRICES - len(counts))

    entry, fewer = (
        _entry(matrices[0].dtype, matrices[0].gradient),
        [ceil_div(n, _FEWER_AGAIN) for n in blocks],
    )
    block.launch(entry, sum(blocks), *fields(blocks), False)
    launch_again(block, entry, sum(fewer), fields(fewer))


@contextmanager
def quantized_after(block: Block, *results: Fp8 | None) -> Iterator[list[Array | None]]:
    """Gives a place for the values of each, and then writes their codes."""
    places, used = [], 0
    for result in results:
        if result is None or result.values is not None:
            places.append(result and result.values)
        else:
            place, used = block.borrow_array(result.shape, result.dtype, used)
            places.append(place)
    yield places
    for result, values in zip(results, places, strict=True):
        if result is not None:
            quantize(block, [result._replace(values=values)])
