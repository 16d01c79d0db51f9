"""Updates that write their matrices' FP8 copies, against the same updates without them."""

import numpy as np
import pytest
from support.conformance import Rig
from support.fp8 import blank, each_dtype, fetched, nearest, needs_fp8

from rawkernels._dtypes import FLOAT32
from rawkernels._records import Update
from rawkernels._tables import table_rows

SHAPES = [(16, 16), (37,), (48, 144), (9, 500), (400, 272), (64, 256)]
LAST_SCALES = {
    0: 0.0,
    2: 2.0**-5,
    4: 2.0**-20,
    5: 4.0,
}  # of the copies: unset, right, too small and too large


def updated(backend, dtype, rule, skip, with_copies):
    rig = Rig(backend, dtype)

    def tensors(name, kind, start):
        return [
            rig.output(f"{name} {i}", *shape, dtype=kind, start=start(shape))
            for i, shape in enumerate(SHAPES)
        ]

    weights = {shape: rig.random.standard_normal(shape, FLOAT32) for shape in SHAPES}
    working = tensors("working", dtype, weights.get)
    rows = table_rows(
        backend,
        grad=[rig.normal(*shape, dtype=FLOAT32) for shape in SHAPES],
        param=tensors("param", FLOAT32, weights.get),
        m=tensors("m", FLOAT32, rig.random.standard_normal),
        v=tensors("v", FLOAT32, np.ones),
        working=working,
    )
    copies = {i: blank(rig, SHAPES[i], scale=scale, values=working[i]) for i, scale in LAST_SCALES.items()}
    table = backend.tensor_table(rows, copies if with_copies else None)
    update = Update(0.3, 0.8, 0.95, 1e-3, 0.1, step=3, skip=rig.indices([skip]))
    with rig.operations() as ops:
        if rule == "adam":
            ops.adam(table, update, True)
        else:
            ops.lamb(table, update, False, (0.01, 10.0), rig.opaque("ratios", len(SHAPES), dtype=FLOAT32))
    return rig.results(), copies


@each_dtype
@pytest.mark.parametrize("rule", ["adam", "lamb"])
@pytest.mark.parametrize("skip", [0, 1])
def test_an_update_writes_the_copies(backend, dtype, rule, skip):
    needs_fp8(backend)
    (actual, copies), (expected, _) = (updated(backend, dtype, rule, skip, each) for each in (True, False))
    for name, values in expected.items():
        np.testing.assert_array_equal(actual[name], values, name)
    for i, copy in copies.items():
        working, (values, scale) = actual[f"working {i}"], fetched(backend, copy)
        assert scale == LAST_SCALES[i] if i == 2 else 64 <= float(np.abs(working).max()) / scale < 128
        np.testing.assert_array_equal(values, nearest(working, scale))
