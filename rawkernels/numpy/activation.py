"""GELU in both forms, SiLU, tanh and ReLU, alone or as a gate."""

import math

import numpy as np

from .._records import Activation, Dropout
from .add_norm import drop
from .arrays import Values, load, store

_LINEAR = math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR


def _gate(x: Values, activation: Activation) -> Values:
    """Φ(x), its tanh approximation, or σ(x): GELU and SiLU are x times this."""
    gate: Values
    if activation == "gelu_erf":
        from scipy.special import ndtr  # importing SciPy is slow, and few users need it

        gate = ndtr(x)
    elif activation == "silu":
        gate = 1 / (1 + np.exp(-x))
    else:
        gate = 0.5 + 0.5 * np.tanh(x * (_LINEAR + _CUBIC * x * x))
    return gate


def activate(x: Values, activation: Activation) -> Values:
    result: Values
    if activation == "relu":
        result = np.maximum(x, 0)
    elif activation == "tanh":
        result = np.tanh(x)
    else:
        result = x * _gate(x, activation)
    return result


def value_and_slope(x: Values, activation: Activation) -> tuple[Values, Values]:
    if activation == "relu":
        return np.maximum(x, 0), np.logical_not(x <= 0).astype(x.dtype)  # as PyTorch, at 0 and at NaN
    if activation == "tanh":
        value = np.tanh(x)
        return value, 1 - value * value
    gate = _gate(x, activation)
    if activation == "gelu_erf":
        gate_slope = np.exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))
    elif activation == "silu":
        gate_slope = gate * (1 - gate)
    else:
        gate_slope = gate * (1 - gate) * (2 * _LINEAR + 6 * _CUBIC * x * x)
    return x * gate, gate + x * gate_slope


def activation_backward(
    dy: Values,
    preactivation: Values,
    activation: Activation,
    out: Values,
    dbias: Values | None,
    accumulate: bool,
    rebuilt: Values | None = None,
) -> None:
    value, slope = value_and_slope(load(preactivation), activation)
    dpre = load(dy) * slope
    store(out, dpre)
    store(dbias, dpre.sum(axis=0), accumulate)
    store(rebuilt, value)


def gated(preactivation: Values, activation: Activation, dropout: Dropout | None) -> Values:
    gate, up = np.hsplit(preactivation, 2)
    return drop(activate(gate, activation) * up, dropout)


def gated_backward(dy: Values, preactivation: Values, activation: Activation) -> Values:
    gate, up = np.hsplit(preactivation, 2)
    value, slope = value_and_slope(gate, activation)
    return np.hstack([dy * up * slope, dy * value])
