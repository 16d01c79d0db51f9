"""What the tests of FP8 share."""

import pytest

from rawkernels._records import Extent

each_dtype = pytest.mark.parametrize("dtype", ["fp16", "bf16"], indirect=True)


def needs_fp8(backend):
    if not backend.fp8_dtypes:
        pytest.skip(f"The {backend.name} back end has no FP8 here")


def fp8_operations(rig, rows, hidden, inner, gated=False):
    needs_fp8(rig.backend)
    features = frozenset(["gated"] * gated)
    return rig.operations(Extent(rows, rows, 1, hidden, 1, inner, rig.dtype, 0, features, fp8=True))
