import numpy as np
import pytest
from support.closeness import assert_same_bits
from support.conformance import TOLERANCES, conform, run

from rawkernels._dtypes import FLOAT32
from rawkernels._records import POOLING_MODES, Spans

LENGTHS, SKIPPED = [5, 0, 1, 70, 3, 2, 19], [2, 0, 0, 9, 3, 7, 1]  # two prompts leave nothing


@pytest.mark.parametrize(
    ("columns", "modes", "skips", "wide"),
    [
        (264, POOLING_MODES, True, True),
        (264, ("mean",), False, True),
        (21, ("weightedmean", "max"), False, False),
    ],
)
def test_pool(backend, dtype, columns, modes, skips, wide):
    def case(rig):
        offsets = rig.indices(np.cumsum([0, *LENGTHS]))
        spans = Spans(offsets, rig.indices(SKIPPED) if skips else None)
        shape, kind = (len(LENGTHS), len(modes) * columns), rig.wide if wide else rig.dtype
        x, dout = rig.normal(sum(LENGTHS), columns), rig.given(rig.random.standard_normal(shape), kind, 1)
        out = rig.output("out", *shape, dtype=kind, alignment=1, tolerance=TOLERANCES[kind])
        argmax = None
        if "max" in modes:
            argmax = rig.output("argmax", len(LENGTHS), columns, dtype=np.int32, tolerance=0)
        dx = rig.output("dx", *x.shape)
        with rig.operations() as ops:
            ops.pool(x, spans, modes, out, argmax)
            ops.pool_backward(dout, spans, modes, dx, argmax)

    results = conform(backend, dtype, case)
    assert not results["out"][1].any()
    if skips:
        assert not results["out"][4:6].any() and not results["dx"][:2].any()


def test_the_first_maximum_wins_and_nan_is_the_largest(backend):
    values = np.full((20, 4), -np.inf, np.float32)
    values[[3, 9, 11], 1] = -2
    values[[1, 7, 10, 15, 19], 2] = 5, np.nan, np.nan, np.nan, 9
    values[19, 3] = 1

    def case(rig):
        out, argmax = rig.output("out", 1, 4), rig.output("argmax", 1, 4, dtype=np.int32)
        x, spans = rig.given(values), Spans(rig.indices([0, 20]))
        with rig.operations() as ops:
            ops.pool(x, spans, ["max"], out, argmax)

    results = run(backend, FLOAT32, case)
    np.testing.assert_array_equal(results["out"], [[-np.inf, -2, np.nan, 1]])
    assert results["argmax"].tolist() == [[0, 3, 7, 19]]


@pytest.mark.parametrize(("rows", "columns", "kept"), [(1, 3, 3), (37, 384, 384), (6, 77, 21)])
def test_l2_normalize(backend, dtype, rows, columns, kept):
    def case(rig):
        values = rig.random.standard_normal((rows, columns))
        x, dout = (
            rig.given(values, alignment=1),
            rig.given(rig.random.standard_normal((rows, kept)), alignment=1),
        )
        out, dx = rig.output("out", rows, kept, alignment=1), rig.output("dx", rows, columns, alignment=1)
        added = rig.gradient("dx added", rows, columns, accumulate=True, narrow=True)
        both = rig.output("in place", rows, columns, start=values)
        with rig.operations() as ops:
            ops.l2_normalize(x, out, 20)
            ops.l2_normalize(both, both)
            ops.l2_normalize_backward(dout, x, dx, 20)
            ops.l2_normalize_backward(dout, x, added, accumulate=True)

    assert not conform(backend, dtype, case)["dx"][:, kept:].any()


def test_the_vector_of_an_empty_sequence_stays_zero(backend, dtype):
    def case(rig):
        zeros, out, dx = rig.given(np.zeros((2, 9))), rig.output("out", 2, 9), rig.output("dx", 2, 9)
        with rig.operations() as ops:
            ops.l2_normalize(zeros, out, 20)
            ops.l2_normalize_backward(zeros, zeros, dx, 20)

    for name, result in run(backend, dtype, case).items():
        assert_same_bits(name, result, np.zeros((2, 9), dtype))
