"""The kernels, launch shapes and ordering that GPUs get, run on the CPU device.

RAWKERNELS_TEST_BACKENDS=sycl:cpu-as-gpu runs every other test in the same way.
"""

import numpy as np
import pytest
from support.closeness import assert_close, assert_same_bits
from support.layer_reference import random_weights
from support.sycl_devices import open_sycl
from support.tiny_bert import flat, random_batch, tiny_bert

import rawkernels as rk
from rawkernels._dtypes import FLOAT32
from rawkernels.model import Adam, Lamb, LayerConfig, TrainStep, TransformerLayer


@pytest.fixture
def both():
    return open_sycl("cpu-as-gpu"), rk.get_backend("numpy")


@pytest.mark.parametrize(("head", "kind"), [("mlm", Adam), ("classify", Lamb)])
def test_training_follows_the_reference(both, head, kind):
    def train(backend):
        bert = tiny_bert(backend, head)
        step = TrainStep(bert, kind(bert.params, lr=1e-3, eps=1e-6, weight_decay=0.1, max_grad_norm=1.0))
        losses = [step(*random_batch(head, (140, 1, 33), seed)) for seed in range(4)]
        return np.array([float(loss) for loss in losses]), flat(bert.state_dict())

    for name, actual, expected in zip(("losses", "weights"), *map(train, both), strict=True):
        assert_close(name, actual, expected, 1e-5)


@pytest.mark.parametrize(("hidden", "heads", "length"), [(36, 3, 70), (400, 1, 19)])
def test_a_masked_layer_in_the_least_local_memory(both, monkeypatch, hidden, heads, length):
    """Intel GPUs have 64 KB or more. Tiles of the wide head then lie in scratch."""
    stream = both[0].stream
    monkeypatch.setattr(stream, "shapes", stream.shapes._replace(local_bytes=2**16))
    config = LayerConfig(hidden_size=hidden, num_heads=heads, intermediate_size=50, causal=True)
    random = np.random.default_rng(0)
    weights, mask = random_weights(config, FLOAT32, random), random.random((3, 1, length, length)) < 0.7
    x, dy = random.standard_normal((2, 3, length, hidden), np.float32)

    def run(backend):
        layer = TransformerLayer(config, backend=backend, dtype="float32", seed=0).train()
        layer.load_state_dict(weights)
        results = {"y": layer.forward(x, mask), "dx": layer.backward(dy), **layer.grads}
        return {name: backend.to_numpy(array) for name, array in results.items()}

    actual, expected = map(run, both)
    for name in expected:
        assert_close(name, actual[name], expected[name], 1e-5)


def test_float64_input_on_a_device_without_it(both, monkeypatch):
    from rawkernels.sycl import arrays

    monkeypatch.setattr(arrays, "has_float64", lambda device: False)
    values = np.array([1 / 3, -2.5e-3, 1e300, -1e-300, -np.inf, 0])
    array = both[0].asarray(values)
    assert (array.dtype, array.bits.dtype, float(array[0])) == (np.float64, np.uint64, 1 / 3)
    with np.errstate(over="ignore"):
        assert_same_bits(
            "narrowed", both[0].to_numpy(both[0].asarray(array, FLOAT32)), values.astype(FLOAT32)
        )
