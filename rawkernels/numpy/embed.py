"""Three embedding tables with their LayerNorm, and a table's gradient."""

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


def embed_grad_table(dtotal: Values, ids: Values, order: Values, dtable: Values) -> None:
    order = order[ids[order] >= 0]
    if len(order):
        rows, starts = np.unique(ids[order], return_index=True)
        dtable[rows] += np.add.reduceat(load(dtotal[order]), starts)
