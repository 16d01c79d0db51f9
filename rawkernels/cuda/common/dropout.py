"""A dropout site as the fields of `struct Dropout`."""

import functools
from typing import Any

from ..._records import Dropout

_OFF = (None, 0, 1.0, 0, *[0] * 8)


@functools.lru_cache(maxsize=64)
def _threshold_fields(threshold: int) -> tuple[int, ...]:
    return (threshold << 8) % 2**32, *(-(threshold >> bit & 1) % 2**32 for bit in range(24, 32))


def dropout_fields(dropout: Dropout | None) -> tuple[Any, ...]:
    if dropout is None:
        return _OFF
    return dropout.key, dropout.site, dropout.scale, *_threshold_fields(dropout.threshold)
