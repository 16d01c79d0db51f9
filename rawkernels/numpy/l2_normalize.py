"""Rows, or their first columns, scaled to one length."""

import numpy as np

from .._records import LEAST_LENGTH
from .arrays import Values, load, store


def l2_normalize(x: Values, out: Values, scale: float = 1.0) -> None:
    vectors = load(x[:, : out.shape[1]])
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    store(out, vectors * (scale / np.maximum(lengths, LEAST_LENGTH)))


def l2_normalize_backward(
    dout: Values, x: Values, dx: Values, scale: float = 1.0, accumulate: bool = False
) -> None:
    kept = dout.shape[1]
    vectors, gradient = load(x[:, :kept]), load(dout)
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    inverse = 1 / np.maximum(lengths, LEAST_LENGTH)
    units = vectors * inverse
    along = np.where(lengths < LEAST_LENGTH, 0, (gradient * units).sum(axis=1, keepdims=True))
    store(dx[:, :kept], (gradient - along * units) * (scale * inverse), accumulate)
    if not accumulate:
        dx[:, kept:] = 0
