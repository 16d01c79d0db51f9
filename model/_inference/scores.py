"""From a head's logits to probabilities."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def log_softmax(logits: NDArray[Any]) -> NDArray[np.float64]:
    wide: NDArray[np.float64] = logits.astype(np.float64)
    wide -= np.logaddexp.reduce(wide, axis=1, keepdims=True)
    return wide
