"""Timing each kernel of some work, and the card's own limits to hold those times against."""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .._backend import Backend
from .._dtypes import DType
from .block import SHARED_WORKSPACE_SIZE, Block
from .compiler import variant
from .device import Device
from .kernel import Entry
from .timeline import Launch, Timeline

_DELAY = Entry(variant("delay"), 1)
_LONGEST_DELAY = 0.5  # seconds
_SIDE = 8192


class Limits(NamedTuple):
    flops: dict[DType, float]  # a second, by type
    bytes: float  # a second, read plus written


def time_kernels(device: Device, work: Callable[[], object]) -> list[Launch]:
    """The first call compiles, the second shows how long the host takes, and the third is timed."""
    host_seconds = 0.0
    for _ in range(3):
        timeline = Timeline()
        with Block(device, None) as block:
            block.launch(_DELAY, 1, int(1e9 * min(1.5 * host_seconds, _LONGEST_DELAY)))
            timeline.mark(block.stream)
        start = time.perf_counter()
        with device.observed(timeline=timeline):
            work()
        host_seconds = time.perf_counter() - start
        launches = timeline.launches()
    return launches


def measure_limits(backend: Backend, device: Device) -> Limits:
    noise = np.random.default_rng(0).standard_normal(_SIDE * 64, np.float32)  # zeros would run faster
    scratch = backend.empty(SHARED_WORKSPACE_SIZE, np.uint8)
    flops, rates = {}, []
    for dtype in backend.dtypes:
        x = backend.asarray(np.resize(noise.astype(dtype), (_SIDE, _SIDE)))
        out = backend.empty(x.shape, dtype)

        def work(x: object = x, out: object = out) -> None:
            with backend.operations(scratch) as ops:
                ops.copy(x, out)
                ops.linear(x, x, None, out)

        copy, product = time_kernels(device, work)
        flops[dtype] = product.flops / product.seconds
        rates.append(copy.bytes / copy.seconds)
    return Limits(flops, max(rates))
