"""Launches finish_sums.cu."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..._records import Array
from ..._rounding import ceil_div
from ..compiler import variant
from ..kernel import Entry

_ENTRY = Entry(variant("finish_sums"), 512)
_SUMS_PER_LAUNCH, _COLUMNS_PER_BLOCK = 8, 16


class Sum(NamedTuple):
    """The fields of `struct Sum`."""

    partial: int = 0
    out: Array = None
    rows: int = 0
    columns: int = 0
    type: int = 0
    accumulate: bool = False


def finish_sums(launch: Callable[..., None], sums: Sequence[Sum], settled: bool) -> None:
    """`settled` says that the last kernel on the stream is one of ours, and wrote none of `sums`."""
    for first in range(0, len(sums), _SUMS_PER_LAUNCH):
        some = sums[first : first + _SUMS_PER_LAUNCH]
        fields = [field for one in some for field in one] + [*Sum()] * (_SUMS_PER_LAUNCH - len(some))
        blocks = sum(ceil_div(one.columns, _COLUMNS_PER_BLOCK) for one in some)
        early = settled and not any(one.accumulate for one in some)  # it would read `out` through L1
        launch(_ENTRY, blocks, *fields, early, moved=[4 * one.rows * one.columns for one in some])
