"""Matrix products with float32 results by oneMKL, on the operands' own memory.

`dpnp.matmul` spends some 0.3 ms on checks and may copy, so this calls the binding beneath it.
"""

import ctypes
import functools
import re
from typing import Any

import dpctl
import dpctl.utils
import numpy as np
from dpnp.backend.extensions.blas import _blas_impl

from .._dtypes import BFLOAT16, FLOAT32, DType
from .._records import Array
from .arrays import address, usm
from .stream import Step, Stream

_ROW_MAJOR, _PLAIN, _TRANSPOSED = 101, 111, 112
_ROUTINES = {FLOAT32: "cblas_sgemm_64", BFLOAT16: "cblas_gemm_bf16bf16f32_64"}


class _Version(ctypes.Structure):
    """MKLVersion"""

    _fields_ = (
        ("numbers", ctypes.c_int * 4),
        *((name, ctypes.c_char_p) for name in ("status", "build", "processor", "platform")),
    )


def instruction_set() -> str:
    """oneMKL's name for the code that it runs on this CPU. On AMD's that is its generic code."""
    version = _Version()
    _library().MKL_Get_Version(ctypes.byref(version))
    return str(version.processor.decode())


def uses_bfloat16_instructions() -> bool:
    """If not, its bfloat16 product only widens the operands, which we do as well."""
    return bool(re.search("BF16|bfloat16", instruction_set()))


def multiply(stream: Stream, a: Array, b: Array, out: Array, transpose_a: bool, transpose_b: bool) -> None:
    """out = a b, for contiguous matrices that are first transposed if so marked.

    `a` and `b` are float32, or on a CPU both bfloat16.
    """
    if a.dtype == BFLOAT16 or any(isinstance(array, np.ndarray) for array in (a, b, out)):
        stream.submit(_host_step(a, b, out, transpose_a, transpose_b))
        return
    left, right, result = usm(a).T if transpose_a else usm(a), usm(b).T if transpose_b else usm(b), usm(out)
    if left.flags.f_contiguous and right.flags.f_contiguous:
        # dpnp would write the result column by column. That suits outᵀ = bᵀ aᵀ.
        left, right, result = right.T, left.T, result.T

    def step(events: list[Any]) -> Any:
        release, event, _ = _blas_impl._gemm(stream.queue, left, right, result, events)
        dpctl.utils.SequentialOrderManager[stream.queue].add_event_pair(release, event)
        return event

    stream.submit(step)


@functools.cache
def _library() -> ctypes.CDLL:
    """The oneMKL that dpnp loaded."""
    return ctypes.CDLL(_blas_impl.__file__)


@functools.cache
def _host_gemm(dtype: DType) -> Any:
    """The CPU's routine, since dpnp takes no bfloat16, and only memory that SYCL allocated."""
    gemm = _library()[_ROUTINES[dtype]]
    size, factor, matrix = ctypes.c_int64, ctypes.c_float, (ctypes.c_void_p, ctypes.c_int64)
    gemm.argtypes = *[ctypes.c_int] * 3, size, size, size, factor, *matrix, *matrix, factor, *matrix
    gemm.restype = None
    return gemm


def _host_step(a: Array, b: Array, out: Array, transpose_a: bool, transpose_b: bool) -> Step:
    forms = [_TRANSPOSED if transpose else _PLAIN for transpose in (transpose_a, transpose_b)]
    sizes = *out.shape, a.shape[0 if transpose_a else 1]

    def step(events: list[Any]) -> None:
        dpctl.SyclEvent.wait_for(events)
        left, right, result = ((address(matrix), matrix.shape[1]) for matrix in (a, b, out))
        _host_gemm(a.dtype)(_ROW_MAJOR, *forms, *sizes, 1.0, *left, *right, 0.0, *result)

    return step
