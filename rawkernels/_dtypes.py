"""The floating-point types that kernels store."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

DType: TypeAlias = np.dtype[Any]

FLOAT32: DType = np.dtype(np.float32)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT64: DType = np.dtype(np.float64)

#: A type's position here is its code in a `TENSOR_ROW` and in kernel source.
FLOATS = (FLOAT32, FLOAT16, BFLOAT16, FLOAT64)

_SHORT_NAMES = {"fp32": FLOAT32, "fp16": FLOAT16, "bf16": BFLOAT16, "fp64": FLOAT64}


def as_dtype(dtype: object) -> DType:
    """The NumPy dtype for a name such as "bfloat16" or "bf16", or for any library's dtype object."""
    if isinstance(dtype, np.dtype):
        return dtype
    try:
        if isinstance(dtype, type):
            return np.dtype(dtype)
        name = str(dtype).removeprefix("torch.")
        return _SHORT_NAMES[name] if name in _SHORT_NAMES else np.dtype(name)
    except (TypeError, ValueError, SyntaxError):
        raise TypeError(f"dtype: got {dtype!r}, expected a type such as 'float32' or 'bfloat16'") from None


def is_real(dtype: DType) -> bool:
    """Whether kernels can load this type: a bool, an integer or one of `FLOATS`, in the host's byte order."""
    return dtype in FLOATS or (dtype.kind in "biu" and dtype.isnative)


def wide(dtype: DType) -> DType:
    """The type of statistics, sums, gradients and master weights that go with activations of `dtype`."""
    return FLOAT64 if dtype == FLOAT64 else FLOAT32
