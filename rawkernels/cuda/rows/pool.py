"""Launches pool.cu."""

from collections.abc import Sequence

from ..._records import POOLING_MODES, Array, PoolingMode, Spans
from ..._rounding import ceil_div
from ..block import Block
from ..compiler import variant
from ..kernel import ELEMENTS, Entry, vector_width


def _launch_each_mode(
    block: Block,
    kernel: str,
    tokens: Array,
    spans: Spans,
    modes: Sequence[PoolingMode],
    vectors: Array,
    argmax: Array | None,
) -> None:
    columns, (sequences, width) = tokens.shape[1], vectors.shape
    vector = vector_width(columns)
    types = {"ELEMENT": ELEMENTS[tokens.dtype], "POOLED": ELEMENTS[vectors.dtype]}
    grid = sequences, ceil_div(columns, 32 * vector)
    for i, mode in enumerate(modes):
        entry = Entry(variant("pool", **types, VECTOR=vector, MODE=POOLING_MODES.index(mode)), 256, kernel)
        block.launch(entry, grid, tokens, *spans, vectors, argmax, columns, width, i * columns)


def pool(
    block: Block,
    x: Array,
    spans: Spans,
    modes: Sequence[PoolingMode],
    out: Array,
    argmax: Array | None = None,
) -> None:
    _launch_each_mode(block, "pool", x, spans, modes, out, argmax)


def pool_backward(
    block: Block,
    dout: Array,
    spans: Spans,
    modes: Sequence[PoolingMode],
    dx: Array,
    argmax: Array | None = None,
) -> None:
    _launch_each_mode(block, "pool_backward", dx, spans, modes, dout, argmax)
