"""Matrix products and their gradients."""

from .._fp8 import Fp8
from .._records import Activation, Attention, Dropout, HeadNorm, Norm
from .activation import activate, activation_backward, gated, gated_backward, value_and_slope
from .add_norm import add_norm, drop
from .arrays import Values, load, rounded, store
from .fp8 import decode_slopes, encode_slopes, load_operand, store_operand
from .heads import normalize_heads, turn


def _product(a: Values, b: Values, add: Values | None = None) -> Values:
    """a bᵀ + add, for factors that are loaded."""
    result: Values = a @ b.T
    if add is not None:
        result += load(add)
    return result


def _forward(x: Values, weight: Values, bias: Values | None) -> Values:
    return _product(load_operand(x), load_operand(weight), bias)


def _grad_input(dy: Values, weight: Values, add: Values | None = None) -> Values:
    return _product(load_operand(dy), load_operand(weight, transposed=True), add)


def linear(x: Values, weight: Values, bias: Values | None, out: Values) -> None:
    store(out, _forward(x, weight, bias))


def linear_activation(
    x: Values,
    weight: Values,
    bias: Values | None,
    activation: Activation,
    preactivation: Values | None,
    out: Values | Fp8,
) -> None:
    if isinstance(out, Fp8):
        values, slopes = value_and_slope(_forward(x, weight, bias), activation)
        store(preactivation, encode_slopes(slopes))
        store_operand(out, values)
        return
    values = rounded(_forward(x, weight, bias), out.dtype)  # as backward will see them
    store(preactivation, values)
    store(out, activate(values, activation))


def linear_gated(
    x: Values,
    weight: Values,
    bias: Values | None,
    activation: Activation,
    dropout: Dropout | None,
    preactivation: Values | None,
    out: Values,
) -> None:
    values = rounded(_forward(x, weight, bias), out.dtype)
    store(preactivation, values)
    store_operand(out, gated(values, activation, dropout))


def linear_rotary(
    x: Values,
    weight: Values,
    bias: Values | None,
    spec: Attention,
    qkv: Values,
    norm: HeadNorm | None = None,
    unnormed: Values | None = None,
) -> None:
    values = _forward(x, weight, bias)
    if norm is not None:
        values = rounded(values, qkv.dtype)
        normalize_heads(values, spec, norm, unnormed)
    turn(values, spec)
    store(qkv, values)


def linear_add_norm(
    x: Values,
    weight: Values,
    bias: Values | None,
    dropout: Dropout | None,
    residual: Values,
    total: Values,
    norm: Norm | None = None,
    out: Values | None = None,
    stats: Values | None = None,
) -> None:
    linear(x, weight, None, total)
    add_norm(
        total, bias=bias, dropout=dropout, residual=residual, total=total, norm=norm, out=out, stats=stats
    )


def linear_grad_input(dy: Values, weight: Values, out: Values, add: Values | None = None) -> None:
    store(out, _grad_input(dy, weight, add))


def linear_grad_weight(dy: Values, x: Values, dweight: Values, accumulate: bool) -> None:
    store(dweight, _product(load_operand(dy, transposed=True), load_operand(x, transposed=True)), accumulate)


def linear_grad_activation(
    dy: Values,
    weight: Values,
    preactivation: Values,
    activation: Activation,
    out: Values | Fp8,
    dbias: Values | None,
    accumulate: bool,
    rebuilt: Values | None = None,
) -> None:
    if isinstance(out, Fp8):
        gradient = _grad_input(dy, weight) * decode_slopes(preactivation)
        store_operand(out, gradient)
        store(dbias, gradient.sum(axis=0), accumulate)
        return
    activation_backward(_grad_input(dy, weight), preactivation, activation, out, dbias, accumulate, rebuilt)


def linear_grad_gated(
    dy: Values,
    weight: Values,
    preactivation: Values,
    activation: Activation,
    dropout: Dropout | None,
    out: Values,
    dbias: Values | None,
    accumulate: bool,
    rebuilt: Values | None = None,
) -> None:
    gradient = gated_backward(drop(_grad_input(dy, weight), dropout), load(preactivation), activation)
    store_operand(out, gradient)
    store(dbias, gradient.sum(axis=0), accumulate)
    if rebuilt is not None:
        store_operand(rebuilt, gated(load(preactivation), activation, dropout))


def column_sum(dy: Values, dbias: Values, accumulate: bool) -> None:
    store(dbias, load(dy).sum(axis=0), accumulate)
