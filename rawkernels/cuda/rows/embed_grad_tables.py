"""Launches embed_grad_tables.cu."""

from collections.abc import Sequence

from ..._records import Array, Extent
from ..._rounding import ceil_div
from ..block import Block
from ..compiler import variant
from ..kernel import ELEMENTS, Entry, vector_width

_SPAN, _MOST_TABLES = 32, 3


def _edges_size(rows: int, columns: int) -> int:
    return _MOST_TABLES * ceil_div(rows, _SPAN) * 2 * columns * 4


def scratch_size(extent: Extent) -> int:
    return _edges_size(extent.tokens, extent.hidden)


def embed_grad_tables(
    block: Block, dtotal: Array, ids: Array, order: Array, dtables: Sequence[Array]
) -> None:
    (rows, columns), count = dtotal.shape, len(dtables)
    vector, spans = min(vector_width(columns), 4), ceil_div(rows, _SPAN)
    source = variant("embed_grad_tables", ELEMENT=ELEMENTS[dtotal.dtype], TABLES=count, VECTOR=vector)
    addresses = [dtable.data.ptr for dtable in dtables]  # a profile should not count them as moved whole
    addresses += [0] * (_MOST_TABLES - count)
    tables = ids, order, *addresses, block.take(_edges_size(rows, columns)), rows, columns
    # For profiles: a token has a word to itself, whose row is read and written, and shares the others.
    word_rows = 2 * 4 * columns * min(rows, dtables[0].shape[0])
    grid = spans, count * ceil_div(columns, 64 * vector)
    block.launch(Entry(source, 64, "sum_spans"), grid, dtotal, *tables, moved=[word_rows])
    if spans > 1:
        grid = spans - 1, count * ceil_div(columns, 32 * vector)
        block.launch(Entry(source, 256, "join_spans"), grid, *tables)
