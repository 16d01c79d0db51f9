"""What a back end provides beside its kernels."""

import copy
import gc
import pickle

import numpy as np
import pytest
import torch
from support.closeness import assert_same_bits

import rawkernels as rk
from rawkernels._dtypes import FLOAT32, as_dtype

VALUES = np.arange(24, dtype=np.float32).reshape(4, 6)


def test_a_back_end_is_found_again_by_its_spec(backend):
    assert isinstance(backend, rk.Backend)
    assert rk.get_backend(backend.spec) is backend and rk.get_backend(backend) is backend
    assert copy.deepcopy(backend) is backend and pickle.loads(pickle.dumps(backend)) is backend


@pytest.mark.parametrize("shape", [5, np.int64(5), (2, 3), [0, 4], ()])
def test_new_arrays(backend, dtype, shape):
    assert_same_bits("zeros", backend.to_numpy(backend.zeros(shape, dtype.name)), np.zeros(shape, dtype))
    array = backend.empty(shape, dtype)
    assert (array.shape, array.dtype) == (np.empty(shape).shape, dtype)
    assert backend.address(array) % 256 == 0 or not array.size


@pytest.mark.parametrize(
    ("shape", "dtype", "error", "message"),
    [
        (2**55, "uint8", MemoryError, "36,028,797,018,963,968 bytes"),
        ((2**32, 2**32), "uint8", MemoryError, "18,446,744,073,709,551,616 bytes"),
        ((-2, -2), "float32", ValueError, r"shape: got \[-2, -2\]"),
        (2.5, "float32", TypeError, "shape: got 2.5"),
        (2, "object", TypeError, "dtype: got object"),
        (2, "(", TypeError, r"dtype: got '\('"),
    ],
)
def test_impossible_arrays(backend, shape, dtype, error, message):
    for make in backend.empty, backend.zeros:
        with pytest.raises(error, match=message):
            make(shape, dtype)


def test_tensors_that_dlpack_would_misreport(backend):
    freed = torch.ones(4)[1:]
    freed.untyped_storage().resize_(0)
    for tensor, message in (freed, "no memory"), (torch.tensor([1j]).conj().imag, "resolve_neg"):
        with pytest.raises(ValueError, match=message):
            backend.asarray(tensor)


@pytest.mark.parametrize(
    "source",
    [
        VALUES,
        VALUES.tolist(),
        np.asfortranarray(VALUES, np.float64),
        torch.tensor(VALUES, requires_grad=True),
        torch.tensor(VALUES.T.copy()).bfloat16().T,
    ],
    ids=["numpy", "lists", "fortran", "torch", "torch bf16"],
)
def test_asarray_takes_any_host_array(backend, dtype, source):
    array = backend.asarray(source, dtype.name)
    assert backend.strides(array) == (6 * dtype.itemsize, dtype.itemsize)
    assert_same_bits("array", backend.to_numpy(array), VALUES.astype(dtype))


def test_device_arrays_are_copied_only_when_they_must_be(backend, dtype):
    array = backend.asarray(VALUES, dtype)
    assert backend.address(backend.asarray(array)) == backend.address(array)
    assert backend.strides(backend.borrow(array[:, ::2])) == (6 * dtype.itemsize, 2 * dtype.itemsize)
    assert backend.address(backend.borrow(array[1:])) == backend.address(array) + 6 * dtype.itemsize
    assert_same_bits("strided", backend.to_numpy(array[:, ::2]), VALUES[:, ::2].astype(dtype))
    assert_same_bits("converted", backend.to_numpy(backend.asarray(array[:, ::2], "fp32")), VALUES[:, ::2])
    assert backend.borrow([1.0]) is None


def test_to_numpy_copies(backend):
    array = backend.zeros(3)
    backend.to_numpy(array)[...] = 1
    assert not backend.to_numpy(array).any()


def test_views_and_wrapped_addresses_share_memory_and_keep_it_alive(backend, dtype):
    block = backend.zeros((2, 512), "uint8")
    view = backend.view(block, 256, (4, 6), dtype)
    wrapped = backend.wrap(backend.address(block) + 256, (24,), dtype, block)
    backend.upload(VALUES.astype(dtype), view)
    del block, view
    gc.collect()
    backend.zeros(1024, "uint8")
    assert_same_bits("wrapped", backend.to_numpy(wrapped), VALUES.astype(dtype).ravel())


@pytest.mark.parametrize("size", [1, 3, 1000, 1025, 1040, 16384, 16400, 300_001])
@pytest.mark.parametrize("kind", ["int32", "uint8"])
def test_upload_frees_the_host_array_at_once(backend, size, kind):
    host, outs = np.empty(size, kind), [backend.empty(size, kind) for _ in range(5)]
    for i, out in enumerate(outs):
        host[...] = np.arange(size) + i
        backend.upload(host, out)
    host[...] = 0
    for i, out in enumerate(outs):
        assert_same_bits("out", backend.to_numpy(out), (np.arange(size) + i).astype(kind))


def test_recorded_work_runs_only_when_replayed_and_sees_new_values(backend):
    x, out = backend.asarray(VALUES.copy()), backend.zeros(VALUES.shape, as_dtype("fp16"))

    def work():
        with backend.operations() as ops:
            ops.copy(x, out)

    replay = backend.record(work)
    assert not backend.to_numpy(out).any()
    for factor in (1, 2):
        backend.upload(VALUES * factor, x)
        replay()
        assert_same_bits("out", backend.to_numpy(out).astype(FLOAT32), VALUES * factor)


@pytest.mark.parametrize("source", ["a", [None], [1j]])
def test_asarray_refuses_what_is_no_real_number(backend, source):
    with pytest.raises(TypeError, match="real numbers"):
        backend.asarray(source)
