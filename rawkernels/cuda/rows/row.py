"""How threads share a row, for the kernels that include row.cuh."""

import functools

from ..._dtypes import DType
from ..._records import Norm
from ..._rounding import ceil_div
from ..compiler import variant
from ..kernel import ELEMENTS, Entry, vector_width


def norm_constants(norm: Norm | None) -> dict[str, bool]:
    return {"CENTRED": norm is None or norm.centred, "SHIFT": norm is not None and norm.shift is not None}


@functools.cache
def row_kernel(
    source: str, dtype: DType, columns: int, per_thread: int, threads: int | None, **constants: object
) -> tuple[Entry, int]:
    """The kernel in which a thread holds about `per_thread` values, and the rows in each of its blocks.

    A block has at most `threads` threads, or one team; with None, teams of several warps are alone.
    """
    team = min(32 * ceil_div(columns, 32 * per_thread), 1024)
    if threads is None:
        threads = 128 if team == 32 else team
    teams = max(threads // team, 1)
    shape = {"COLUMNS": columns, "VECTOR": vector_width(columns), "TEAM": team, "TEAMS": teams}
    return Entry(variant(source, ELEMENT=ELEMENTS[dtype], **shape, **constants), team * teams), teams
