"""Float32 matrix products by oneMKL, on the operands' own memory.

`dpnp.matmul` spends some 0.3 ms on checks and may copy, so this calls the binding beneath it.
"""

import ctypes
import functools
from typing import Any

import dpctl
import dpctl.utils
import numpy as np
from dpnp.backend.extensions.blas import _blas_impl

from .._records import Array
from .arrays import address, usm
from .stream import Step, Stream

_ROW_MAJOR, _PLAIN, _TRANSPOSED = 101, 111, 112


def multiply(stream: Stream, a: Array, b: Array, out: Array, transpose_a: bool, transpose_b: bool) -> None:
    """out = a b, for contiguous matrices that are first transposed if so marked."""
    if any(isinstance(array, np.ndarray) for array in (a, b, out)):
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
def _host_gemm() -> Any:
    """dpnp takes only memory that SYCL allocated. For the rest: the CPU routine of the oneMKL it loaded."""
    gemm = ctypes.CDLL(_blas_impl.__file__).cblas_sgemm_64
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
        _host_gemm()(_ROW_MAJOR, *forms, *sizes, 1.0, *left, *right, 0.0, *result)

    return step
