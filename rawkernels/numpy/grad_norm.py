"""The gradient norm, clipping and the dynamic loss scale."""

import math

import numpy as np

from .._records import (
    CLEAN_STEPS,
    GRAD_NORM,
    GRAD_SCALE,
    LOSS_SCALE,
    OVERFLOWS,
    SKIP,
    SKIPPED_STEPS,
    LossScaling,
)
from .arrays import Table, Values, chunks, load


def sum_of_squares(values: Values) -> float:
    values = load(values)
    return float(np.square(values).sum())


def check_gradients(table: Table, state: Values, max_norm: float, scaling: LossScaling | None) -> None:
    squares = sum(sum_of_squares(chunk["grad"]) for row in table.rows for chunk in chunks(row, "grad"))
    state[GRAD_NORM] = math.sqrt(squares) / state[LOSS_SCALE]
    skip = not np.isfinite(state[GRAD_NORM])
    state[SKIP] = skip
    state[SKIPPED_STEPS] += skip
    excess = max(1, (state[GRAD_NORM] + 1e-6) / max_norm) if max_norm else 1
    state[GRAD_SCALE] = state[LOSS_SCALE] * excess
    if scaling is None:
        return
    if skip:
        state[CLEAN_STEPS] = 0
        state[OVERFLOWS] += 1
        if state[OVERFLOWS] >= scaling.hysteresis:
            state[LOSS_SCALE] = max(state[LOSS_SCALE] / 2, scaling.minimum)
    else:
        state[CLEAN_STEPS] += 1
        if state[CLEAN_STEPS] >= scaling.window:
            state[LOSS_SCALE] *= 2
            state[[CLEAN_STEPS, OVERFLOWS]] = 0
