"""Checks on what users pass in. Each error names the argument, what came and what was expected."""

import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ._backend import Backend
from ._dtypes import FLOATS, DType, as_dtype
from ._host import as_host, detached
from ._records import Array

T = TypeVar("T")

#: What operations ask of an array's address.
ARRAY_ALIGNMENT = 16

# Scalars


def _python_scalar(value: object) -> object:
    return value.item() if isinstance(value, np.generic | np.ndarray) and value.ndim == 0 else value


def as_integer(name: str, value: object, minimum: int | None = None, maximum: int | None = None) -> int:
    """Any whole Python or NumPy number, such as 3 or 1e4, within the inclusive limits."""
    number = _python_scalar(value)
    if isinstance(number, bool) or not isinstance(number, numbers.Real) or number % 1 != 0:
        raise TypeError(f"{name}: got {value!r}, expected an integer")
    result = operator.index(math.trunc(number))
    if minimum is not None and result < minimum:
        raise ValueError(f"{name}: got {result}, expected at least {minimum}")
    if maximum is not None and result > maximum:
        raise ValueError(f"{name}: got {result}, expected at most {maximum}")
    return result


def as_number(
    name: str,
    value: object,
    minimum: float = -math.inf,
    maximum: float = math.inf,
    *,
    above: float = -math.inf,
    below: float = math.inf,
) -> float:
    """Any finite Python or NumPy number. `minimum` and `maximum` are inclusive; `above` and `below` not."""
    number = _python_scalar(value)
    if isinstance(number, bool) or not isinstance(number, numbers.Real):
        raise TypeError(f"{name}: got {value!r}, expected a number")
    result = float(number)
    if not (minimum <= result <= maximum and above < result < below):
        limits = {"at least": minimum, "above": above, "at most": maximum, "below": below}
        wanted = " and ".join(f"{words} {limit:g}" for words, limit in limits.items() if math.isfinite(limit))
        raise ValueError(f"{name}: got {result!r}, expected a finite number {wanted}".rstrip())
    return result


def as_flag(name: str, value: object) -> bool:
    """A bool, or the number 0 or 1."""
    number = _python_scalar(value)
    if not isinstance(number, numbers.Real) or number not in (0, 1):
        raise TypeError(f"{name}: got {value!r}, expected True or False")
    return bool(number)


def as_choice(name: str, value: object, choices: Sequence[T]) -> T:
    for choice in choices:
        if choice == value:
            return choice
    raise ValueError(f"{name}: got {value!r}, expected one of {', '.join(map(repr, choices))}")


def as_compute_dtype(backend: Backend, dtype: object) -> DType:
    """A floating-point type that `backend` computes in."""
    result = as_dtype(dtype)
    if result not in backend.dtypes:
        expected = ", ".join(known.name for known in backend.dtypes)
        raise ValueError(f"dtype: got {result}, expected one of {expected} on the {backend.name} back end")
    return result


# Arrays


def check_shape(name: str, array: Array, expected: Sequence[int | str]) -> None:
    """A string in `expected` names an axis of any size."""
    shape = tuple(array.shape)
    if len(shape) != len(expected) or any(
        size != wanted and not isinstance(wanted, str) for size, wanted in zip(shape, expected, strict=True)
    ):
        raise ValueError(f"{name}: got shape {list(shape)}, expected [{', '.join(map(str, expected))}]")


def check_dtype(name: str, array: Array, expected: DType) -> None:
    if array.dtype != expected:
        raise TypeError(f"{name}: got dtype {array.dtype}, expected {expected}")


def locate(backend: Backend, name: str, value: object) -> tuple[Array, bool]:
    """(The back end's array on the same memory, True), or else (a NumPy array, False). Nothing moves."""
    value = detached(value)
    array = backend.borrow(value)
    on_device = array is not None
    if not on_device:
        try:
            array = as_host(value)
        except ValueError:  # nested lists of uneven lengths
            raise ValueError(f"{name}: got rows of uneven lengths, expected a rectangular array") from None
    if array is None:
        where = getattr(value, "device", "another device")
        raise ValueError(f"{name}: got an array on {where}, expected one on {backend.spec} or on the host")
    if array.dtype.kind not in "biu" and array.dtype not in FLOATS:
        what = f"dtype {array.dtype}" if hasattr(value, "dtype") else f"a {type(value).__name__}"
        raise TypeError(f"{name}: got {what}, expected an array of real numbers")
    return array, on_device


def host_integers(backend: Backend, name: str, value: object, allow_bool: bool = False) -> NDArray[Any]:
    """An integer array on the host. One that is on the device is fetched, which waits for it."""
    array, on_device = locate(backend, name, value)
    if array.size and array.dtype.kind not in ("biu" if allow_bool else "iu"):
        raise TypeError(f"{name}: got dtype {array.dtype}, expected integers")
    host: NDArray[Any] = backend.to_numpy(array) if on_device else array
    return host if host.size else host.astype(np.int64)


def is_contiguous(backend: Backend, array: Array) -> bool:
    expected = array.dtype.itemsize
    for size, stride in zip(array.shape[::-1], backend.strides(array)[::-1], strict=True):
        if size > 1 and stride != expected:
            return bool(array.size == 0)
        expected *= size
    return True


def is_plain(backend: Backend, array: Array) -> bool:
    """Whether operations can take `array` as it is."""
    return backend.address(array) % ARRAY_ALIGNMENT == 0 and is_contiguous(backend, array)


def byte_range(backend: Backend, array: Array) -> tuple[int, int]:
    """The lowest address of an array that is not empty, and the one past its highest."""
    start = end = backend.address(array)
    for size, stride in zip(array.shape, backend.strides(array), strict=True):
        if stride < 0:
            start += (size - 1) * stride
        else:
            end += (size - 1) * stride
    return start, end + array.dtype.itemsize


def may_overlap(backend: Backend, first: Array, second: Array) -> bool:
    """Whether two arrays' address ranges meet. Interleaved arrays count as overlapping."""
    if not (first.size and second.size):
        return False
    (start, end), (other_start, other_end) = byte_range(backend, first), byte_range(backend, second)
    return start < other_end and other_start < end


def writable(backend: Backend, name: str, value: object) -> Array:
    """`value` as an array on the device that results can be written into, with any strides."""
    array = backend.borrow(detached(value))
    if array is None:
        where = f"an array on {value.device}" if hasattr(value, "device") else f"a {type(value).__name__}"
        raise TypeError(f"{name}: got {where}, expected an array on {backend.spec}")
    if isinstance(array, np.ndarray) and not array.flags.writeable:
        raise ValueError(f"{name}: got a read-only array, expected a writable one")
    strides = backend.strides(array)
    if array.size and any(size > 1 and not step for size, step in zip(array.shape, strides, strict=True)):
        raise ValueError(f"{name}: got a broadcast array, expected one whose elements do not share memory")
    return array
