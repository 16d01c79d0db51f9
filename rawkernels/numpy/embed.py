"""Three embedding tables with their LayerNorm, and their gradients."""

from collections.abc import Sequence

import numpy as np

from .._records import Dropout, Norm
from .add_norm import drop, normalize
from .arrays import Values, load, rounded, store


def embed(
    ids: Values,
    tables: tuple[Values, Values, Values],
    norm: Norm,
    dropout: Dropout | None,
    total: Values | None,
    out: Values,
    stats: Values | None,
) -> None:
    first, second, third = (load(table[index]) for table, index in zip(tables, ids, strict=True))
    values = rounded(first + second + third, out.dtype)
    store(total, values)
    store(out, drop(normalize(values, norm, stats), dropout))


def embed_grad_tables(dtotal: Values, ids: Values, order: Values, dtables: Sequence[Values]) -> None:
    for table_ids, table_order, dtable in zip(ids, order, dtables, strict=True):
        counted = table_order[table_ids[table_order] >= 0]
        if len(counted):
            rows, starts = np.unique(table_ids[counted], return_index=True)
            dtable[rows] += np.add.reduceat(load(dtotal[counted]), starts)
