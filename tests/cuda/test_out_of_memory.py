"""Running out of device memory is a MemoryError wherever it happens, and the device stays usable."""

import contextlib
import os
from types import SimpleNamespace

import cupy
import numpy as np
import pytest
from cuda.bindings import driver
from cupy.cuda import runtime
from support.closeness import assert_same_bits

from rawkernels.cuda import cublas, errors
from rawkernels.cuda.backend import CudaBackend
from rawkernels.cuda.device import open_device
from rawkernels.cuda.products import Product
from rawkernels.model import LayerConfig, TransformerLayer

FREE = "on cuda:0, where 1,000 of 9,000 bytes are free"


@pytest.fixture
def releases(monkeypatch):
    """A full GPU, and a list that grows each time CuPy's pool gives back its idle memory."""
    calls = []
    pool = SimpleNamespace(free_all_blocks=lambda: calls.append(1), get_limit=lambda: 0)
    monkeypatch.setattr(cupy, "get_default_memory_pool", lambda: pool)
    monkeypatch.setattr(runtime, "memGetInfo", lambda: (1000, 9000))
    monkeypatch.setattr(runtime, "getDevice", lambda: 0)
    return calls


def failing(*failures):
    """A function that raises each of them in turn, and then works."""
    waiting = list(failures)

    def work(*arguments):
        if waiting:
            raise waiting.pop(0)
        return "done"

    return work


def test_the_pools_idle_memory_is_tried_first(releases):
    full = runtime.CUDARuntimeError(2)
    assert errors.with_room("loading", failing()) == "done" and not releases
    assert errors.with_room("loading", failing(full)) == "done" and len(releases) == 1
    with pytest.raises(MemoryError, match=f"while loading {FREE}"):
        errors.with_room("loading", failing(full, full))


def test_other_errors_are_not_taken_for_it(releases):
    with pytest.raises(runtime.CUDARuntimeError, match="InvalidValue"):
        errors.with_room("loading", failing(runtime.CUDARuntimeError(1)))
    with pytest.raises(RuntimeError, match="CUDA_ERROR_INVALID_VALUE while launching"):
        errors.check(driver.CUresult.CUDA_ERROR_INVALID_VALUE, "launching")
    assert not releases


def test_the_drivers_status(releases):
    with pytest.raises(MemoryError, match=f"while launching {FREE}"):
        errors.check(driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY, "launching")


@pytest.mark.parametrize(
    ("status", "kind"), [("ALLOC_FAILED", MemoryError), ("INTERNAL_ERROR", RuntimeError)]
)
def test_cublaslts_statuses(releases, status, kind):
    error = cublas._failure(Exception(status), Product.parse("forward 1x2x3 float32"))
    assert type(error) is kind and str(error).endswith(f"the product forward 1x2x3 float32 {FREE}")


@pytest.mark.gpu
def test_cublaslt_names_its_status(cuda):
    assert errors.is_out_of_memory(cublas.lt.cuBLASLtError(3))  # CUBLAS_STATUS_ALLOC_FAILED


@contextlib.contextmanager
def full_card():
    cupy.get_default_memory_pool().free_all_blocks()
    held = []
    try:
        for bits in range(37, 15, -1):
            with contextlib.suppress(runtime.CUDARuntimeError):
                while True:
                    held.append(runtime.malloc(1 << bits))
        yield
    finally:
        for address in held:
            runtime.free(address)


@pytest.mark.gpu
@pytest.mark.skipif("PYTEST_XDIST_WORKER" in os.environ, reason="It would take the other workers' memory")
def test_a_card_that_was_full_works_again(cuda):
    backend, x = (
        CudaBackend(open_device(cuda._index)),
        np.random.default_rng(0).standard_normal((4, 200, 128)),
    )

    def prepare(backend):
        """The step needs no more arrays, but its kernels are not loaded and its graph is not made."""
        layer = TransformerLayer(LayerConfig(128, 2), backend, "float16")
        layer.eval()
        given, y = backend.asarray(x, "float16"), backend.empty(x.shape, "float16")
        layer.forward(given, out=y)
        backend.reload_kernels()
        return lambda: backend.to_numpy(layer.forward(given, out=y))

    step, out = prepare(backend), backend.asarray([1.0] * 1000, "float32")

    def clear():
        with backend.operations() as ops:
            ops.zero(out)

    replay = backend.record(clear)
    with full_card():
        with pytest.raises(MemoryError, match=r"Could not allocate 1,073,741,824 bytes on cuda:\d+, where"):
            backend.empty(1 << 30, np.uint8)
        for work in step, replay:
            with contextlib.suppress(MemoryError):  # the driver may have room in what it holds already
                work()
    replay()
    assert not backend.to_numpy(out).any()
    assert_same_bits("y", step(), prepare(backend)())
