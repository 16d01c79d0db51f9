import numpy as np
import pytest
from support.closeness import assert_same_bits
from support.conformance import conform

ACTIVATIONS = ["gelu_tanh", "gelu_erf", "tanh", "relu"]
LIGHT = [(1, 4, 4), (7, 5, 3), (17, 20, 60), (33, 77, 36), (64, 64, 256), (131, 136, 264)]
HEAVY = [
    (300, 768, 3072),
    (300, 3072, 768),
    (1025, 384, 1536),
    (128, 768, 2304),
    (9000, 128, 512),
    (70, 64, 30528),
]
SIZES = [
    pytest.param(size, id="x".join(map(str, size)), marks=[pytest.mark.gpu] * (size in HEAVY))
    for size in LIGHT + HEAVY
]
sizes = pytest.mark.parametrize("size", SIZES)  # rows, inputs, outputs


@sizes
def test_linear(backend, dtype, size):
    rows, inputs, outputs = size

    def case(rig):
        x, weight = rig.normal(rows, inputs), rig.normal(outputs, inputs, scale=inputs**-0.5)
        bias, plain, biased = (
            rig.normal(outputs),
            *(rig.output(n, rows, outputs) for n in ("plain", "biased")),
        )
        with rig.row_operations(*size) as ops:
            ops.linear(x, weight, None, plain)
            ops.linear(x, weight, bias, biased)

    conform(backend, dtype, case)


@sizes
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_linear_activation(backend, dtype, size, activation):
    rows, inputs, outputs = size

    def case(rig):
        x, weight = rig.normal(rows, inputs), rig.normal(outputs, inputs, scale=inputs**-0.5)
        bias = rig.normal(outputs)
        pre, out, alone = (rig.output(name, rows, outputs) for name in ("pre", "out", "out without pre"))
        with rig.row_operations(*size) as ops:
            ops.linear_activation(x, weight, bias, activation, pre, out)
            ops.linear_activation(x, weight, bias, activation, None, alone)

    conform(backend, dtype, case)


@sizes
@pytest.mark.parametrize("training", [False, True])
def test_linear_add_norm(backend, dtype, size, training):
    rows, inputs, outputs = size

    def case(rig):
        x, weight = rig.normal(rows, inputs), rig.normal(outputs, inputs, scale=inputs**-0.5)
        branch = x, weight, rig.normal(outputs), rig.dropout(0.1 * training), rig.normal(rows, outputs)
        total, out, alone = (rig.output(name, rows, outputs) for name in ("total", "out", "total alone"))
        stats = rig.output("stats", rows, 2, dtype=rig.wide) if training else None
        with rig.row_operations(*size) as ops:
            ops.linear_add_norm(*branch, total, rig.norm(outputs), out, stats)
            ops.linear_add_norm(*branch, alone)

    conform(backend, dtype, case)


@sizes
def test_linear_grad_input(backend, dtype, size):
    rows, inputs, outputs = size

    def case(rig):
        dy, weight = rig.normal(rows, outputs), rig.normal(outputs, inputs, scale=outputs**-0.5)
        add, plain, added = (
            rig.normal(rows, inputs),
            *(rig.output(n, rows, inputs) for n in ("plain", "added")),
        )
        with rig.row_operations(*size) as ops:
            ops.linear_grad_input(dy, weight, plain)
            ops.linear_grad_input(dy, weight, added, add)

    conform(backend, dtype, case)


@sizes
def test_weight_and_bias_gradients(backend, dtype, size):
    rows, inputs, outputs = size

    def case(rig):
        dy, x, calls = rig.normal(rows, outputs), rig.normal(rows, inputs), []
        for accumulate in (False, True):
            for narrow in (False, True):
                # A wide gradient of exact inputs is never rounded to 16 bits on the way.
                tolerance = 1e-4 if not narrow and dtype.itemsize == 2 else None
                options = {
                    "accumulate": accumulate,
                    "narrow": narrow,
                    "size": rows**0.5,
                    "tolerance": tolerance,
                }
                dweight = rig.gradient(f"dweight {accumulate=} {narrow=}", outputs, inputs, **options)
                dbias = rig.gradient(f"dbias {accumulate=} {narrow=}", outputs, **options)
                calls.append((dweight, dbias, accumulate))
        for dweight, dbias, accumulate in calls:
            with rig.row_operations(*size) as ops:
                ops.linear_grad_weight(dy, x, dweight, accumulate)
                ops.column_sum(dy, dbias, accumulate)

    conform(backend, dtype, case)


@sizes
@pytest.mark.parametrize(
    ("activation", "accumulate", "narrow", "rebuild"),
    [
        ("gelu_tanh", False, False, True),
        ("gelu_erf", True, True, True),
        ("gelu_erf", False, False, False),
        ("relu", True, False, True),
    ],
)
def test_linear_grad_activation(backend, dtype, size, activation, accumulate, narrow, rebuild):
    rows, hidden, inner = size

    def case(rig):
        dy, weight = rig.normal(rows, hidden), rig.normal(hidden, inner, scale=hidden**-0.5)
        pre, out = rig.normal(rows, inner, scale=1.5), rig.output("out", rows, inner)
        dbias = rig.gradient("dbias", inner, accumulate=accumulate, narrow=narrow, size=rows**0.5)
        rebuilt = rig.output("rebuilt", rows, inner) if rebuild else None
        with rig.row_operations(*size) as ops:
            ops.linear_grad_activation(dy, weight, pre, activation, out, dbias, accumulate, rebuilt)

    conform(backend, dtype, case)


@pytest.mark.parametrize(("rows", "columns"), [(1, 5), (37, 20), (260, 392)])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activation_backward(backend, dtype, rows, columns, activation):
    def case(rig):
        values, pre = rig.random.standard_normal((rows, columns)), rig.normal(rows, columns, scale=1.5)
        dy, both = rig.given(values), rig.output("out in place", rows, columns, start=values)
        out, rebuilt = rig.output("out", rows, columns), rig.output("rebuilt", rows, columns)
        dbias = rig.gradient("dbias", columns, accumulate=False, size=rows**0.5)
        added = rig.gradient("dbias added", columns, accumulate=True, narrow=True, size=rows**0.5)
        with rig.row_operations(rows, columns) as ops:
            ops.activation_backward(dy, pre, activation, out, dbias, False, rebuilt)
            ops.activation_backward(both, pre, activation, both, added, True)

    results = conform(backend, dtype, case)
    assert_same_bits("out in place", results["out in place"], results["out"])


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_stay_finite_far_from_zero(backend, dtype, activation):
    values = np.resize([0, 1e-6, -1e-6, 9, -9, 30, -30, 200, -200, 6e4, -6e4], (8, 64))

    def case(rig):
        pre, dy, identity = rig.given(values), rig.normal(8, 64), rig.given(np.eye(64))
        zeros, out, dpre = rig.given(np.zeros(64)), rig.output("out", 8, 64), rig.output("dpre", 8, 64)
        dbias = rig.gradient("dbias", 64, accumulate=False)
        with rig.row_operations(8, 64, 64) as ops:
            ops.linear_activation(pre, identity, zeros, activation, None, out)
            ops.linear_grad_activation(dy, identity, pre, activation, dpre, dbias, False)

    conform(backend, dtype, case)


def test_relu_at_zero_and_at_nan(backend, dtype):
    """A NaN must reach the loss, where an overflow is noticed."""
    preactivation = backend.asarray(np.array([[-2, -0.0, 0, 3, np.nan]]), dtype)
    dy = backend.asarray(np.full((1, 5), 5.0), dtype)
    out, rebuilt = backend.empty((1, 5), dtype), backend.empty((1, 5), dtype)
    with backend.operations(backend.empty(4096, np.uint8)) as ops:
        ops.activation_backward(dy, preactivation, "relu", out, backend.empty(5), False, rebuilt)
    np.testing.assert_array_equal(backend.to_numpy(rebuilt).astype(float), [[0, 0, 0, 3, np.nan]])
    np.testing.assert_array_equal(backend.to_numpy(out).astype(float), [[0, 0, 0, 5, 5]])
