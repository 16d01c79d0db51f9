"""`multi_tensor_adam`, and the copy whose bandwidth is its limit."""

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

import rawkernels

from .. import inputs
from ..inputs import LEARNING_RATE, WEIGHT_DECAY
from ..worker import Bench, Loop
from .device import open_backend

BETAS, EPS = (0.9, 0.999), 1e-8
BYTES_PER_VALUE = 28  # the gradient is read; the weight and two moments are read and written


def expect_first_update(
    bench: Bench, before: NDArray[Any], gradient: NDArray[Any], after: NDArray[Any]
) -> None:
    """In AdamW's first step the corrected moments are the gradient and its square."""
    change = -LEARNING_RATE * (gradient / (np.abs(gradient) + EPS) + WEIGHT_DECAY * before)
    # Rounding a weight near 1 to fp32 costs about 3e-4 of so small a change.
    bench.expect_close("error from the formula", {"change": after - before}, {"change": change}, 2e-3)


def adam(bench: Bench, tensors: str) -> Loop:
    backend, sizes = open_backend(bench), inputs.adam_sizes(tensors, bench.smoke)
    gradient, weight = (inputs.normal((sum(sizes),), seed, "float32") for seed in (0, 1))
    cuts = np.cumsum(sizes)[:-1]
    lists = [[backend.asarray(part.copy()) for part in np.split(flat, cuts)] for flat in (gradient, weight)]
    lists += [[backend.zeros(size) for size in sizes] for _ in range(2)]
    noop, steps = backend.zeros(1, "int32"), itertools.count(1)

    def step() -> None:
        rawkernels.multi_tensor_adam(
            65536, noop, lists, LEARNING_RATE, *BETAS, EPS, next(steps), 1, 1, WEIGHT_DECAY
        )

    def check() -> None:
        after, m, v = (np.concatenate([backend.to_numpy(tensor) for tensor in part]) for part in lists[1:])
        expect_first_update(bench, weight, gradient, after)
        moments = {"m": (1 - BETAS[0]) * gradient, "v": (1 - BETAS[1]) * gradient**2}
        bench.expect_close("moments' error from the formula", {"m": m, "v": v}, moments, 1e-4)

    step()
    bench.check(check)
    return Loop(step, backend.synchronize, {"tb_per_second": BYTES_PER_VALUE * sum(sizes) / 1e12})


def copy(bench: Bench) -> Loop:
    """The driver's own device-to-device copy, of as many bytes as the update over BERT-base moves."""
    backend = open_backend(bench)
    size = sum(inputs.adam_sizes("bert", bench.smoke)) * BYTES_PER_VALUE // 8
    source, target = backend.asarray(np.random.default_rng(0).random(size, np.float32)), backend.empty(size)

    def step() -> None:
        if bench.smoke:
            np.copyto(target, source)
        else:
            target.data.copy_from_device_async(source.data, source.nbytes)

    return Loop(step, backend.synchronize, {"tb_per_second": 2 * source.nbytes / 1e12})
