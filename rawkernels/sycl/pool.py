"""One vector from a span of each sequence's tokens."""

from collections.abc import Sequence

from .._records import POOLING_MODES, Array, PoolingMode, Spans
from .block import Block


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
    for i, mode in enumerate(modes):
        code = POOLING_MODES.index(mode)
        block.launch(kernel, sequences, tokens, columns, *spans, code, vectors, width, i * columns, argmax)


def pool(
    block: Block,
    x: Array,
    spans: Spans,
    modes: Sequence[PoolingMode],
    out: Array,
    argmax: Array | None = None,
) -> None:
    _launch_each_mode(block, "pool.pool", x, spans, modes, out, argmax)


def pool_backward(
    block: Block,
    dout: Array,
    spans: Spans,
    modes: Sequence[PoolingMode],
    dx: Array,
    argmax: Array | None = None,
) -> None:
    _launch_each_mode(block, "pool.pool_backward", dx, spans, modes, dout, argmax)
