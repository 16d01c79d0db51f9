"""Launches l2_normalize.cu."""

from ..._records import Array
from ..._rounding import ceil_div
from ..block import Block
from ..compiler import variant
from ..kernel import ELEMENTS, Entry


def _entry(name: str, x: Array) -> Entry:
    return Entry(variant("l2_normalize", ELEMENT=ELEMENTS[x.dtype]), 128, name)


def l2_normalize(block: Block, x: Array, out: Array, scale: float = 1.0) -> None:
    rows, columns = x.shape
    block.launch(_entry("l2_normalize", x), ceil_div(rows, 4), x, out, rows, columns, out.shape[1], scale)


def l2_normalize_backward(
    block: Block, dout: Array, x: Array, dx: Array, scale: float = 1.0, accumulate: bool = False
) -> None:
    rows, columns = x.shape
    entry = _entry("l2_normalize_backward", x)
    block.launch(entry, ceil_div(rows, 4), dout, x, dx, rows, columns, dout.shape[1], scale, accumulate)
