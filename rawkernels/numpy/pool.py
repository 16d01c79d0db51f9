"""One vector from a span of each sequence's tokens."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from .._dtypes import wide
from .._records import PoolingMode, Spans
from .arrays import Values, load, store


def _filled(spans: Spans) -> Iterator[tuple[int, slice, Values]]:
    """Of each span that has tokens: its sequence, its rows, and their places in the sequence from 1."""
    for sequence, (start, end) in enumerate(pairwise(spans.offsets.tolist())):
        skipped = 0 if spans.skipped is None else int(spans.skipped[sequence])
        if start + skipped < end:
            yield sequence, slice(start + skipped, end), np.arange(skipped, end - start) + 1


def _shares(mode: PoolingMode, places: Values) -> tuple[slice, Values]:
    """The tokens of a span that a mode other than "max" adds up, and the weight of each."""
    if mode in ("cls", "lasttoken"):
        return slice(0, 1) if mode == "cls" else slice(-1, None), np.ones(1)
    if mode == "weightedmean":
        return slice(None), places / places.sum()
    return slice(None), np.full(len(places), len(places) ** (-1.0 if mode == "mean" else -0.5))


def pool(
    x: Values, spans: Spans, modes: Sequence[PoolingMode], out: Values, argmax: Values | None = None
) -> None:
    vectors = out.reshape(len(out), len(modes), -1)
    vectors[...] = 0
    if argmax is not None and "max" in modes:
        argmax[...] = -1
    for sequence, rows, places in _filled(spans):
        tokens = load(x[rows])
        for mode, vector in zip(modes, vectors[sequence], strict=True):
            if mode == "max":
                store(vector, tokens.max(axis=0))
                if argmax is not None:
                    argmax[sequence] = rows.start + tokens.argmax(axis=0)
            else:
                chosen, shares = _shares(mode, places)
                store(vector, shares.astype(tokens.dtype) @ tokens[chosen])


def pool_backward(
    dout: Values, spans: Spans, modes: Sequence[PoolingMode], dx: Values, argmax: Values | None = None
) -> None:
    columns = dx.shape[1]
    dvectors = load(dout).reshape(len(dout), len(modes), columns)
    dx[...] = 0
    for sequence, rows, places in _filled(spans):
        dtokens = np.zeros((len(places), columns), wide(dx.dtype))
        for mode, dvector in zip(modes, dvectors[sequence], strict=True):
            if mode == "max":
                assert argmax is not None
                dtokens[argmax[sequence] - rows.start, np.arange(columns)] += dvector
            else:
                chosen, shares = _shares(mode, places)
                dtokens[chosen] += shares[:, None] * dvector
        store(dx[rows], dtokens)
