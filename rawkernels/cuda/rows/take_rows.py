"""Launches take_rows.cu."""

from ..._records import Array
from ..._rounding import ceil_div
from ..block import Block
from ..compiler import variant
from ..kernel import Entry

_WORDS = {1: "u8", 2: "u16", 4: "u32", 8: "u64", 16: "uint4"}


def take_rows(block: Block, x: Array, index: Array, out: Array) -> None:
    rows, row_bytes = out.shape[0], out.shape[1] * out.itemsize
    word = min(row_bytes & -row_bytes, 16)
    entry = Entry(variant("take_rows", WORD=_WORDS[word]), 128)
    read = min(x.nbytes, out.nbytes)
    block.launch(entry, ceil_div(rows, 4), x.data.ptr, index, out, rows, row_bytes // word, moved=[read])
