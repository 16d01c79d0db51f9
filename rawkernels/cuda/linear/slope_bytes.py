"""Launches slope_bytes.cu."""

import functools

from ..._dtypes import DType
from ..._records import Activation, Array
from ..._rounding import ceil_div
from ..block import Block
from ..compiler import variant
from ..kernel import ELEMENTS, Entry
from .activation import ACTIVATIONS


@functools.cache
def _entry(name: str, dtype: DType, activation: Activation) -> Entry:
    return Entry(
        variant("slope_bytes", ELEMENT=ELEMENTS[dtype], ACTIVATION=ACTIVATIONS[activation]), 256, name
    )


def through_slopes(
    block: Block, x: Array, slopes: Array | None, activation: Activation, forward: bool
) -> None:
    entry = _entry("activate_keeping_slopes" if forward else "apply_slopes", x.dtype, activation)
    block.launch(entry, ceil_div(x.size // 8, entry.threads), x, slopes, x.size // 8, moved=[x])
