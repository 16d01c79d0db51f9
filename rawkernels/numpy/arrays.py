"""Loading and storing, as kernels do: 16-bit values are widened, computed on, and rounded once."""

from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .._dtypes import FLOATS, DType, wide
from .._fp8 import Fp8

Values: TypeAlias = NDArray[Any]

_CHUNK = 2**16  # values of an update at a time, so that its temporaries stay in the cache


class Table(NamedTuple):
    """What `Backend.tensor_table` was given."""

    rows: Values
    copies: tuple[Fp8, ...]


def load(array: Values) -> Values:
    """`array` in its wide type. It may be the same memory, so it must not be written."""
    return array.astype(wide(array.dtype), copy=False)


def rounded(values: Values, dtype: DType) -> Values:
    """What a store in `dtype` and a load would give."""
    return load(values.astype(dtype, copy=False))


def store(out: Values | None, values: Values, accumulate: bool = False) -> None:
    if out is not None:
        out[...] = load(out) + values if accumulate else values


class _Memory:
    def __init__(self, address: int, size: int, owner: object) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "version": 3,
            "data": (address, False),
            "shape": (size,),
            "typestr": "|u1",
        }


def at_address(address: int, size: int, dtype: DType, owner: object = None) -> Values:
    if not size:
        return np.empty(0, dtype)
    return np.asarray(_Memory(address, size * dtype.itemsize, owner)).view(dtype)


def chunks(row: np.void, *fields: str) -> Iterator[dict[str, Values]]:
    """Those of `fields` that a `TENSOR_ROW` has, as views, a stretch at a time."""
    size, tensors = int(row["size"]), {}
    for field in fields:
        if row[field]:
            kind = "moment" if field in ("m", "v", "v_max") else field
            tensors[field] = at_address(int(row[field]), size, FLOATS[row[f"{kind}_type"]])
    for start in range(0, size, _CHUNK):
        yield {field: tensor[start : start + _CHUNK] for field, tensor in tensors.items()}
