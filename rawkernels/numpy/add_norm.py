"""Bias, dropout, residual and LayerNorm."""

import numpy as np

from .._records import Dropout, Norm
from .arrays import Values, load, rounded, store
from .dropout import keep_rows
from .fp8 import store_operand


def drop(x: Values, dropout: Dropout | None) -> Values:
    if dropout is None:
        return x
    result: Values = x * (keep_rows(dropout, len(x), x.shape[1]) * x.dtype.type(dropout.scale))
    return result


def normalize(x: Values, norm: Norm, stats: Values | None) -> Values:
    mean = x.mean(axis=1, keepdims=True) if norm.centred else np.zeros_like(x[:, :1])
    centred = x - mean
    inverse_deviation = 1 / np.sqrt((centred * centred).mean(axis=1, keepdims=True) + norm.eps)
    store(stats, np.hstack([mean, inverse_deviation]))
    result: Values = centred * inverse_deviation * load(norm.gain)
    return result if norm.shift is None else result + load(norm.shift)


def add_norm(
    x: Values,
    *,
    bias: Values | None = None,
    dropout: Dropout | None = None,
    residual: Values | None = None,
    total: Values | None = None,
    norm: Norm | None = None,
    out: Values | None = None,
    stats: Values | None = None,
) -> None:
    values = drop(load(x) if bias is None else load(x) + load(bias), dropout)
    if residual is not None:
        values = values + load(residual)
    store(total, values)
    if norm is not None:
        store_operand(out, normalize(rounded(values, x.dtype), norm, stats))


def add_norm_backward(
    dout: Values,
    *,
    norm: Norm | None = None,
    total: Values | None = None,
    stats: Values | None = None,
    dskip: Values | None = None,
    dropout: Dropout | None = None,
    dropout_last: bool = False,
    dtotal: Values | None = None,
    dx: Values | None = None,
    dgain: Values | None = None,
    dshift: Values | None = None,
    dbias: Values | None = None,
    accumulate: bool = False,
    rebuilt: Values | None = None,
) -> None:
    gradient = drop(load(dout), dropout if dropout_last else None)
    if norm is not None:
        assert total is not None and stats is not None
        if rebuilt is not None:
            add_norm(total, norm=norm, out=rebuilt)
        mean, inverse_deviation = stats[:, :1], stats[:, 1:]
        normed = (load(total) - mean) * inverse_deviation
        store(dgain, (gradient * normed).sum(axis=0), accumulate)
        store(dshift, gradient.sum(axis=0), accumulate)
        dnormed = gradient * load(norm.gain)
        along_normed = normed * (dnormed * normed).mean(axis=1, keepdims=True)
        along_ones = dnormed.mean(axis=1, keepdims=True) if norm.centred else 0
        gradient = (dnormed - along_ones - along_normed) * inverse_deviation
    if dskip is not None:
        gradient = gradient + load(dskip)
    store(dtotal, gradient)
    gradient = drop(gradient, None if dropout_last else dropout)
    store_operand(dx, gradient)
    store(dbias, gradient.sum(axis=0), accumulate)
