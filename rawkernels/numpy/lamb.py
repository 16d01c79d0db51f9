"""LAMB: Adam's direction, rescaled for each tensor by the ratio of its norm to the direction's."""

import math

import numpy as np

from .._records import Update
from .adam import FIELDS, advance, gradient, learning_rate, skipped, store_parameter, update_moments
from .arrays import Table, Values, chunks, load
from .fp8 import quantize
from .grad_norm import sum_of_squares


def lamb(
    table: Table, update: Update, eps_inside_sqrt: bool, limits: tuple[float, float], coefficients: Values
) -> None:
    for index, row in enumerate(() if skipped(update) else table.rows):
        correction1, correction2 = advance(row, update)
        parts, directions = list(chunks(row, *FIELDS)), []
        for chunk in parts:
            m, v = update_moments(chunk, gradient(chunk, update), update)
            root = np.sqrt(v + update.eps) if eps_inside_sqrt else np.sqrt(v) + update.eps
            directions.append(m / root + update.weight_decay * load(chunk["param"]))

        param_norm = math.sqrt(sum(sum_of_squares(chunk["param"]) for chunk in parts))
        direction_norm = math.sqrt(sum(map(sum_of_squares, directions)))
        trust = (
            min(max(param_norm / direction_norm, limits[0]), limits[1])
            if param_norm and direction_norm
            else 1
        )
        coefficients[index] = trust
        step_size = learning_rate(update) * math.sqrt(correction2) / correction1 * trust
        for chunk, direction in zip(parts, directions, strict=True):
            store_parameter(chunk, load(chunk["param"]) - step_size * direction)
    quantize(table.copies)
