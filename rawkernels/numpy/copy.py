"""Moving data."""

import numpy as np

from .arrays import Values


def copy(x: Values, out: Values) -> None:
    np.copyto(out, x, casting="unsafe")


def zero(out: Values) -> None:
    out[...] = 0


def take_rows(x: Values, index: Values, out: Values) -> None:
    present = index >= 0
    out[present] = x[index[present]]
    out[~present] = 0
