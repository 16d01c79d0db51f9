"""Embeddings and their tables' gradients."""

from collections.abc import Sequence

from .._records import Array, Dropout, Norm
from .add_norm import norm_bytes
from .block import Block
from .stream import dropout_bytes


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
    rows = block.rows(*out.shape)
    values = ids, *tables, norm_bytes(norm), dropout_bytes(dropout), total, out, stats
    block.launch("embed.embed", rows.teams, rows.packed, *values, keep=(dropout, norm))


def embed_grad_tables(
    block: Block, dtotal: Array, ids: Array, order: Array, dtables: Sequence[Array]
) -> None:
    rows = block.rows(*dtotal.shape)
    for k, dtable in enumerate(dtables):
        values = dtotal, ids[k : k + 1], order[k : k + 1], dtable
        block.launch("embed.embed_grad_table", rows.teams, rows.packed, *values)
