"""Seeing any library's host arrays as NumPy arrays, bfloat16 included."""

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ._dtypes import BFLOAT16

_HOST_DEVICES = (1, 3)  # DLPack's ordinary and pinned host memory
_UNSIGNED, _BFLOAT = 1, 4  # DLPack's type codes
_TYPE_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Relabelled:
    """Exports bfloat16 as uint16, because NumPy refuses DLPack's code for it."""

    def __init__(self, array: Any) -> None:
        self.array = array
        self.was_bfloat16 = False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.array.__dlpack__(**options)
        name = _capsule_name(capsule)
        code = ctypes.c_uint8.from_address(_capsule_pointer(capsule, name) + _TYPE_CODE_OFFSETS[name])
        if code.value == _BFLOAT:
            code.value, self.was_bfloat16 = _UNSIGNED, True
        return capsule


def detached(array: Any) -> Any:
    """`array` without its autograd history, which DLPack will not export."""
    return array.detach() if getattr(array, "requires_grad", False) else array


def borrow_host(array: Any) -> NDArray[Any] | None:
    """A NumPy array on the same memory; None if `array` is not an array, or not on the host."""
    if isinstance(array, np.ndarray):
        return np.asarray(array)
    if not hasattr(array, "__dlpack_device__") or array.__dlpack_device__()[0] not in _HOST_DEVICES:
        return None
    source = _Relabelled(detached(array))
    result = np.from_dlpack(source)
    return result.view(BFLOAT16) if source.was_bfloat16 else result


def as_host(array: Any) -> NDArray[Any] | None:
    """Like `borrow_host`, but numbers and nested lists are converted. None means another device."""
    return borrow_host(array) if hasattr(array, "__dlpack_device__") else np.asarray(array)
