"""Several threads and streams on one GPU, captures beside other work, and addresses that are used again."""

import threading
from concurrent.futures import ThreadPoolExecutor

import cupy
import numpy as np
import pytest
from cupy.cuda import runtime
from support.closeness import assert_same_bits

from rawkernels.cuda.profile import _DELAY
from rawkernels.cuda.stream import is_capturing
from rawkernels.model import LayerConfig, TransformerLayer

pytestmark = pytest.mark.gpu

X = np.random.default_rng(0).standard_normal((4, 200, 128)).astype(np.float16)
VALUES = np.arange(5000, dtype=np.float32)


def side_by_side(work, count=2):
    """The results of `work(i)`, each on a thread and a stream of its own."""
    start = threading.Barrier(count)

    def run(i):
        with cupy.cuda.Stream(non_blocking=True):
            start.wait(30)
            return work(i)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


def recorded_copy(cuda, while_capturing=lambda: None):
    """A recording that calls `while_capturing` between two copies, and the array that they fill."""
    x, middle, out = cuda.asarray(VALUES), cuda.zeros(VALUES.size), cuda.zeros(VALUES.size)

    def work():
        with cuda.operations() as ops:
            ops.copy(x, middle)
            if is_capturing(ops.stream):
                while_capturing()
            ops.copy(middle, out)

    return cuda.record(work), out


def test_two_threads_train_on_their_own_streams(cuda):
    def train(_):
        layer = TransformerLayer(LayerConfig(128, 2), cuda, "float16")
        for _ in range(20):
            layer.backward(layer.forward(X))
        return cuda.to_numpy(layer.grads["attn_qkvw"])

    alone = train(0)
    for gradient in side_by_side(train):
        assert_same_bits("gradient", gradient, alone)


def test_two_threads_share_the_ring_of_uploads(cuda):
    def upload(thread):
        host, outs = np.empty(300_001, np.int32), [cuda.empty(300_001, np.int32) for _ in range(20)]
        for i, out in enumerate(outs):
            host[:] = 100 * thread + i
            cuda.upload(host, out)
        return [np.unique(cuda.to_numpy(out)).tolist() for out in outs]

    assert side_by_side(upload) == [[[100 * thread + i] for i in range(20)] for thread in range(2)]


@pytest.mark.filterwarnings("error:A graph could not be recorded")
def test_other_threads_allocate_read_and_wait_during_a_capture(cuda):
    known = cuda.asarray(VALUES)
    with ThreadPoolExecutor(2) as pool:
        waits, seen = [], []

        def meanwhile():
            waits.append(pool.submit(cuda.synchronize))
            seen.append(pool.submit(cuda.to_numpy, known).result(30))
            seen.append(pool.submit(cupy.cuda.Memory, 1 << 20).result(30))  # past the pool
            with pytest.raises(TimeoutError):
                waits[0].result(0.05)

        replay, out = recorded_copy(cuda, meanwhile)
        replay()
        waits[0].result(30)
    assert_same_bits("read", seen[0], VALUES)
    assert_same_bits("out", cuda.to_numpy(out), VALUES)


def test_a_capture_that_another_library_spoils_is_made_again(cuda):
    captures = []

    def spoil_the_first():
        captures.append(1)
        if len(captures) == 1:
            with ThreadPoolExecutor(1) as pool:
                assert pool.submit(runtime.deviceSynchronize).exception(30)

    replay, out = recorded_copy(cuda, spoil_the_first)
    with pytest.warns(UserWarning, match="could not be recorded"):
        replay()
    for _ in range(3):
        assert_same_bits("out", cuda.to_numpy(out), VALUES)
        cuda.upload(np.zeros_like(VALUES), out)
        replay()
    assert len(captures) == 2


def test_an_error_in_a_capture_is_raised_and_ends_it(cuda):
    replay, _ = recorded_copy(cuda, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        replay()
    cuda.synchronize()
    replay, out = recorded_copy(cuda)
    replay()
    assert_same_bits("out", cuda.to_numpy(out), VALUES)


def test_a_recording_joins_the_callers_capture(cuda):
    with cupy.cuda.Stream(non_blocking=True) as stream:
        replay, out = recorded_copy(cuda)
        stream.begin_capture()
        try:
            replay()
        finally:
            graph = stream.end_capture()
        assert not cuda.to_numpy(out).any()
        graph.launch(stream)
        assert_same_bits("out", cuda.to_numpy(out), VALUES)


@pytest.mark.parametrize(
    "stream", [cupy.cuda.Stream, lambda: cupy.cuda.Stream.ptds], ids=["new", "per thread"]
)
def test_work_follows_another_threads(cuda, stream):
    x, middle, out = cuda.asarray(VALUES), cuda.zeros(VALUES.size), cuda.zeros(VALUES.size)

    def copy(source, target, earlier, delay):
        with stream():
            place = cuda.follow(earlier)
            with cuda.operations() as ops:
                ops.launch(_DELAY, 1, delay)
                ops.copy(source, target)
        return place

    cuda.synchronize()
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        place = first.submit(copy, x, middle, None, 100_000_000).result(60)
        second.submit(copy, middle, out, place, 0).result(60)
        cuda.synchronize()
    assert_same_bits("out", cuda.to_numpy(out), VALUES)


def test_an_address_that_is_used_again_for_another_shape(cuda):
    """Descriptions for the copy engine and cuBLASLt's plans outlive their arrays."""
    memory = cuda.empty(X.nbytes, np.uint8)

    def output(x):
        return cuda.to_numpy(TransformerLayer(LayerConfig(128, 2), cuda, "float16").forward(x))

    for values in X, X[:3, :150], -X:
        there = cuda.view(memory, 0, values.shape, values.dtype)
        cuda.upload(values, there)
        assert_same_bits("y", output(there), output(values))


def test_profiled_work_may_use_another_thread(cuda):
    def work():
        thread = threading.Thread(target=cuda.zeros, args=(4,), daemon=True)
        thread.start()
        thread.join(10)

    assert [launch.kernel for launch in cuda.time_kernels(work)] == ["memset"]
