"""Products with a gate or rotary positions, and products and norms without biases."""

import numpy as np
import pytest
from support.conformance import conform, needs_features

from rawkernels._records import Attention, Extent, HeadNorm

gpu = pytest.mark.gpu
HEAVY = [(300, 768, 1152), (1025, 384, 1536), (9000, 128, 200)]
sizes = pytest.mark.parametrize(  # rows, inputs, outputs
    "size", [(7, 5, 3), (64, 64, 128), (131, 136, 264), *(pytest.param(s, marks=gpu) for s in HEAVY)], ids=str
)


@sizes
@pytest.mark.parametrize(
    ("activation", "biased", "dropout"),
    [("gelu_erf", False, 0), ("silu", False, 0), ("gelu_tanh", True, 0.1)],
)
def test_gated(backend, dtype, size, activation, biased, dropout):
    needs_features(backend, "gated", "silu", "no_bias")
    rows, hidden, inner = size

    def case(rig):
        x, weight = rig.normal(rows, hidden), rig.normal(2 * inner, hidden, scale=hidden**-0.5)
        product = x, weight, rig.normal(2 * inner) if biased else None, activation, rig.dropout(dropout)
        with rig.row_operations(rows, hidden, 2 * inner, ["gated"]) as ops:
            ops.linear_gated(*product, rig.output("pre", rows, 2 * inner), rig.output("out", rows, inner))
            ops.linear_gated(*product, None, rig.output("out without pre", rows, inner))

        down = rig.normal(hidden, inner, scale=hidden**-0.5)
        gradient = x, down, rig.normal(rows, 2 * inner), activation, rig.dropout(dropout)
        for name, rebuilt in (("d", rig.output("rebuilt", rows, inner)), ("d alone", None)):
            dbias = (
                rig.gradient(f"{name} bias", 2 * inner, accumulate=True, size=rows**0.5) if biased else None
            )
            with rig.row_operations(rows, hidden, 2 * inner, ["gated"]) as ops:
                ops.linear_grad_gated(*gradient, rig.output(name, rows, 2 * inner), dbias, True, rebuilt)

    conform(backend, dtype, case)


@pytest.mark.parametrize(
    ("rows", "hidden", "heads", "group", "head_size", "biased"),
    [
        (7, 5, 3, 1, 2, True),
        (131, 40, 4, 2, 20, False),
        (70, 128, 2, 1, 64, False),
        (33, 64, 2, 2, 128, True),
        pytest.param(2050, 768, 12, 1, 64, False, marks=gpu),
        pytest.param(9000, 384, 12, 1, 32, False, marks=gpu),
        pytest.param(2050, 1024, 16, 2, 128, False, marks=gpu),
    ],
)
@pytest.mark.parametrize("normed", [False, True])
def test_rotary(backend, dtype, rows, hidden, heads, group, head_size, biased, normed):
    features = frozenset(["rotary", "no_bias", *["head_norm"] * normed, *["grouped_heads"] * (group > 1)])
    needs_features(backend, *features)
    qk, columns = (heads + heads // group) * head_size, (heads + 2 * heads // group) * head_size

    def case(rig):
        lengths, widest = [rows - 2, 2], max(hidden, heads * head_size)
        extent = Extent(rows, 2, rows, widest, heads, 1, rig.dtype, head_size, features)
        offsets, rotary = rig.indices(np.cumsum([0, *lengths])), rig.rotary(lengths, head_size)
        spec = Attention(offsets, rows, heads, group=group, rotary=rotary)
        x, weight = rig.normal(rows, hidden), rig.normal(columns, hidden, scale=hidden**-0.5)
        product = x, weight, rig.normal(columns) if biased else None, spec
        norm = HeadNorm(*(rig.normal(head_size, mean=1, scale=0.3) for _ in "qk"), 0.1) if normed else None
        with rig.operations(extent) as ops:
            ops.linear_rotary(*product, rig.output("qkv", rows, columns), norm)
        if not normed:
            return
        dqkv = rig.output("dqkv", rows, columns, start=rig.random.standard_normal((rows, columns)))
        dgains = [rig.gradient(name, head_size, accumulate=biased, size=rows**0.5) for name in ("dq", "dk")]
        with rig.operations(extent) as ops:
            ops.linear_rotary(
                *product, rig.output("again", rows, columns), norm, rig.output("kept", rows, qk)
            )
            ops.head_norm_backward(dqkv, rig.normal(rows, qk), spec, norm, *dgains, biased)

    conform(backend, dtype, case)


@sizes
@pytest.mark.parametrize("activation", ["gelu_erf", "silu"])
def test_activations_without_a_bias(backend, dtype, size, activation):
    needs_features(backend, "no_bias", "silu")
    rows, inputs, outputs = size

    def case(rig):
        x, weight = rig.normal(rows, inputs), rig.normal(outputs, inputs, scale=inputs**-0.5)
        down, dy, given = (
            rig.normal(inputs, outputs, scale=inputs**-0.5),
            *(rig.normal(rows, outputs) for _ in "ab"),
        )
        pre, out, through, alone = (rig.output(n, rows, outputs) for n in ("pre", "out", "through", "alone"))
        with rig.row_operations(*size) as ops:
            ops.linear_activation(x, weight, None, activation, pre, out)
            ops.linear_grad_activation(x, down, given, activation, through, None, False)
            ops.activation_backward(dy, given, activation, alone, None, False)

    conform(backend, dtype, case)


@sizes
@pytest.mark.parametrize("centred", [True, False])
def test_norms_without_a_shift(backend, dtype, size, centred):
    needs_features(backend, "no_bias", *["rms_norm"] * (not centred))
    rows, inputs, columns = size

    def case(rig):
        def results(name):
            return rig.output(name, rows, columns), rig.output(f"{name} stats", rows, 2, dtype=rig.wide)

        norm = rig.norm(columns)._replace(shift=None, centred=centred)
        values = (0.5 + 2 * rig.random.standard_normal((rows, columns))).astype(rig.dtype).astype(float)
        total, (out, stats) = rig.given(values), results("alone")
        x, weight = rig.normal(rows, inputs), rig.normal(columns, inputs, scale=inputs**-0.5)
        ids, tables = rig.indices(rig.random.integers(rows, size=(3, rows))), (total,) * 3
        with rig.row_operations(*size) as ops:
            ops.add_norm(total, norm=norm, out=out, stats=stats)
            summed = rig.output("total", rows, columns)
            ops.linear_add_norm(x, weight, None, None, total, summed, norm, *results("after a product"))
            ops.embed(ids, tables, norm, None, None, *results("embedded"))

        mean = values.mean(axis=1, keepdims=True) * centred
        inverse = (((values - mean) ** 2).mean(axis=1, keepdims=True) + norm.eps) ** -0.5
        with rig.row_operations(rows, columns) as ops:
            ops.add_norm_backward(
                rig.normal(rows, columns, mean=0.5),
                norm=norm,
                total=total,
                stats=rig.given(np.hstack([mean, inverse]), rig.wide),
                dskip=rig.normal(rows, columns),
                dtotal=rig.output("dtotal", rows, columns),
                dgain=rig.gradient("dgain", columns, accumulate=False, size=rows**0.5),
            )

    conform(backend, dtype, case)
