"""Sharing memory and queues with dpnp, with other DLPack producers and among threads.

Work is queued here as on a GPU, so a missing dependency shows.
"""

import ctypes
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.closeness import assert_same_bits
from support.packages import needs
from support.sycl_devices import open_sycl

from rawkernels import _host
from rawkernels._checks import writable
from rawkernels._dtypes import BFLOAT16
from rawkernels.model import LayerConfig, TransformerLayer


@pytest.fixture
def queued():
    return open_sycl("cpu-as-gpu")


@pytest.fixture
def dpnp(queued):
    return needs("dpnp")


@pytest.fixture
def other_queue(queued):
    import dpctl

    return dpctl.SyclQueue(queued.stream.queue.sycl_context, queued.stream.queue.sycl_device)


class Foreign:
    """An array of a library that offers nothing but DLPack."""

    def __init__(self, array, type_code=None):
        self.array, self.type_code, self.streams = array, type_code, []
        self.__dlpack_device__ = array.__dlpack_device__

    def __dlpack__(self, **options):
        self.streams.append(options.get("stream"))
        capsule = self.array.__dlpack__(**options)
        if self.type_code is not None:
            name = _host._capsule_name(capsule)
            place = _host._capsule_pointer(capsule, name) + _host._TYPE_CODE_OFFSETS[name]
            ctypes.c_uint8.from_address(place).value = self.type_code
        return capsule


def test_results_mix_with_the_users_own_dpnp_work(dpnp):
    cpu = open_sycl("cpu")
    layer = TransformerLayer(LayerConfig(hidden_size=32, num_heads=2), backend=cpu, dtype="float32").eval()
    host = np.random.default_rng(0).standard_normal((2, 9, 32), np.float32)
    x = dpnp.asarray(host, device="cpu")
    assert cpu.asarray(x) is x
    assert_same_bits("y", (layer.forward(2 * x) + x).asnumpy(), cpu.to_numpy(layer.forward(2 * host)) + host)


@pytest.mark.parametrize("kind", ["device", "shared", "host"])
@pytest.mark.parametrize(
    "form", [lambda x: x, lambda x: x.get_array(), Foreign], ids=["dpnp", "usm", "dlpack"]
)
def test_a_view_on_another_queue_is_borrowed_as_it_is(queued, dpnp, other_queue, form, kind):
    host = np.arange(60, dtype=np.float32).reshape(6, 10)
    view = (2 * dpnp.asarray(host, sycl_queue=other_queue, usm_type=kind))[4:0:-2, 3::3]
    borrowed = queued.borrow(form(view))
    assert queued.address(borrowed) == view.get_array()._pointer
    assert_same_bits("values", queued.to_numpy(borrowed), 2 * host[4:0:-2, 3::3])
    writable(queued, "out", form(view))
    view.flags.writable = False
    with pytest.raises(ValueError, match="out: got a read-only array"):
        writable(queued, "out", form(view))


def test_a_dlpack_producer_is_told_the_queue_and_may_export_bfloat16(queued, dpnp):
    values = np.array([1.5, -3], BFLOAT16)
    foreign = Foreign(dpnp.asarray(values.view(np.uint16), device="cpu"), _host._BFLOAT)
    assert_same_bits("values", queued.to_numpy(foreign), values)
    assert foreign.streams == [queued.stream.queue]


def test_the_users_queue_waits_for_what_we_write(queued, dpnp, other_queue):
    theirs, slow = dpnp.ones(8, dtype="float32", sycl_queue=other_queue), queued.empty(2**25)
    theirs[:1].copy()  # compiles
    out = queued.borrow(theirs)
    with queued.operations() as ops:
        ops.zero(slow)
        ops.zero(out)
    assert not theirs.copy().asnumpy().any()


def test_queued_work_holds_its_arrays_until_it_is_waited_for(queued):
    array = queued.zeros(2**24)
    alive = weakref.ref(array.get_array())
    del array
    queued.synchronize()
    gc.collect(0)
    assert alive() is None


def test_threads_may_wait_while_others_submit(queued):
    def work(waits):
        array = queued.zeros(20_000)
        for _ in range(1500):
            with queued.operations() as ops:
                ops.zero(array)
            if waits:
                queued.synchronize()
        return queued.to_numpy(array).any()

    with ThreadPoolExecutor(3) as pool:
        assert not any(pool.map(work, range(3)))


def test_complex_arrays_are_refused(queued, dpnp):
    for array in np.ones(2, np.complex64), dpnp.asarray(np.ones(2, np.complex64), device="cpu"):
        with pytest.raises(TypeError, match="array: got dtype complex64"):
            queued.asarray(array, "float32")


def test_lack_of_memory_names_the_devices_limits_and_what_to_lower(queued):
    layer = TransformerLayer(LayerConfig(8, 1, 2**18), backend=queued, dtype="float32")
    with pytest.raises(MemoryError, match=r"allocate [\d,]+ bytes .* in one array.*lower the batch size"):
        layer.forward(np.zeros((2**14, 16, 8), np.float32))
