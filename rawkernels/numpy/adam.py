"""Adam over a table of tensors, and the parts of it that LAMB shares."""

import numpy as np

from .._dtypes import FLOAT32
from .._records import Update
from .arrays import Table, Values, at_address, chunks, load, store
from .fp8 import quantize

FIELDS = "grad", "param", "m", "v", "v_max", "working"


def skipped(update: Update) -> bool:
    return update.skip is not None and any(update.skip.tobytes())


def learning_rate(update: Update) -> float:
    return update.lr * (1 if update.lr_scale is None else update.lr_scale.item())


def advance(row: np.void, update: Update) -> tuple[float, float]:
    """Count this update of `row`, and give the bias corrections of its two moments."""
    step = update.step
    if row["step"]:
        counter = at_address(int(row["step"]), 1, FLOAT32)
        counter += 1
        step = counter.item()
    return (1 - update.beta1**step, 1 - update.beta2**step) if update.bias_correction else (1, 1)


def gradient(chunk: dict[str, Values], update: Update) -> Values:
    divisor = 1 if update.grad_scale is None else update.grad_scale.item()
    result: Values = load(chunk["grad"]) * update.grad_factor / divisor
    return result


def update_moments(chunk: dict[str, Values], grad: Values, update: Update) -> tuple[Values, Values]:
    m = update.beta1 * load(chunk["m"]) + (1 - update.beta1) * grad
    v = update.beta2 * load(chunk["v"]) + (1 - update.beta2) * grad * grad
    store(chunk["m"], m)
    store(chunk["v"], v)
    if "v_max" in chunk:
        v = np.maximum(load(chunk["v_max"]), v)
        store(chunk["v_max"], v)
    return m, v


def store_parameter(chunk: dict[str, Values], values: Values) -> None:
    store(chunk["param"], values)
    store(chunk.get("working"), values)


def adam(table: Table, update: Update, decoupled: bool) -> None:
    lr, decay = learning_rate(update), update.weight_decay
    for row in () if skipped(update) else table.rows:
        correction1, correction2 = advance(row, update)
        for chunk in chunks(row, *FIELDS):
            param, grad = load(chunk["param"]), gradient(chunk, update)
            if decay and not decoupled:
                grad = grad + decay * param
            m, v = update_moments(chunk, grad, update)
            direction = (m / correction1) / (np.sqrt(v / correction2) + update.eps)
            if decay and decoupled:
                direction = direction + decay * param
            store_parameter(chunk, param - lr * direction)
    quantize(table.copies)
