"""Indices into sequences that lie end to end in one array."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.integer[Any]]


def tokens_of(ends: Integers, lengths: Integers) -> Integers:
    """Where the tokens lie of the sequences that have these ends and lengths."""
    tokens = np.repeat(ends - np.cumsum(lengths), lengths)
    tokens += np.arange(len(tokens))
    return tokens
