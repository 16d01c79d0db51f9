"""Attention's terms that depend on the distance from query to key, for one block of scores.

The block's distances are one band of rows. Each query, or each key, meets all rows of the band in one
product, of which `_diagonals` picks the ones that it needs.
"""

import numpy as np
from numpy.lib.stride_tricks import as_strided

from .._records import Attention
from .arrays import Values, load


def band(spec: Attention, queries: slice, keys: slice) -> slice:
    """Its rows, from the largest distance down."""
    last = spec.max_length + queries.stop - 1 - keys.start
    return slice(last, spec.max_length + queries.start - keys.stop, -1)


def _diagonals(x: Values, count: int) -> Values:
    """Of [heads, n, n + count - 1], the view whose [h, i, j] is x[h, i, n - 1 - i + j]."""
    head, row, column = x.strides
    return as_strided(x[..., x.shape[1] - 1 :], (*x.shape[:2], count), (head, row - column, column))


def _spread(dscores: Values) -> Values:
    """The array whose `_diagonals` are `dscores`, with zeros beside them."""
    heads, rows, count = dscores.shape
    spread = np.zeros((heads, rows, rows + count - 1), dscores.dtype)
    _diagonals(spread, count)[...] = dscores
    return spread


def _q_and_k(array: Values, spec: Attention, rows: slice) -> Values:
    """A view, [2, heads, band, head size]."""
    return array.reshape(len(array), 2, spec.heads, -1)[rows].transpose(1, 2, 0, 3)


def bias(spec: Attention, rows: slice, queries: int, keys: int) -> Values:
    assert spec.distance_bias is not None
    values = load(spec.distance_bias[rows]).T[:, None]
    return _diagonals(np.broadcast_to(values, (spec.heads, queries, queries + keys - 1)), keys)


def add_bias_gradient(dscores: Values, rows: slice, d_distance: Values) -> None:
    d_distance[rows] += _spread(dscores).sum(axis=1).T


def products(spec: Attention, rows: slice, q: Values, k: Values) -> Values:
    """qᵢ · K[r] + kⱼ · Q[r]. A key meets the band in the opposite order."""
    assert spec.distance_qk is not None
    band_q, band_k = load(_q_and_k(spec.distance_qk, spec, rows))
    of_keys = _diagonals(k @ band_q[:, ::-1].copy().mT, q.shape[1])
    result: Values = _diagonals(q @ band_k.copy().mT, k.shape[1]) + of_keys.mT
    return result


def add_product_gradients(
    spec: Attention, rows: slice, q: Values, k: Values, dscores: Values, dq: Values, dk: Values, d_qk: Values
) -> None:
    assert spec.distance_qk is not None
    band_q, band_k = load(_q_and_k(spec.distance_qk, spec, rows))
    dband_q, dband_k = _q_and_k(d_qk, spec, rows)
    by_query, by_key = _spread(dscores), _spread(dscores.mT)
    dq += by_query @ band_k.copy()
    dk += by_key @ band_q[:, ::-1].copy()
    dband_k += by_query.mT @ q
    dband_q[:, ::-1] += by_key.mT @ k
