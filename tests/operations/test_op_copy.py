import numpy as np
import pytest
from support.closeness import assert_same_bits
from support.conformance import run

from rawkernels._dtypes import FLOAT32

FLOATS = ["float32", "float16", "bfloat16", "float64"]
CONVERSIONS = [(a, b) for a in FLOATS for b in FLOATS] + [
    ("int32", "int32"),
    ("uint8", "uint8"),
    ("int64", "int32"),
    ("bool", "float32"),
    ("int32", "bfloat16"),
    ("float32", "int32"),
]
LAYOUTS = {
    "plain": lambda a: a[:3, :, :],
    "every second": lambda a: a[::2, :, :],
    "reversed": lambda a: a[2::-1, :, ::-1],
    "transposed": lambda a: a[:3].transpose(0, 2, 1),
}


@pytest.mark.parametrize(("source", "target"), CONVERSIONS)
@pytest.mark.parametrize(("size", "alignment"), [(4099, 16), (4099, 1), (1, 1)])
def test_copy_converts(backend, source, target, size, alignment):
    values = np.abs(40 * np.random.default_rng(0).standard_normal(size, np.float32)).astype(source)

    def case(rig):
        x, out = rig.given(values, source, alignment), rig.output("out", size, dtype=target)
        with rig.operations() as ops:
            ops.copy(x, out)

    assert_same_bits("out", run(backend, FLOAT32, case)["out"], values.astype(target))


@pytest.mark.parametrize("source", LAYOUTS)
@pytest.mark.parametrize("target", LAYOUTS)
def test_copy_follows_strides(backend, source, target):
    values = np.random.default_rng(0).standard_normal((6, 19, 19), np.float32)

    def case(rig):
        x, out = rig.given(values), rig.output("out", *values.shape, dtype="float16", start=7, alignment=2)
        with rig.operations() as ops:
            ops.copy(LAYOUTS[source](x), LAYOUTS[target](out))

    expected = np.full(values.shape, 7, np.float16)
    LAYOUTS[target](expected)[...] = LAYOUTS[source](values)
    assert_same_bits("out", run(backend, FLOAT32, case)["out"], expected)


@pytest.mark.parametrize(("size", "alignment"), [(1, 1), (1001, 1), (70001, 16)])
def test_zero(backend, dtype, size, alignment):
    def case(rig):
        with rig.operations() as ops:
            ops.zero(rig.output("out", size, alignment=alignment))

    assert_same_bits("out", run(backend, dtype, case)["out"], np.zeros(size, dtype))


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (9, 7), (300, 384)])
def test_take_rows(backend, dtype, rows, columns):
    random = np.random.default_rng(0)
    values, index = random.standard_normal((11, columns)).astype(dtype), random.integers(-3, 11, rows)

    def case(rig):
        x, where, out = rig.given(values), rig.indices(index), rig.output("out", rows, columns)
        with rig.operations() as ops:
            ops.take_rows(x, where, out)

    expected = np.stack([values[i] if i >= 0 else np.zeros(columns, dtype) for i in index])
    assert_same_bits("out", run(backend, dtype, case)["out"], expected)


@pytest.mark.parametrize("source", ["float32", "float16"])
@pytest.mark.parametrize("layout", ["plain", "transposed"])
def test_copy_scales_before_it_rounds(backend, dtype, source, layout):
    values = (1e-6 * np.random.default_rng(0).standard_normal((3, 19, 19))).astype(
        source
    )  # below fp16's normals

    def case(rig):
        x, factor, out = (
            rig.given(values, source),
            rig.given([2**16], FLOAT32, 4),
            rig.output("out", 3, 19, 19),
        )
        with rig.operations() as ops:
            ops.copy(x, LAYOUTS[layout](out), factor)

    expected = LAYOUTS[layout](values.astype(FLOAT32) * 2**16).astype(dtype, order="C")
    assert_same_bits("out", run(backend, dtype, case)["out"], expected)
