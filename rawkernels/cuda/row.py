"""How threads share a row, for the kernels that include row.cuh."""

import functools

from .._dtypes import DType
from .compiler import variant
from .kernel import ELEMENTS, Entry, ceil_div, vector_width


@functools.cache
def row_kernel(
    source: str, dtype: DType, columns: int, per_thread: int, threads: int, **constants: object
) -> tuple[Entry, int]:
    """The kernel in which a thread holds about `per_thread` values, and the rows in each of its blocks.

    A block has at most `threads` threads, or one team; with 0, teams of several warps are alone.
    """
    team = min(32 * ceil_div(columns, 32 * per_thread), 1024)
    teams = max(threads // team, 1) if threads else 4 if team == 32 else 1
    shape = {"COLUMNS": columns, "VECTOR": vector_width(columns), "TEAM": team, "TEAMS": teams}
    return Entry(variant(source, ELEMENT=ELEMENTS[dtype], **shape, **constants), team * teams), teams
