"""Arrays of more than 2³¹ values on the CPU. They run only with RAWKERNELS_TEST_HUGE=1.

Large arrays lie in temporary files, so 10 GB of memory and 25 GB of disk are enough.
"""

import os
import tempfile

import numpy as np
import pytest
from support.closeness import assert_close
from support.layer_reference import random_weights
from support.sycl_devices import open_sycl

import rawkernels as rk
from rawkernels._checks import as_allocation
from rawkernels._dtypes import BFLOAT16, FLOAT32
from rawkernels._records import Attention, Extent
from rawkernels.model import LayerConfig, TransformerLayer

pytestmark = [
    pytest.mark.skipif(not os.environ.get("RAWKERNELS_TEST_HUGE"), reason="needs RAWKERNELS_TEST_HUGE=1"),
    pytest.mark.timeout(3600),
]

LENGTH = 16
CONFIG = LayerConfig(8, 1, 8192, 0, 0)


def zeros_on_disk(shape, dtype):
    with tempfile.TemporaryFile() as file:
        return np.asarray(np.memmap(file, dtype, "w+", shape=shape))


def layer_and_batch(backend, dtype):
    """The inner activation of the last sequence lies wholly beyond 2³¹ values."""
    random, hidden = np.random.default_rng(0), CONFIG.hidden_size
    layer = TransformerLayer(CONFIG, backend, dtype)
    layer.load_state_dict(random_weights(CONFIG, dtype, random))
    x = np.empty((2**31 // (LENGTH * CONFIG.intermediate_size) + 1, LENGTH, hidden), dtype)
    x[:-1], x[-1] = random.standard_normal((2, LENGTH, hidden)).astype(dtype)
    return layer, x


def test_the_last_sequence_equals_that_sequence_alone(monkeypatch):
    cpu = open_sycl("cpu")
    empty = cpu.empty

    def on_disk_if_large(shape, dtype=FLOAT32):
        sizes, kind, size = as_allocation(shape, dtype)
        return (zeros_on_disk if size > 2**28 else empty)(sizes, kind)

    def results(x, dy):
        last = {"y": layer.forward(x)[-1:], "dx": layer.backward(dy)[-1:]}
        return {name: cpu.to_numpy(array) for name, array in {**last, **layer.grads}.items()}

    monkeypatch.setattr(cpu, "empty", on_disk_if_large)
    layer, x = layer_and_batch(cpu, BFLOAT16)
    dy = np.zeros_like(x)
    dy[-1] = x[0]  # so the parameters' gradients are the last sequence's too
    alone, together = results(x[-1:], dy[-1:]), results(x, dy)
    for name, expected in alone.items():
        assert_close(name, together[name], expected, 1e-2)


def test_products_in_the_devices_own_memory():
    """They take another way to oneMKL than those in files."""
    cpu = open_sycl("cpu")
    layer, x = layer_and_batch(cpu, FLOAT32)
    alone, together = (cpu.to_numpy(layer.eval().forward(batch)[-1:]) for batch in (x[-1:], x))
    assert_close("y", together, alone, 1e-5)


def test_attention():
    """Only the last sequence is named in the offsets, so the memory before it is never written."""
    cpu, hidden = open_sycl("cpu"), 64

    def last_sequence(tokens):
        qkv, dqkv = (np.zeros((tokens, 3 * hidden), BFLOAT16) for _ in range(2))
        out, dout = (np.zeros((tokens, hidden), BFLOAT16) for _ in range(2))
        lse, dbias = np.zeros((1, tokens), FLOAT32), np.zeros(3 * hidden, FLOAT32)
        for array in qkv, dout:
            array[-LENGTH:] = np.random.default_rng(0).standard_normal((LENGTH, array.shape[1]))
        spec = Attention(np.array([tokens - LENGTH, tokens], np.int32), LENGTH, 1)
        size = cpu.scratch_size(Extent(tokens, 1, LENGTH, hidden, 1, hidden, FLOAT32))
        with cpu.operations(zeros_on_disk((size,), np.uint8)) as ops:
            ops.attention(qkv, spec, out, lse, None)
            ops.attention_backward(dout, qkv, out, lse, None, spec, dqkv, dbias, False)
        return {"out": out[-LENGTH:], "dqkv": dqkv[-LENGTH:], "dbias": dbias}

    far = last_sequence(2**31 // (3 * hidden) + 2 * LENGTH)
    for name, expected in last_sequence(LENGTH).items():
        assert_close(name, far[name], expected, 1e-5)


@pytest.mark.parametrize("spec", ["sycl:cpu", "numpy"])
def test_adam(spec, monkeypatch):
    open_sycl("cpu")
    monkeypatch.setenv("RAWKERNELS_BACKEND", spec)
    g, p, m, v = (zeros_on_disk((2**31 + 8,), BFLOAT16) for _ in range(4))
    places = [0, 2**31 - 1, 2**31, -1]
    g[places] = p[places] = 1
    rk.multi_tensor_adam(65536, None, [[g], [p], [m], [v]], 0.1, 0.9, 0.999, 1e-8, 1, 1, 1, 0.0)
    assert p[places].astype(float).tolist() == [0.8984375] * 4
