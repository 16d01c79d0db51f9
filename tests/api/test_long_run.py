"""Memory stays flat over many steps whose shapes vary."""

import gc
import os
import sys

import numpy as np
import psutil
import pytest
from support.tiny_bert import random_batch, tiny_bert

from rawkernels.model import Adam, Schedule, TrainStep

MIB = 2**20


def held(backend):
    backend.synchronize()
    gc.collect()
    now = {"objects": sys.getallocatedblocks(), "host": psutil.Process().memory_info().rss}
    if backend.name == "cuda":
        import cupy

        now["arrays"] = cupy.get_default_memory_pool().total_bytes()
        if "PYTEST_XDIST_WORKER" not in os.environ:  # this sees graphs too, but also other processes
            free, total = cupy.cuda.runtime.memGetInfo()
            now["device"] = total - free
    return now


def trainer(backend, dtype, rounds, length):
    """The step, and a function that takes `length` of them and returns the last loss."""
    bert = tiny_bert(backend, "mlm", dtype, num_hidden_layers=1)
    bert.reserve(8, 40, scored=320)
    bert._runner.workspace._capacity = 8  # fewer than the shapes, so graphs keep being dropped and recorded
    step = TrainStep(bert, Adam(bert.params, max_grad_norm=1.0, schedule=Schedule(10, 2 * rounds * length)))
    random = np.random.default_rng(0)
    batches = [random_batch("mlm", random.integers(5, 41, random.integers(1, 9)), i) for i in range(10)]
    batches += [random_batch("mlm", random.integers(12, 16, 3), i) for i in range(length - 10)]

    def one_round():
        for batch in batches:
            loss = step(*batch)
        return loss

    return step, one_round


def assert_flat(backend, dtype, rounds, length):
    step, one_round = trainer(backend, dtype, rounds, length)
    first = float(one_round())
    for _ in range(rounds // 5):  # every kernel, cache and ring of uploads is filled
        one_round()
    before, graphs = held(backend), step.graphs
    for _ in range(rounds):
        loss = one_round()
    growth = {name: amount - before[name] for name, amount in held(backend).items()}

    assert float(loss) < first
    assert step.graphs >= graphs + rounds
    # Small caches take up to 300 objects to fill.
    limits = {"objects": 300 + rounds * length // 2, "host": 8 * MIB, "arrays": 0, "device": 4 * MIB}
    assert all(growth[name] <= limits[name] for name in growth), growth


def test_a_short_run(backend):
    if backend.name == "cuda":
        pytest.skip("CUDA's ring of uploads takes longer than this to fill, so it has the long run")
    assert_flat(backend, "float32", rounds=5, length=60)


@pytest.mark.gpu
def test_ten_thousand_steps(backend):
    assert_flat(backend, backend.dtypes[-1], rounds=20, length=500)
