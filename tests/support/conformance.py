"""Runs one case on a back end, and on the NumPy reference in float64, and compares the outputs.

Every array lies between guard bytes, at the weakest alignment allowed. Guards, outputs and scratch start
as NaN, so a stray read, a stray write and a missing write all show.
"""

import math

import numpy as np
import pytest

import rawkernels as rk
from rawkernels._dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, FLOATS, wide
from rawkernels._records import Dropout, Extent, Norm, Rotary, dropout_key
from support.closeness import assert_close, assert_same_bits

TOLERANCES = {FLOAT64: 1e-12, FLOAT32: 1e-5, FLOAT16: 1.5e-3, BFLOAT16: 1e-2}
GUARD = 4096
POISON = 0xFF  # NaN in every floating-point type


def needs_features(backend, *features):
    if missing := set(features) - backend.features:
        pytest.skip(f"The {backend.name} back end has no kernels for {', '.join(sorted(missing))}")


class Rig:
    """The arrays of one run. A reference run rounds its inputs in the same way, and stores them wide."""

    def __init__(self, backend, dtype, reference=False):
        self.backend, self.dtype, self.wide, self.reference = backend, dtype, wide(dtype), reference
        self.random = np.random.default_rng(0)
        self.blocks = []  # (name, all its bytes, their first contents, the part that may change)
        self.outputs = {}  # name: (array, tolerance, floor)

    def _place(self, name, values, shape, dtype, alignment, writable):
        if self.reference and dtype in FLOATS:
            dtype = FLOAT64
        start, size = GUARD + max(alignment, dtype.itemsize), math.prod(shape) * dtype.itemsize
        host = np.full(start + size + GUARD, POISON, np.uint8)
        if values is not None:
            host[start : start + size] = values.astype(dtype).reshape(-1).view(np.uint8)
        block = self.backend.empty(host.size, np.uint8)
        self.backend.upload(host, block)
        self.blocks.append((name, block, host, slice(start, start + size * writable)))
        return self.backend.view(block, start, shape, dtype)

    def given(self, values, dtype=None, alignment=16):
        """An input, which must not change."""
        values = np.asarray(values).astype(self.dtype if dtype is None else dtype)
        return self._place(f"an input {values.shape}", values, values.shape, values.dtype, alignment, False)

    def normal(self, *shape, scale=1.0, mean=0.0, dtype=None):
        return self.given(mean + scale * self.random.standard_normal(shape, np.float32), dtype)

    def indices(self, values, alignment=16):
        return self.given(values, np.int32, alignment)

    def output(self, name, *shape, dtype=None, start=None, alignment=16, tolerance=None, floor=0.0):
        """An array that is compared. Its tolerance is that of the coarser of its type and the run's."""
        dtype = self.dtype if dtype is None else np.dtype(dtype)
        start = None if start is None else np.broadcast_to(start, shape).astype(dtype)
        array = self._place(name, start, shape, dtype, alignment, True)
        if tolerance is None:
            tolerance = max(TOLERANCES[self.dtype], TOLERANCES.get(dtype, 0))
        self.outputs[name] = array, tolerance, floor
        return array

    def gradient(self, name, *shape, accumulate, narrow=False, size=1.0, tolerance=None):
        """A parameter gradient of typical `size`, which starts as something if it is to be added to."""
        start = size * self.random.standard_normal(shape, np.float32) if accumulate else None
        dtype = self.dtype if narrow else self.wide
        return self.output(name, *shape, dtype=dtype, start=start, tolerance=tolerance, floor=size / 2)

    def opaque(self, name, *shape, dtype, alignment=16):
        """An array whose contents are the back end's own affair."""
        return self._place(name, None, shape, np.dtype(dtype), alignment, True)

    def dropout(self, probability, site=4):
        key = self.given(dropout_key(seed=3, step=7), np.uint32)
        return Dropout(probability, key, site) if probability else None

    def norm(self, columns, eps=1e-5):
        return Norm(self.normal(columns, mean=1, scale=0.3), self.normal(columns, scale=0.3), eps)

    def rotary(self, lengths, head_size):
        """Positions do not start at 0, and reach angles that need all of float32."""
        positions = np.concatenate([np.arange(length) + 1000 * i for i, length in enumerate(lengths)])
        frequencies = 1e4 ** -(np.arange(0, head_size, 2) / head_size)
        return Rotary(self.indices(positions), self.given(frequencies, FLOAT32))

    def row_operations(self, rows, hidden, inner=1, features=()):
        return self.operations(Extent(rows, rows, 1, hidden, 1, inner, self.dtype, 0, frozenset(features)))

    def operations(self, extent=None):
        if extent is None:
            return self.backend.operations()
        size = self.backend.scratch_size(extent)
        return self.backend.operations(self.opaque("scratch", size, dtype=np.uint8, alignment=256))

    def results(self):
        """The outputs on the host, once nothing else is seen to have changed."""
        for name, block, before, part in self.blocks:
            after = self.backend.to_numpy(block)
            for side in (slice(0, part.start), slice(part.stop, None)):
                changed = np.flatnonzero(after[side] != before[side]) + side.start - part.start
                assert not changed.size, (
                    f"{name}: {changed.size} bytes from {changed[0]} to {changed[-1]} were written,"
                    f" but only the first {part.stop - part.start} may be"
                )
        return {name: self.backend.to_numpy(array) for name, (array, *_) in self.outputs.items()}


def run(backend, dtype, case):
    rig = Rig(backend, dtype)
    case(rig)
    return rig.results()


def conform(backend, dtype, case, repeats=True):
    """Check `case(rig)` against the reference, and that it gives the same bits again. Returns its outputs."""
    __tracebackhide__ = True
    rig, reference = Rig(backend, dtype), Rig(rk.get_backend("numpy"), dtype, reference=True)
    case(rig)
    actual = rig.results()
    case(reference)
    faults = []
    for name, expected in reference.results().items():
        try:
            assert_close(name, actual[name], expected, *rig.outputs[name][1:])
        except AssertionError as fault:
            faults.append(str(fault))
    if faults:
        raise AssertionError("\n".join(faults))
    if repeats and backend.name != "numpy":
        for name, again in run(backend, dtype, case).items():
            assert_same_bits(f"{name} on a second run", again, actual[name])
    return actual
