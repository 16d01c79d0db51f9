"""FP8, emulated: the choice of a scale, rounding to codes, and their order in memory."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from .._dtypes import wide
from .._fp8 import GROUP, Fp8
from .arrays import Values, load, store

_LEAST_EXPONENT = -100  # of a scale, so that it and its reciprocal are normal float32 numbers


#: A slope is a byte that counts steps from -0.13 to 1.17, which covers every activation's. Zero is exact.
_SLOPE_STEP, _ZERO_SLOPE = 21 / 4096, 26


class Format(NamedTuple):
    """A scale stays while the largest code is from `least` to `most`. A new one puts it just over 2^`aim`."""

    dtype: Any
    least: float
    aim: int
    most: float


E4M3 = Format(ml_dtypes.float8_e4m3fn, 16, 6, 448)
E5M2 = Format(ml_dtypes.float8_e5m2, 64, 11, 57344)


def _format(matrix: Fp8) -> Format:
    return E5M2 if matrix.gradient else E4M3


def settled_scale(tried: float, largest: float, form: Format) -> float:
    if largest == math.inf:
        return math.nan
    if largest == 0:
        return tried if 2.0**_LEAST_EXPONENT <= tried < math.inf else 1
    if form.least * tried <= largest <= form.most * tried:
        return tried
    return 2.0 ** max(math.frexp(largest)[1] - 1 - form.aim, _LEAST_EXPONENT)


def _regrouped(codes: Values, run: int) -> Values:
    """With runs of 8 this interleaves each group, and with runs of 2 it undoes that."""
    return codes.reshape(len(codes), -1, GROUP // run, run).swapaxes(2, 3).reshape(codes.shape)


def encode(out: Fp8, values: Values) -> None:
    form, real = _format(out), values if out.real_rows is None else values[: out.real_rows.item()]
    largest = np.fmax.reduce(np.abs(real), axis=None, initial=0)  # a NaN has a code of its own
    out.scale[...] = scale = settled_scale(out.scale.item(), float(largest), form)
    codes = np.clip(values / scale, -form.most, form.most).astype(form.dtype).view(np.uint8)
    if out.codes is not None:
        out.codes[...] = _regrouped(codes, 8)
    if out.transposed is not None:
        out.transposed[...] = _regrouped(np.pad(codes.T, ((0, 0), (0, -len(codes) % GROUP))), 8)


def decode(matrix: Fp8, transposed: bool = False) -> Values:
    """The matrix or its transpose, from the codes of that form alone."""
    stored = matrix.transposed if transposed else matrix.codes
    assert stored is not None
    codes = _regrouped(stored, 2)[:, : matrix.shape[not transposed]]
    values: Values = codes.view(_format(matrix).dtype).astype(wide(matrix.dtype)) * matrix.scale.item()
    return values


def encode_slopes(slopes: Values) -> Values:
    steps: Values = np.rint(slopes / _SLOPE_STEP) + _ZERO_SLOPE
    return steps.astype(np.uint8)


def decode_slopes(steps: Values) -> Values:
    slopes: Values = (steps.astype(np.float32) - _ZERO_SLOPE) * _SLOPE_STEP
    return slopes


def quantize(matrices: Sequence[Fp8]) -> None:
    for matrix in matrices:
        assert matrix.values is not None
        encode(matrix, load(matrix.values))


def load_operand(x: Values | Fp8, transposed: bool = False) -> Values:
    if isinstance(x, Fp8):
        return decode(x, transposed)
    return load(x.T if transposed else x)


def store_operand(out: Values | Fp8 | None, values: Values) -> None:
    """The codes are those of the values as they would be stored. An epilogue may skip that rounding."""
    if isinstance(out, Fp8):
        store(out.values, values)
        encode(out, load(values.astype(out.dtype)))
    else:
        store(out, values)
