"""Moving data."""

import numpy as np

from .arrays import Values, load


def copy(x: Values, out: Values, factor: Values | None = None) -> None:
    np.copyto(out, x if factor is None else load(x) * factor.item(), casting="unsafe")


def zero(out: Values) -> None:
    out[...] = 0


def take_rows(x: Values, index: Values, out: Values) -> None:
    present = index >= 0
    out[present] = x[index[present]]
    out[~present] = 0
