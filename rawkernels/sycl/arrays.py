"""The three kinds of array that kernels take.

dpnp arrays hold device memory; `BitsArray` stands in for them where dpnp lacks the type; and on the
CPU device a NumPy array is host memory, which kernels use where it is.
"""

from collections.abc import Sequence
from typing import Any

import dpctl.memory
import dpnp
import numpy as np
from dpnp.tensor import usm_ndarray

from .._dtypes import BFLOAT16, FLOAT64, FLOATS, DType
from .._host import Relabelled
from .._records import Array

_INTEGERS = "bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"

#: A type's code in kernels.
TYPES = {dtype: code for code, dtype in enumerate([*FLOATS, *map(np.dtype, _INTEGERS)])}


class BitsArray:
    """bfloat16 values, or float64 on a device without it. `bits` is a dpnp array of unsigned integers."""

    def __init__(self, bits: Array, dtype: DType) -> None:
        self.bits, self.dtype = bits, dtype
        self.shape, self.ndim, self.size, self.strides = bits.shape, bits.ndim, bits.size, bits.strides
        self.nbytes = dtype.itemsize * bits.size

    def __repr__(self) -> str:
        return f"BitsArray(shape={self.shape}, dtype={self.dtype}, device={self.device})"

    def __len__(self) -> int:
        return len(self.bits)

    def __getitem__(self, index: Any) -> "BitsArray":
        return BitsArray(self.bits[index], self.dtype)

    def __float__(self) -> float:
        return float(self.bits.dtype.type(self.bits.item()).view(self.dtype))

    def __array__(self, dtype: object = None, copy: object = None) -> Any:
        raise TypeError("This array is on a SYCL device: fetch it with the back end's to_numpy")

    def __dlpack_device__(self) -> Any:
        return self.bits.__dlpack_device__()

    @property
    def device(self) -> Any:
        return self.bits.device

    @property
    def flags(self) -> Any:
        return self.bits.flags

    @property
    def T(self) -> "BitsArray":
        return BitsArray(self.bits.T, self.dtype)

    def transpose(self, *axes: Any) -> "BitsArray":
        return BitsArray(self.bits.transpose(*axes), self.dtype)

    def reshape(self, *shape: Any) -> "BitsArray":
        return BitsArray(self.bits.reshape(*shape), self.dtype)


def usm(array: Array) -> Any:
    """The `usm_ndarray` under an array in device memory."""
    return (array.bits if isinstance(array, BitsArray) else array).get_array()


def address(array: Array) -> int:
    pointer: int = array.ctypes.data if isinstance(array, np.ndarray) else usm(array)._pointer
    return pointer


def strides(array: Array) -> tuple[int, ...]:
    if isinstance(array, np.ndarray):
        return array.strides
    return tuple(stride * array.dtype.itemsize for stride in usm(array).strides)


def has_float64(device: Any) -> bool:
    return bool(device.has_aspect_fp64)


def in_memory(memory: Any, offset: int, shape: Sequence[int], dtype: DType) -> Array:
    """The contiguous array `offset` bytes into a USM allocation."""
    if dtype == BFLOAT16 or (dtype == FLOAT64 and not has_float64(memory.sycl_device)):
        return BitsArray(in_memory(memory, offset, shape, np.dtype(f"u{dtype.itemsize}")), dtype)
    array = usm_ndarray(
        tuple(shape), dtype, buffer=memory, offset=offset // dtype.itemsize, array_namespace=dpnp
    )
    return dpnp.ndarray._create_from_usm_ndarray(array)


class _Region:
    def __init__(self, queue: Any, start: int, size: int, owner: object) -> None:
        self.owner = owner
        self.__sycl_usm_array_interface__ = {
            "version": 1,
            "data": (start, False),  # not read-only
            "shape": (size,),
            "strides": None,
            "typestr": "|u1",
            "syclobj": queue,
        }


def memory_at(queue: Any, start: int, size: int, owner: object) -> Any:
    """`size` bytes of USM, which `owner` keeps alive, as dpctl's memory object."""
    return dpctl.memory.as_usm_memory(_Region(queue, start, size, owner))


def on_queue(array: Array, queue: Any) -> Array:
    """A dpnp array on the same memory, for another queue of its context. dpnp itself would copy."""
    base = usm(array)
    memory = memory_at(queue, base.usm_data._pointer, base.usm_data.nbytes, base)
    layout = {"strides": base.strides, "offset": base._element_offset}
    moved = usm_ndarray(base.shape, base.dtype, buffer=memory, array_namespace=dpnp, **layout)
    moved.flags.writable = base.flags.writable
    return dpnp.ndarray._create_from_usm_ndarray(moved)


class _Export(Relabelled):
    """Asks the producer to order `queue` after its own work, which `dpnp.from_dlpack` never does."""

    def __init__(self, array: Any, queue: Any) -> None:
        super().__init__(array)
        self.queue = queue

    def __dlpack__(self, **options: Any) -> Any:
        try:
            return super().__dlpack__(**options | {"stream": self.queue})
        except TypeError:  # DLPack leaves the type of a SYCL stream open, and PyTorch takes none
            return super().__dlpack__(**options)


def from_dlpack(array: Any, queue: Any) -> Array:
    """Another library's array on a SYCL device, once the work that writes it is done."""
    source = _Export(array, queue)
    imported = dpnp.from_dlpack(source)
    queue.wait()
    return BitsArray(imported, BFLOAT16) if source.was_bfloat16 else imported


def view(array: Array, offset: int, shape: Sequence[int], dtype: DType) -> Array:
    if isinstance(array, np.ndarray):
        return np.ndarray(shape, dtype, array.reshape(-1).view(np.uint8), offset)
    base = usm(array)
    memory = base.usm_data
    return in_memory(memory, base._pointer - memory._pointer + offset, shape, dtype)
