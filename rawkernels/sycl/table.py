"""Tensor tables in device memory, and the settings of an update, as table.hpp and update.hpp read them."""

import math
import struct
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._backend import Backend
from .._records import Array, Update
from .stream import tensor_bytes


class Table(NamedTuple):
    packed: bytes
    memory: Array
    tensors: int
    chunks: int
    has_counters: bool


def make_table(backend: Backend, rows: NDArray[Any], chunk_size: int) -> Table:
    starts = np.concatenate([[0], np.cumsum(-(-rows["size"] // chunk_size))]).astype(np.int64)
    chunks = int(starts[-1])
    contents = np.frombuffer(rows.tobytes() + starts.tobytes(), np.uint8)
    memory = backend.empty(contents.size + 2 * 4 * chunks, np.uint8)
    backend.upload(contents, memory[: contents.size])
    start = backend.address(memory)
    packed = struct.pack(
        "3Q3q", start, start + rows.nbytes, start + contents.size, len(rows), chunks, chunk_size
    )
    return Table(packed, memory, len(rows), chunks, bool(rows["step"].any()))


def update_bytes(update: Update) -> bytes:
    def beta(value: float) -> tuple[float, float, float]:
        return value, 1 - value, math.log(value) if value else -math.inf

    return b"".join(map(tensor_bytes, (update.lr_scale, update.grad_scale, update.skip))) + struct.pack(
        "2q10f",
        *(bool(update.bias_correction), update.step, *beta(update.beta1), *beta(update.beta2)),
        *(update.lr, update.eps, update.weight_decay, update.grad_factor),
    )
