"""A `SentenceModel`'s pooling and later steps, in NumPy."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._hub.sentence import Dense, Floats, SentenceModel

_erf = np.vectorize(math.erf, otypes=[np.float32])


def _sigmoid(x: Floats) -> Any:
    return np.exp(-np.logaddexp(0, -x))


def _weighted_mean(states: Floats, skipped: int) -> Any:
    weights = np.arange(skipped + 1, skipped + len(states) + 1)
    return weights @ states / max(weights.sum(), 1)


#: Each takes the states that are pooled, and how many came before them.
_POOLS: dict[str, Callable[[Floats, int], Any]] = {
    "cls": lambda states, _: states[0],
    "max": lambda states, _: states.max(axis=0),
    "mean": lambda states, _: states.mean(axis=0),
    "mean_sqrt_len_tokens": lambda states, _: states.sum(axis=0) / len(states) ** 0.5,
    "weightedmean": _weighted_mean,
    "lasttoken": lambda states, _: states[-1],
}
_ACTIVATIONS: dict[str, Callable[[Floats], Any]] = {
    "identity": lambda x: x,
    "tanh": np.tanh,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * (1 + _erf(x / math.sqrt(2))) / 2,
    "silu": lambda x: x * _sigmoid(x),
}


def sentence_vectors(
    model: SentenceModel, hidden: Floats, lengths: NDArray[np.int32], skipped: int
) -> Floats:
    """One vector for each packed sequence, whose first `skipped` tokens are not pooled."""
    texts = [states[skipped:] for states in np.split(hidden, np.cumsum(lengths)[:-1])]
    vectors = np.array(
        [np.concatenate([_POOLS[mode](states, skipped) for mode in model.modes]) for states in texts],
        np.float32,
    )
    for step in model.steps:
        vectors = _dense(step, vectors) if isinstance(step, Dense) else _normalized(vectors)
    return vectors[:, : model.kept_values]


def _dense(dense: Dense, x: Floats) -> Floats:
    y = x @ dense.weight.T
    if dense.bias is not None:
        y += dense.bias
    out: Floats = _ACTIVATIONS[dense.activation](y)
    if dense.residual is not None:
        out += x @ dense.residual.T
    return out


def _normalized(x: Floats) -> Floats:
    norms = np.linalg.norm(x.astype(np.float64), axis=1, keepdims=True)  # float32 squares could overflow
    unit: Floats = (x / np.maximum(norms, 1e-12)).astype(np.float32)
    return unit
