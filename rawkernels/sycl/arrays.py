"""The three kinds of array that kernels take.

dpnp arrays hold device memory; `Bfloat16Array` stands in for the one type that dpnp lacks; and on the
CPU device a NumPy array is host memory, which kernels use where it is.
"""

from collections.abc import Sequence
from typing import Any

import dpctl.memory
import dpnp
import numpy as np
from dpnp.tensor import usm_ndarray

from .._dtypes import BFLOAT16, FLOATS, DType
from .._records import Array

_INTEGERS = "bool", "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"

#: A type's code in kernels.
TYPES = {dtype: code for code, dtype in enumerate([*FLOATS, *map(np.dtype, _INTEGERS)])}


class Bfloat16Array:
    """bfloat16 values on a SYCL device. `bits` is a dpnp array of uint16 on the same memory."""

    dtype = BFLOAT16

    def __init__(self, bits: Array) -> None:
        self.bits = bits
        self.shape, self.ndim, self.size, self.strides = bits.shape, bits.ndim, bits.size, bits.strides
        self.nbytes = 2 * bits.size

    def __repr__(self) -> str:
        return f"Bfloat16Array(shape={self.shape}, device={self.device})"

    def __len__(self) -> int:
        return len(self.bits)

    def __getitem__(self, index: Any) -> "Bfloat16Array":
        return Bfloat16Array(self.bits[index])

    def __float__(self) -> float:
        return float(np.uint16(self.bits.item()).view(BFLOAT16))

    def __array__(self, dtype: object = None, copy: object = None) -> Any:
        raise TypeError("This array is on a SYCL device: fetch it with the back end's to_numpy")

    def __dlpack_device__(self) -> Any:
        return self.bits.__dlpack_device__()

    @property
    def device(self) -> Any:
        return self.bits.device

    @property
    def T(self) -> "Bfloat16Array":
        return Bfloat16Array(self.bits.T)

    def transpose(self, *axes: Any) -> "Bfloat16Array":
        return Bfloat16Array(self.bits.transpose(*axes))

    def reshape(self, *shape: Any) -> "Bfloat16Array":
        return Bfloat16Array(self.bits.reshape(*shape))


def usm(array: Array) -> Any:
    """The `usm_ndarray` under an array in device memory."""
    return (array.bits if isinstance(array, Bfloat16Array) else array).get_array()


def address(array: Array) -> int:
    pointer: int = array.ctypes.data if isinstance(array, np.ndarray) else usm(array)._pointer
    return pointer


def strides(array: Array) -> tuple[int, ...]:
    if isinstance(array, np.ndarray):
        return array.strides
    return tuple(stride * array.dtype.itemsize for stride in usm(array).strides)


def is_contiguous(array: Array) -> bool:
    return bool((array if isinstance(array, np.ndarray) else usm(array)).flags.c_contiguous)


def in_memory(memory: Any, offset: int, shape: Sequence[int], dtype: DType) -> Array:
    """The contiguous array `offset` bytes into a USM allocation."""
    if dtype == BFLOAT16:
        return Bfloat16Array(in_memory(memory, offset, shape, np.dtype(np.uint16)))
    array = usm_ndarray(
        tuple(shape), dtype, buffer=memory, offset=offset // dtype.itemsize, array_namespace=dpnp
    )
    return dpnp.ndarray._create_from_usm_ndarray(array)


class _Region:
    def __init__(self, queue: Any, start: int, size: int, owner: object) -> None:
        self.owner = owner
        self.__sycl_usm_array_interface__ = {
            "version": 1,
            "data": (start, True),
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
    return dpnp.ndarray._create_from_usm_ndarray(moved)


def view(array: Array, offset: int, shape: Sequence[int], dtype: DType) -> Array:
    if isinstance(array, np.ndarray):
        return np.ndarray(shape, dtype, array.reshape(-1).view(np.uint8), offset)
    base = usm(array)
    memory = base.usm_data
    return in_memory(memory, base._pointer - memory._pointer + offset, shape, dtype)
