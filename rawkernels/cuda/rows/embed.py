"""Launches embed.cu."""

from ..._records import Array, Dropout, Norm
from ..._rounding import ceil_div
from ..block import Block
from ..common.dropout import dropout_fields
from .add_norm import values_per_thread
from .row import norm_constants, row_kernel


def embed(
    block: Block,
    ids: Array,
    tables: tuple[Array, Array, Array],
    norm: Norm,
    dropout: Dropout | None,
    total: Array | None,
    out: Array,
    stats: Array | None,
) -> None:
    rows, columns = out.shape
    entry, teams = row_kernel(
        "embed",
        out.dtype,
        columns,
        values_per_thread(rows),
        None,
        DROPOUT=dropout is not None,
        **norm_constants(norm),
    )
    addresses = (table.data.ptr for table in tables)  # a profile should not count them as read whole
    arguments = ids, *addresses, *norm[:3], total, out, stats, rows, *dropout_fields(dropout)
    block.launch(entry, ceil_div(rows, teams), *arguments, moved=[out])
