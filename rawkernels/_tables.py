"""From users' arrays to the rows of a multi-tensor update."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._backend import Backend
from ._callers_stream import callers_stream
from ._checks import byte_range, check_aligned, check_writable, is_contiguous, locate
from ._dtypes import FLOAT64, FLOATS
from ._host import DLPACK_CUDA, DLPACK_ONEAPI, borrow_host, detached
from ._records import TENSOR_ROW, Array
from ._select import get_backend

_TYPE_FIELDS = {"grad": "grad_type", "param": "param_type", "m": "moment_type", "working": "working_type"}


def backend_of(name: str, array: Any) -> Backend:
    """The back end that works on `array` where it is.

    Host memory goes to the selected back end if that can reach it (SYCL on the CPU), else to NumPy.
    """
    if not hasattr(array, "__dlpack_device__"):
        raise TypeError(f"{name}: got a {type(array).__name__}, expected an array")
    kind, index = array.__dlpack_device__()
    if kind in DLPACK_CUDA:
        return get_backend(f"cuda:{index}")
    candidates = ("sycl", "sycl:cpu") if kind == DLPACK_ONEAPI else (None, "numpy")
    for spec in candidates:
        backend = get_backend(spec)
        if backend.borrow(detached(array)) is not None:
            return backend
    raise ValueError(f"{name}: got an array on {array.device}, expected one on the host, CUDA or SYCL")


def hand_back(backend: Backend, *arrays: Any) -> None:
    """Order the owner of `arrays` after the work just queued, so that it may read or free them."""
    for array in arrays:
        if getattr(array, "is_cuda", False):
            ours = backend.follow(None)
            with callers_stream(backend, array):
                backend.follow(ours)
            return
        if getattr(array, "is_xpu", False):
            backend.synchronize()


def borrow_tensor(backend: Backend, name: str, value: Any, written: bool) -> Array:
    """`value` as a floating-point array of `backend`, on the same memory."""
    if not hasattr(value, "__dlpack_device__"):
        raise TypeError(f"{name}: got a {type(value).__name__}, expected an array")
    array = backend.borrow(detached(value))
    if array is None:
        where = "the host" if borrow_host(value) is not None else value.device
        raise ValueError(f"{name}: got an array on {where}, expected one on {backend.spec} like the others")
    if array.dtype not in FLOATS or (array.dtype == FLOAT64 and FLOAT64 not in backend.dtypes):
        expected = "float32, float16 or bfloat16"
        raise TypeError(f"{name}: got dtype {array.dtype}, expected {expected} on {backend.spec}")
    check_aligned(backend, name, array)
    if written:
        check_writable(backend, name, value, array)
    return array


def borrow_flag(backend: Backend, name: str, value: object) -> Array:
    """A one-element integer array, on the device. Python's and NumPy's integers are uploaded."""
    flag, on_device = locate(backend, name, value)
    if flag.size != 1 or flag.dtype.kind not in "biu":
        raise TypeError(f"{name}: got {flag.size} values of dtype {flag.dtype}, expected one integer")
    return (flag if on_device else backend.asarray(flag)).reshape(1)


def blanks_size(rows: NDArray[Any]) -> int:
    """Of `Update.blanks` for a table of these rows: eight bytes for every 4,096 values of each, begun."""
    return 8 * int((-(-rows["size"] // 4096)).sum())


def object_ids(objects: Iterable[object], count: int = -1) -> bytes:
    """The objects' addresses, gathered without running any Python for each."""
    return np.fromiter(objects, object, count).tobytes()


def footprint(address: int, shape: Sequence[int], strides: Sequence[int], item_size: int) -> NDArray[Any]:
    """A NumPy array with the addresses of one on any device, to do arithmetic on and never to read."""
    interface = {
        "version": 3,
        "data": (address, False),
        "shape": tuple(shape),
        "strides": tuple(strides),
        "typestr": f"|V{item_size}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def check_disjoint(backend: Backend, written: Mapping[str, Array], read: Mapping[str, Array]) -> None:
    """Nothing that is written may share an element with anything else. Interleaved arrays are fine."""

    def outline(array: Array) -> NDArray[Any]:
        return footprint(backend.address(array), array.shape, backend.strides(array), array.dtype.itemsize)

    arrays = {name: array for name, array in {**written, **read}.items() if array.size}
    reaching: list[tuple[int, str]] = []  # earlier arrays that end beyond the present one's start
    for (start, end), name in sorted((byte_range(backend, array), name) for name, array in arrays.items()):
        reaching = [(other_end, other) for other_end, other in reaching if other_end > start]
        for _, other in reaching:
            if (name in written or other in written) and np.shares_memory(
                outline(arrays[name]), outline(arrays[other])
            ):
                raise ValueError(f"{name}: got memory that overlaps {other}, expected separate arrays")
        reaching.append((end, name))


def table_rows(backend: Backend, **columns: Sequence[Array]) -> NDArray[Any]:
    """Rows from lists of contiguous arrays, each list named after its field of `TENSOR_ROW`."""
    rows = np.zeros(len(columns["param"]), TENSOR_ROW)
    rows["size"] = [array.size for array in columns["param"]]
    for field, arrays in columns.items():
        rows[field] = [backend.address(array) for array in arrays]
        if field in _TYPE_FIELDS:
            rows[_TYPE_FIELDS[field]] = [FLOATS.index(array.dtype) for array in arrays]
    return rows


def settle(backend: Backend, *held: object) -> None:
    """Make it safe to read or free the arrays that a table names, which `held` keeps until then.

    Only CUDA orders those behind our kernels by itself.
    """
    if backend.name != "cuda":
        backend.synchronize()


class Staging:
    """Contiguous stand-ins for strided arrays, during one update."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.copies: list[tuple[Array, Array, bool]] = []

    def contiguous(self, array: Array, written: bool) -> Array:
        if is_contiguous(self.backend, array):
            return array
        copy = self.backend.empty(array.shape, array.dtype)
        self.copies.append((array, copy, written))
        return copy

    def run(self, update: Callable[[], None]) -> None:
        """Fill the stand-ins, queue `update`, and copy back those that it wrote."""
        self._copy([(array, copy) for array, copy, _ in self.copies])
        update()
        self._copy([(copy, array) for array, copy, written in self.copies if written])
        settle(self.backend)

    def _copy(self, pairs: list[tuple[Array, Array]]) -> None:
        if pairs:
            with self.backend.operations() as ops:
                for source, target in pairs:
                    ops.copy(source, target)
