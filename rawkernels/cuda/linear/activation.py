"""Launches activation.cu."""

import functools

from ..._dtypes import DType
from ..._records import Activation, Array, Extent
from ..._rounding import ceil_div
from ..block import Block
from ..compiler import variant
from ..kernel import ELEMENTS, Entry, vector_width

#: What activation.cuh calls them.
ACTIVATIONS = {
    None: "identity",
    "gelu_tanh": "gelu_tanh",
    "gelu_erf": "gelu_erf",
    "tanh": "plain_tanh",
    "relu": "relu",
    "silu": "silu",
}

_MOST_PARTIAL_ROWS = 128


@functools.cache
def _entry(name: str, dtype: DType, activation: Activation | None, vector: int) -> Entry:
    source = variant("activation", ELEMENT=ELEMENTS[dtype], ACTIVATION=ACTIVATIONS[activation], VECTOR=vector)
    return Entry(source, 256, name)


def scratch_size(extent: Extent) -> int:
    """For two sums of any width."""
    return 2 * 4 * max(3 * extent.hidden, extent.inner) * min(ceil_div(extent.tokens, 16), _MOST_PARTIAL_ROWS)


def bias_partial(block: Block, rows: int, columns: int, dbias: Array | None, accumulate: bool) -> int:
    """Where a slope's kernel leaves its column sums. They cost little, so it takes them even for no bias."""
    return block.take(4 * rows * columns) if dbias is None else block.partial_sums(rows, dbias, accumulate)


def activate(block: Block, preactivation: Array, activation: Activation, out: Array) -> None:
    vector = vector_width(preactivation.shape[1])
    entry = _entry("activation", preactivation.dtype, activation, vector)
    block.launch(entry, ceil_div(preactivation.size, 256 * vector), preactivation, out, preactivation.size)


def activation_backward(
    block: Block,
    dy: Array,
    preactivation: Array | None,
    activation: Activation | None,
    out: Array | None,
    dbias: Array | None,
    accumulate: bool,
    rebuilt: Array | None = None,
) -> None:
    rows, columns = dy.shape
    vector = vector_width(columns)
    across = ceil_div(columns, 32 * vector)
    down = min(
        ceil_div(rows, 16), ceil_div(12 * block.properties.multiprocessors, across), _MOST_PARTIAL_ROWS
    )
    entry = _entry("activation_backward", dy.dtype, activation, vector)
    partial = bias_partial(block, down, columns, dbias, accumulate)
    block.launch(entry, (across, down), dy, preactivation, out, rebuilt, partial, rows, columns)


def column_sum(block: Block, dy: Array, dbias: Array, accumulate: bool) -> None:
    activation_backward(block, dy, None, None, None, dbias, accumulate)
