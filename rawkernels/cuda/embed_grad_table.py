"""Launches embed_grad_table.cu."""

from .._records import Array, Extent
from .block import Block
from .compiler import variant
from .kernel import ELEMENTS, Entry, ceil_div, vector_width

_SPAN = 32


def _edges_size(rows: int, columns: int) -> int:
    return ceil_div(rows, _SPAN) * 2 * columns * 4


def scratch_size(extent: Extent) -> int:
    """For three tables."""
    return 3 * _edges_size(extent.tokens, extent.hidden)


def embed_grad_table(block: Block, dtotal: Array, ids: Array, order: Array, dtable: Array) -> None:
    rows, columns = dtotal.shape
    vector, spans = min(vector_width(columns), 4), ceil_div(rows, _SPAN)
    source = variant("embed_grad_table", ELEMENT=ELEMENTS[dtotal.dtype], VECTOR=vector)
    arguments = ids, order, dtable.data.ptr, block.take(_edges_size(rows, columns)), rows, columns
    block.launch(Entry(source, 64, "sum_spans"), (spans, ceil_div(columns, 64 * vector)), dtotal, *arguments)
    if spans > 1:
        block.launch(
            Entry(source, 256, "join_spans"), (spans - 1, ceil_div(columns, 32 * vector)), *arguments
        )
