"""What the tests of FP8 share."""

import numpy as np
import pytest

from rawkernels._dtypes import FLOAT32
from rawkernels._fp8 import Fp8, transposed_shape
from rawkernels._records import Extent
from rawkernels.numpy.fp8 import E4M3, E5M2, decode

each_dtype = pytest.mark.parametrize("dtype", ["fp16", "bf16"], indirect=True)


def needs_fp8(backend):
    if not backend.fp8_dtypes:
        pytest.skip(f"The {backend.name} back end has no FP8 here")


def fp8_operations(rig, rows, hidden, inner, gated=False):
    needs_fp8(rig.backend)
    features = frozenset(["gated"] * gated)
    return rig.operations(Extent(rows, rows, 1, hidden, 1, inner, rig.dtype, 0, features, fp8=True))


def blank(rig, shape, gradient=False, scale=0.0, forms=("codes", "transposed"), **fields):
    shapes = {"codes": shape, "transposed": transposed_shape(*shape)}
    arrays = {form: rig.opaque(form, *shapes[form], dtype=np.uint8) for form in forms}
    place = rig.opaque("scale", 1, dtype=FLOAT32)
    rig.backend.upload(np.array([scale], place.dtype), place)
    return Fp8(shape, rig.dtype, gradient, place, **arrays, **fields)


def fetched(backend, matrix):
    """Its values, which both forms must agree on, and its scale."""
    arrays = {name: getattr(matrix, name) for name in ("scale", "codes", "transposed")}
    host = matrix._replace(**{name: a if a is None else backend.to_numpy(a) for name, a in arrays.items()})
    forms = [] if host.codes is None else [decode(host)]
    if host.transposed is not None:
        forms.append(decode(host, transposed=True).T)
        filled = decode(host._replace(shape=host.transposed.shape[::-1]), transposed=True)[
            :, matrix.shape[0] :
        ]
        assert (filled == 0).all() if matrix.gradient else np.isfinite(filled).all() or np.isnan(host.scale)
    np.testing.assert_array_equal(forms[0], forms[-1])
    return forms[0], host.scale.item()


def nearest(values, scale, gradient=False):
    """What their codes should stand for."""
    form = E5M2 if gradient else E4M3
    return (
        np.clip(values.astype(FLOAT32) / scale, -form.most, form.most).astype(form.dtype).astype(FLOAT32)
        * scale
    )
