"""Turning a user's mask into the one that attention adds to its scores."""

import numpy as np

from .._dtypes import FLOATS
from .arrays import Values


def prepare_mask(mask: Values, causal: bool, out: Values) -> None:
    length = mask.shape[-1]
    out[..., :length] = mask if mask.dtype in FLOATS else np.where(mask, 0, -np.inf)
    out[..., length:] = -np.inf
    if causal:
        np.copyto(out, -np.inf, where=np.arange(out.shape[-1]) > np.arange(length)[:, None])
    highest = out.max(axis=-1, keepdims=True)
    out -= np.where(np.isfinite(highest), highest, 0)
