"""Seeing any library's host arrays as NumPy arrays, bfloat16 included."""

import ctypes
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._dtypes import BFLOAT16

#: DLPack's kinds of device. The host has ordinary and pinned memory, and CUDA its own and managed memory.
DLPACK_HOST, DLPACK_CUDA, DLPACK_ONEAPI = (1, 3), (2, 13), 14

_UNSIGNED, _BFLOAT = 1, 4  # DLPack's type codes
_VERSIONED = b"dltensor_versioned"
_TYPE_CODE_OFFSETS = {b"dltensor": 20, _VERSIONED: 52}
_FLAGS_OFFSET, _READ_ONLY = 24, 1  # only a versioned capsule has flags

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Relabelled:
    """Exports bfloat16 as uint16, because NumPy and dpnp refuse DLPack's code for it.

    It also notes whether the owner forbids writing, which only NumPy 2.2.5 and later pass on.
    """

    def __init__(self, array: Any) -> None:
        self.array = array
        self.was_bfloat16 = self.is_writable = False

    def __dlpack_device__(self) -> Any:
        return self.array.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.array.__dlpack__(**options)
        name = _capsule_name(capsule)
        address = _capsule_pointer(capsule, name)
        if name == _VERSIONED and ctypes.c_uint32.from_address(address).value != 1:
            return capsule  # another major version has another layout, which the consumer refuses
        flags = ctypes.c_uint64.from_address(address + _FLAGS_OFFSET).value if name == _VERSIONED else 0
        self.is_writable = not flags & _READ_ONLY
        code = ctypes.c_uint8.from_address(address + _TYPE_CODE_OFFSETS[name])
        if code.value == _BFLOAT:
            code.value, self.was_bfloat16 = _UNSIGNED, True
        return capsule


def detached(array: Any) -> Any:
    """`array` as DLPack can export it. PyTorch refuses a tensor with a history, and misreports two kinds."""
    if not hasattr(array, "untyped_storage"):
        return array
    if array.numel() and not array.untyped_storage().data_ptr():
        raise ValueError("array: got a tensor that has no memory, expected one with values")
    if array.is_neg():
        raise ValueError("array: got a tensor that is negated lazily, expected its resolve_neg()")
    return array.detach() if array.requires_grad else array


def storage_of(array: Any) -> object:
    """What changes when PyTorch moves or frees the memory under a tensor; None for other arrays."""
    if not hasattr(array, "untyped_storage"):
        return None
    return array.data_ptr(), array.shape, array.dtype, array.is_contiguous() or array.stride()


def borrow_host(array: Any) -> NDArray[Any] | None:
    """A NumPy array on the same memory; None if `array` is not an array, or not on the host."""
    if isinstance(array, np.ndarray):
        return np.asarray(array)
    if not hasattr(array, "__dlpack_device__") or array.__dlpack_device__()[0] not in DLPACK_HOST:
        return None
    source = Relabelled(detached(array))
    result = np.from_dlpack(source)
    if source.is_writable and not result.flags.writeable:  # an older NumPy, or an owner with no flags to give
        interface = result.__array_interface__ | {"data": (result.ctypes.data, False)}
        result = np.asarray(SimpleNamespace(__array_interface__=interface, owner=result))
    return result.view(BFLOAT16) if source.was_bfloat16 else result


def as_host(array: Any) -> NDArray[Any] | None:
    """Like `borrow_host`, but numbers and nested lists are converted. None means another device."""
    return borrow_host(array) if hasattr(array, "__dlpack_device__") else np.asarray(array)
