"""Checks on what users pass in. Each error names the argument, what came and what was expected."""

import math
import numbers
import operator
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ._backend import Backend
from ._dtypes import DType, as_dtype, is_real
from ._host import as_host, detached
from ._records import Array

T = TypeVar("T")

#: What operations ask of an array's address.
ARRAY_ALIGNMENT = 16

_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
_MOST_BYTES = 2**60  # more would overflow some allocator's own arithmetic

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
    """Any Python or NumPy number that is finite in float32, in which kernels take it.

    `minimum` and `maximum` are inclusive; `above` and `below` not.
    """
    number = _python_scalar(value)
    if isinstance(number, bool) or not isinstance(number, numbers.Real):
        raise TypeError(f"{name}: got {value!r}, expected a number")
    if _LARGEST_FLOAT32 < abs(number) < math.inf:  # type: ignore[operator]
        raise ValueError(f"{name}: got {value!r}, expected a number that float32 can hold")
    result = float(number)
    if not (minimum <= result <= maximum and above < result < below):
        limits = {"at least": minimum, "above": above, "at most": maximum, "below": below}
        wanted = " and ".join(f"{words} {limit:g}" for words, limit in limits.items() if math.isfinite(limit))
        raise ValueError(f"{name}: got {result!r}, expected a finite number {wanted}".rstrip())
    return result


def as_flag(name: str, value: object) -> bool:
    """A bool, or the number 0 or 1."""
    if isinstance(value, bool):
        return value
    number = _python_scalar(value)
    if not isinstance(number, numbers.Real) or number not in (0, 1):
        raise TypeError(f"{name}: got {value!r}, expected True or False")
    return bool(number)


def as_choice(name: str, value: object, choices: Sequence[T]) -> T:
    for choice in choices:
        if choice == value:
            return choice
    raise ValueError(f"{name}: got {value!r}, expected one of {', '.join(map(repr, choices))}")


def check_hook(name: str, value: object) -> None:
    if value is not None and not callable(value):
        raise TypeError(f"{name}: got {value!r}, expected a function")


def as_compute_dtype(backend: Backend, dtype: object) -> DType:
    """A floating-point type that `backend` computes in."""
    result = as_dtype(dtype)
    if result not in backend.dtypes:
        expected = ", ".join(known.name for known in backend.dtypes)
        raise ValueError(f"dtype: got {result}, expected one of {expected} on the {backend.name} back end")
    return result


def as_allocation(shape: Any, dtype: object) -> tuple[tuple[int, ...], DType, int]:
    """The arguments of `Backend.empty` as sizes and a type, and the bytes that they take."""
    try:
        sizes = tuple(
            map(operator.index, shape if isinstance(shape, Sequence) or np.ndim(shape) else [shape])
        )
    except TypeError:
        raise TypeError(f"shape: got {shape!r}, expected an integer or a sequence of them") from None
    if sizes and min(sizes) < 0:
        raise ValueError(f"shape: got {list(sizes)}, expected no negative size")
    kind = as_dtype(dtype)
    if not is_real(kind):
        raise TypeError(f"dtype: got {kind}, expected a type of real numbers")
    size = math.prod(sizes) * kind.itemsize
    if size > _MOST_BYTES:
        raise MemoryError(f"Could not allocate {size:,} bytes, which no device has")
    return sizes, kind, size


# Arrays


def _fits(shape: tuple[int, ...], expected: Sequence[int | str]) -> bool:
    return len(shape) == len(expected) and all(
        size == wanted or isinstance(wanted, str) for size, wanted in zip(shape, expected, strict=True)
    )


def check_shape(name: str, array: Array, expected: Sequence[int | str]) -> None:
    """A string in `expected` names an axis of any size."""
    shape = tuple(array.shape)
    if shape != expected and not _fits(shape, expected):
        raise ValueError(f"{name}: got shape {list(shape)}, expected [{', '.join(map(str, expected))}]")


def check_dtype(name: str, array: Array, expected: DType) -> None:
    if array.dtype != expected:
        raise TypeError(f"{name}: got dtype {array.dtype}, expected {expected}")


def check_aligned(backend: Backend, name: str, array: Array) -> None:
    """A kernel that loads an element from between two others' places takes the device down."""
    if isinstance(array, np.ndarray):
        aligned = array.flags.aligned
    else:
        aligned = math.gcd(backend.address(array), *backend.strides(array)) % array.dtype.itemsize == 0
    if not aligned and array.size:
        raise ValueError(f"{name}: got a misaligned array, expected elements at multiples of their size")


def locate(backend: Backend, name: str, value: object) -> tuple[Array, bool]:
    """(The back end's array on the same memory, True), or else (a NumPy array, False).

    Only a host array that is misaligned or of the other byte order is copied.
    """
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
    if not isinstance(array, np.ndarray):
        check_aligned(backend, name, array)
    elif not (array.flags.aligned and array.dtype.isnative):
        array = array.astype(array.dtype.newbyteorder("="))
    if not is_real(array.dtype):
        what = f"dtype {array.dtype}" if hasattr(value, "dtype") else f"a {type(value).__name__}"
        raise TypeError(f"{name}: got {what}, expected an array of real numbers")
    return array, on_device


def host_integers(backend: Backend, name: str, value: object, allow_bool: bool = False) -> NDArray[Any]:
    """An integer array on the host. One that is on a GPU is fetched, which waits for it."""
    array, _ = locate(backend, name, value)
    if array.size and array.dtype.kind not in ("biu" if allow_bool else "iu"):
        raise TypeError(f"{name}: got dtype {array.dtype}, expected {'bools or ' * allow_bool}integers")
    host: NDArray[Any] = array if isinstance(array, np.ndarray) else backend.to_numpy(array)
    return host if host.size else host.astype(np.int64)


def as_lengths(backend: Backend, lengths: object, tokens: int, packed: str) -> NDArray[np.int64]:
    """The lengths of the sequences in the argument called `packed`, which has `tokens` rows."""
    sizes = host_integers(backend, "lengths", lengths)
    check_shape("lengths", sizes, ("sequences",))
    if sizes.min(initial=0) < 0:
        raise ValueError(f"lengths: got {sizes.min()}, expected no negative length")
    if sizes.max(initial=0) > tokens or sizes.sum() != tokens:  # the first keeps the sum from wrapping
        total = sum(sizes.tolist())
        raise ValueError(f"lengths: got a sum of {total}, expected the {tokens} tokens of {packed}")
    return sizes.astype(np.int64)


def is_contiguous(backend: Backend, array: Array) -> bool:
    if (flags := getattr(array, "flags", None)) is not None:
        return bool(flags.c_contiguous)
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
    if is_contiguous(backend, array):
        return start, start + array.nbytes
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


def _overlaps_itself(backend: Backend, array: Array) -> bool:
    """True unless each axis steps over all of the finer ones, as in any slice or transpose."""
    reach = array.dtype.itemsize
    for step, size in sorted(zip(map(abs, backend.strides(array)), array.shape, strict=True)):
        if size > 1 and step < reach:
            return bool(array.size)
        reach += (size - 1) * step
    return False


def check_writable(backend: Backend, name: str, value: object, array: Array) -> None:
    """`array` is what the back end borrowed from the user's `value`."""
    if type(value).__module__.startswith("jax"):  # DLPack need not say so
        raise ValueError(f"{name}: got a read-only JAX array, expected a writable one")
    flags = getattr(array, "flags", None)  # NumPy and dpnp spell it differently, and CuPy has no such flag
    if not getattr(flags, "writeable" if isinstance(array, np.ndarray) else "writable", True):
        raise ValueError(f"{name}: got a read-only array, expected a writable one")
    if not is_contiguous(backend, array) and _overlaps_itself(backend, array):
        raise ValueError(f"{name}: got a broadcast array, expected one whose elements do not share memory")


def writable(backend: Backend, name: str, value: object) -> Array:
    """`value` as an array on the device that results can be written into, with any strides."""
    array = backend.borrow(detached(value))
    if array is None:
        where = f"an array on {value.device}" if hasattr(value, "device") else f"a {type(value).__name__}"
        raise TypeError(f"{name}: got {where}, expected an array on {backend.spec}")
    check_aligned(backend, name, array)
    check_writable(backend, name, value, array)
    return array
