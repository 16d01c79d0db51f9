"""Conditions to test under: threads, little memory, odd layouts, and memory that shows stray accesses."""

import copy
import math
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st

from rawkernels._dtypes import FLOAT32, as_dtype
from rawkernels.model._core.planner import ALIGNMENT, Plan
from support.conformance import POISON, Rig

both_copies = pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))], ids=["deepcopy", "pickle"]
)


def seeded(examples):
    """The same examples in every run. A failing one is shown as it is, since shrinking it takes minutes."""
    return settings(
        max_examples=examples,
        deadline=None,
        derandomize=True,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=[HealthCheck.too_slow],
    )


def own_stream(backend):
    """On CUDA, a new stream that is not ordered with any other."""
    if backend.name != "cuda":
        return nullcontext()
    import cupy

    return cupy.cuda.Stream(non_blocking=True)


def together(backend, *works):
    """Each function's result, from a thread and a stream of its own. The threads change often."""

    def run(work):
        with own_stream(backend):
            return work()

    backend.synchronize()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(len(works)) as pool:
            return list(pool.map(run, works))
    finally:
        sys.setswitchinterval(interval)
        backend.synchronize()


@contextmanager
def at_most(backend, limit):
    """An array of more bytes is asked of the back end as one so large that it really fails."""

    def limited(make):
        def call(shape, dtype="float32"):
            size = math.prod(np.atleast_1d(shape).tolist()) * as_dtype(dtype).itemsize
            return make(2**55, "uint8") if size > limit else make(shape, dtype)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in "empty", "zeros":
            patch.setattr(backend, name, limited(getattr(backend, name)))
        yield


@contextmanager
def poisoned(backend):
    """Every new array starts as NaN: the workspace, the results and all stand-ins."""
    make = backend.empty

    def empty(shape, dtype="float32"):
        array = make(shape, dtype)
        if size := array.size * array.dtype.itemsize:
            backend.upload(np.full(size, POISON, np.uint8).view(array.dtype), array)
        return array

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend, "empty", empty)
        yield


def _late_gradients(operations):
    @contextmanager
    def late(scratch=None):
        with operations(scratch) as ops, pytest.MonkeyPatch.context() as patch:
            calls = []
            patch.setattr(ops, "linear_grad_weight", lambda *call: calls.append(call))
            yield ops
            patch.undo()
            for call in calls:
                ops.linear_grad_weight(*call)

    return late


@contextmanager
def guarded(backend):
    """Every buffer of a plan has NaN bytes of its own, between guards that are checked at the end.

    No two share bytes then, so results that differ from the planned ones show a wrong lifetime.
    NumPy also leaves weight gradients to the end of their block, as CUDA does only with large ones.
    """
    rig = Rig(backend, FLOAT32)

    def bind(plan, backend, memory):
        return {
            b.name: rig.opaque(b.name, *b.shape, dtype=b.dtype, alignment=ALIGNMENT) for b in plan.buffers
        }

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Plan, "bind", bind)
        if backend.name == "numpy":
            patch.setattr(backend, "operations", _late_gradients(backend.operations))
        yield
    assert rig.blocks
    rig.results()


LAYOUTS = st.sampled_from(["plain", "offset", "reversed", "transposed", "every second"])


def laid_out(place, values, layout):
    """`values` in that layout, in an array that `place(values, alignment)` puts between guards."""
    if layout == "reversed":
        return place(values[::-1], 16)[::-1]
    if layout == "transposed":
        return place(values.T, 16).transpose()
    if layout == "every second":
        return place(values.repeat(2, axis=-1), 16)[..., ::2]
    return place(values, 16 if layout == "plain" else 1)
