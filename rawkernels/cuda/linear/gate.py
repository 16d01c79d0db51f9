"""Launches gate.cu."""

import functools

from ..._dtypes import DType
from ..._records import Activation, Array, Dropout, Extent
from ..._rounding import ceil_div
from ..block import Block
from ..common.dropout import dropout_fields
from ..compiler import variant
from ..kernel import ELEMENTS, Entry, vector_width
from .activation import ACTIVATIONS


def scratch_size(extent: Extent) -> int:
    """For the bare product, where the caller has no place for it."""
    return extent.tokens * extent.inner * extent.dtype.itemsize * ("gated" in extent.features)


@functools.cache
def _entry(name: str, dtype: DType, activation: Activation, vector: int, dropped: bool) -> Entry:
    source = variant(
        "gate", ELEMENT=ELEMENTS[dtype], ACTIVATION=ACTIVATIONS[activation], VECTOR=vector, DROPOUT=dropped
    )
    return Entry(source, 256, name)


def _launch(
    block: Block,
    name: str,
    activation: Activation,
    dropout: Dropout | None,
    half: Array,
    *arrays: Array | None,
) -> None:
    """`half` is any array with the shape of a gate."""
    rows, columns = half.shape
    vector = vector_width(columns)
    entry = _entry(name, half.dtype, activation, vector, dropout is not None)
    blocks = ceil_div(rows, 8) * ceil_div(columns, 32 * vector)
    block.launch(entry, blocks, *arrays, rows, columns, *dropout_fields(dropout))


def gate(
    block: Block, preactivation: Array, activation: Activation, dropout: Dropout | None, out: Array
) -> None:
    _launch(block, "gate", activation, dropout, out, preactivation, out)


def gate_backward(
    block: Block,
    dy: Array,
    preactivation: Array,
    activation: Activation,
    dropout: Dropout | None,
    out: Array,
    rebuilt: Array | None,
) -> None:
    """`rebuilt` may be `dy`."""
    _launch(block, "gate_backward", activation, dropout, dy, dy, preactivation, out, rebuilt)
