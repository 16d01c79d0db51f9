"""Operations that write or multiply FP8. Codes are read back by the reference's `decode`."""

from typing import get_args

import ml_dtypes
import numpy as np
import pytest
from support.closeness import assert_close
from support.conformance import Rig, conform
from support.fp8 import blank, each_dtype, fetched, fp8_operations, needs_fp8

import rawkernels as rk
from rawkernels._dtypes import BFLOAT16, FLOAT32
from rawkernels._records import Activation, Attention
from rawkernels.numpy.activation import value_and_slope
from rawkernels.numpy.fp8 import decode_slopes, encode_slopes

HEAVY = [(300, 768, 3072), (300, 3072, 768), (1025, 384, 1536), (9000, 128, 512), (9001, 1024, 256)]
sizes = pytest.mark.parametrize(  # rows, inputs, outputs
    "size",
    [
        pytest.param(size, id="x".join(map(str, size)), marks=[pytest.mark.gpu] * (size in HEAVY))
        for size in [(1, 16, 32), (131, 144, 288), *HEAVY]
    ],
)


def operand(rig, values, gradient=False):
    matrix = blank(rig, values.shape, gradient, values=values)
    with fp8_operations(rig, *values.shape, values.shape[1]) as ops:
        ops.quantize([matrix])
    return matrix._replace(values=None)


def given(rig, rows, columns, gradient=False, scale=1.0):
    return operand(rig, rig.normal(rows, columns, scale=scale), gradient)


def with_certain_slopes(rig, rows, inputs, outputs):
    """Factors of an exact product, none of whose GELU's slopes lies near the middle of two bytes."""
    x = np.unique(np.linspace(-6, 6, 400).astype(ml_dtypes.float8_e4m3fn).astype(FLOAT32))
    slopes = value_and_slope(x, "gelu_erf")[1]
    certain = x[encode_slopes(slopes - 1e-3) == encode_slopes(slopes + 1e-3)]
    assert len(certain) > 40
    picks = np.eye(inputs)[rig.random.integers(0, inputs, outputs)]
    return operand(rig, rig.given(rig.random.choice(certain, (rows, inputs)))), operand(rig, rig.given(picks))


def conform_with_codes(backend, dtype, case):
    """`case` returns its `Fp8` results. A value near the middle of two codes may get either."""
    conform(backend, dtype, case)
    ours, reference = Rig(backend, dtype), Rig(rk.get_backend("numpy"), dtype, reference=True)
    for matrix, wanted in zip(case(ours), case(reference), strict=True):
        (actual, scale), (expected, expected_scale) = (
            fetched(backend, matrix),
            fetched(reference.backend, wanted),
        )
        assert scale == expected_scale
        step = np.abs(expected) / (4 if matrix.gradient else 8) + 0.02 * np.abs(expected).mean()
        assert (np.abs(actual - expected) <= 1.01 * step + 2e-3 * np.abs(expected).max()).all()
        assert np.abs(actual - expected).mean() <= 0.1 * step.mean()


def quantized(backend, values, **options):
    rig = Rig(backend, BFLOAT16)
    if "real_rows" in options:
        options["real_rows"] = rig.indices([options["real_rows"]])
    matrix = blank(rig, values.shape, values=rig.given(values), **options)
    with fp8_operations(rig, *values.shape, 16) as ops:
        ops.quantize([matrix])
    rig.results()
    return fetched(backend, matrix)


@pytest.mark.parametrize("gradient", [False, True])
@pytest.mark.parametrize("size", [1e-20, 1, 1e20])
@pytest.mark.parametrize("last_scale", [0, np.nan, 2.0**-40, 2.0**40])
def test_any_last_scale_gives_the_nearest_codes(backend, gradient, size, last_scale):
    needs_fp8(backend)
    values = (size * np.random.default_rng(0).standard_normal((150, 144))).astype(BFLOAT16).astype(FLOAT32)
    actual, scale = quantized(backend, values, gradient=gradient, scale=last_scale)
    kind, aim = (ml_dtypes.float8_e5m2, 2048) if gradient else (ml_dtypes.float8_e4m3fn, 64)
    assert aim <= np.abs(values).max() / scale < 2 * aim and np.frexp(scale)[0] == 0.5
    np.testing.assert_array_equal(actual, (values / scale).astype(kind).astype(FLOAT32) * scale)


@pytest.mark.parametrize(("largest", "scale"), [(0, 1), (15, 1 / 8), (16, 1), (448, 1), (480, 4)])
def test_a_scale_stays_while_it_suits(backend, largest, scale):
    needs_fp8(backend)
    values = np.zeros((300, 16))
    values[17, 3] = -largest
    actual, chosen = quantized(backend, values, scale=1)
    assert chosen == scale
    np.testing.assert_array_equal(actual, values)


def test_filler_sets_no_scale_and_stays_finite(backend):
    needs_fp8(backend)
    values = np.ones((20, 16))
    values[13:] = 1e9
    actual, scale = quantized(backend, values, real_rows=13)
    assert scale == 1 / 64 and (actual[:13] == 1).all() and np.isfinite(actual).all()


@pytest.mark.parametrize("gradient", [False, True])
@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_what_is_not_finite_stays_so(backend, gradient, value):
    needs_fp8(backend)
    values = np.ones((16, 16))
    values[5, 5] = value
    assert np.isnan(quantized(backend, values, gradient=gradient, scale=1 / 64)[0][5, 5])


@each_dtype
@sizes
def test_quantize_several(backend, dtype, size):
    def case(rig):
        shapes = size[:2], size[1:], (size[0], 16), size[:0:-1], (5, 32)
        forms = ["codes", "transposed"], ["codes"], ["transposed"]
        matrices = [
            blank(rig, shape, forms=forms[i % 3], values=rig.normal(*shape, scale=3**i))
            for i, shape in enumerate(shapes)
        ]
        with fp8_operations(rig, *size) as ops:
            ops.quantize(matrices)
        return matrices

    conform_with_codes(backend, dtype, case)


def test_the_reference_multiplies_the_rounded_values():
    rig = Rig(rk.get_backend("numpy"), FLOAT32)
    x, weight, dy = given(rig, 21, 32), given(rig, 48, 32), given(rig, 21, 48, gradient=True)
    y, dx, dweight = (np.empty(each.shape, FLOAT32) for each in (dy, x, weight))
    with rig.operations() as ops:
        ops.linear(x, weight, None, y)
        ops.linear_grad_input(dy, weight, dx)
        ops.linear_grad_weight(dy, x, dweight, False)
    x, weight, dy = (fetched(rig.backend, each)[0] for each in (x, weight, dy))
    for actual, expected in (y, x @ weight.T), (dx, dy @ weight), (dweight, dy.T @ x):
        assert_close("product", actual, expected, 1e-6)


@each_dtype
@sizes
def test_fp8_products(backend, dtype, size):
    rows, inputs, outputs = size

    def case(rig):
        x, weight = given(rig, rows, inputs), given(rig, outputs, inputs, scale=inputs**-0.5)
        dy, bias = given(rig, rows, outputs, gradient=True, scale=0.1), rig.normal(outputs)
        y, total, turned = (rig.output(name, rows, outputs) for name in ("y", "total", "turned"))
        dx, added = (rig.output(name, rows, inputs) for name in ("dx", "added"))
        with fp8_operations(rig, *size) as ops:
            ops.linear(x, weight, bias, y)
            ops.linear_add_norm(x, weight, bias, rig.dropout(0.1), rig.normal(rows, outputs), total)
            ops.linear_grad_input(dy, weight, dx)
            ops.linear_grad_input(dy, weight, added, rig.normal(rows, inputs))
            for accumulate, narrow in (False, False), (True, False), (False, True):
                name = f"dweight {accumulate} {narrow}"
                dweight = rig.gradient(name, outputs, inputs, accumulate=accumulate, narrow=narrow, size=0.1)
                ops.linear_grad_weight(dy, x, dweight, accumulate)
            head = 16 if outputs % 3 == 0 else outputs // 4
            spec = Attention(None, rows, outputs // head // 3, rotary=rig.rotary([rows], head))
            ops.linear_rotary(
                x, weight, bias, spec._replace(heads=2, group=2) if outputs % 3 else spec, turned
            )

    conform(backend, dtype, case)


@each_dtype
@sizes
def test_activations_write_fp8(backend, dtype, size):
    """A transpose alone is what backward makes again. Scales start unset, right and wrong."""
    rows, inputs, outputs = size

    def case(rig):
        x, weight = given(rig, rows, inputs), given(rig, outputs, inputs, scale=inputs**-0.5)
        dy, second = given(rig, rows, inputs, gradient=True), given(rig, inputs, outputs, scale=inputs**-0.5)
        out = blank(rig, (rows, outputs), real_rows=rig.indices([rows - rows // 3]))
        again = blank(rig, out.shape, scale=1 / 16, forms=["transposed"])
        dpre = blank(rig, out.shape, gradient=True, scale=2.0**-30)
        unused, slopes = (rig.opaque("slopes", rows, outputs, dtype=np.uint8) for _ in range(2))
        exact = with_certain_slopes(rig, *size)
        dbias = rig.gradient("dbias", outputs, accumulate=True, size=rows**0.5)
        with fp8_operations(rig, *size) as ops:
            ops.linear_activation(x, weight, rig.normal(outputs), "gelu_erf", unused, out)
            ops.linear_activation(*exact, None, "gelu_erf", slopes, blank(rig, out.shape))
            ops.linear_activation(x, weight, None, "gelu_erf", None, again)
            ops.linear_grad_activation(dy, second, slopes, "gelu_erf", dpre, dbias, True)
        return out, again, dpre

    conform_with_codes(backend, dtype, case)


@pytest.mark.parametrize("activation", get_args(Activation))
def test_a_byte_holds_any_slope(activation):
    slopes = value_and_slope(np.linspace(-30, 30, 6001), activation)[1]
    kept = decode_slopes(encode_slopes(slopes))
    assert np.abs(kept - slopes).max() < 0.0026 and kept[0] == 0


@each_dtype
@sizes
@pytest.mark.parametrize("biased", [False, True])
def test_gates_write_fp8(backend, dtype, size, biased):
    """Hopper's epilogue sums no bias. Scales start unset, right and wrong."""
    rows, inputs, outputs = size

    def case(rig):
        x, weight = given(rig, rows, inputs), given(rig, outputs, inputs, scale=inputs**-0.5)
        dy = given(rig, rows, inputs, gradient=True)
        second, kept = given(rig, inputs, outputs // 2, scale=inputs**-0.5), rig.normal(rows, outputs)
        out = blank(rig, (rows, outputs // 2), forms=["codes"], real_rows=rig.indices([rows - rows // 3]))
        again, rebuilt = (blank(rig, out.shape, scale=1 / 16, forms=["transposed"]) for _ in range(2))
        dpre, alone = (blank(rig, kept.shape, gradient=True, scale=2.0**power) for power in (-30, -10))
        pre = rig.output("pre", rows, outputs)
        dbias = rig.gradient("dbias", outputs, accumulate=True, size=rows**0.5) if biased else None
        with fp8_operations(rig, *size, gated=True) as ops:
            ops.linear_gated(x, weight, rig.normal(outputs), "silu", None, pre, out)
            ops.linear_gated(x, weight, None, "silu", None, None, again)
            ops.linear_grad_gated(dy, second, kept, "silu", None, dpre, dbias, True, rebuilt)
            ops.linear_grad_gated(dy, second, kept, "silu", None, alone, None, False)
        return out, again, dpre, rebuilt, alone

    conform_with_codes(backend, dtype, case)


@each_dtype
@sizes
def test_norms_write_fp8(backend, dtype, size):
    rows, columns, _ = size

    def case(rig):
        x, dout, residual = (rig.normal(rows, columns) for _ in range(3))
        norm, dropout = rig.norm(columns), rig.dropout(0.1)
        out = blank(rig, x.shape, values=rig.output("values", rows, columns), real_rows=rig.indices([rows]))
        rms = blank(rig, x.shape, scale=1 / 16, forms=["transposed"])
        dx, dropped = blank(rig, x.shape, gradient=True), blank(rig, x.shape, gradient=True, scale=2.0**-8)
        total, dtotal = (rig.output(name, rows, columns) for name in ("total", "dtotal"))
        stats = rig.output("stats", rows, 2, dtype=rig.wide)
        sums = {
            name: rig.gradient(name, columns, accumulate=True, size=rows**0.5)
            for name in ("dgain", "dshift", "dbias")
        }
        with fp8_operations(rig, rows, columns, 16) as ops:
            ops.add_norm(x, residual=residual, total=total, norm=norm, out=out, stats=stats)
            ops.add_norm(x, norm=norm._replace(shift=None, centred=False), out=rms)
            through = {"norm": norm, "total": total, "stats": stats, "dskip": residual, "dropout": dropout}
            ops.add_norm_backward(dout, **through, dtotal=dtotal, dx=dx, **sums, accumulate=True)
            ops.add_norm_backward(dout, dx=dropped)
        return out, rms, dx, dropped

    conform_with_codes(backend, dtype, case)
