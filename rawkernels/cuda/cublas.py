"""Plain products through cuBLASLt. With our own workspace and a chosen algorithm, a graph can hold them."""

import ctypes
import functools
import weakref
from typing import Any

import numpy as np
from nvmath.bindings import cublasLt as lt

from .._checks import ARRAY_ALIGNMENT
from .errors import explained, free_memory, is_out_of_memory
from .products import Operands, Product

WORKSPACE_SIZE = 16 << 20
CANDIDATES = 8

_DATA_TYPES = {"float32": 0, "float16": 2, "bfloat16": 14, "e4m3": 28, "e5m2": 29}  # cudaDataType
_COMPUTE_FLOAT32, _COMPUTE_TF32 = 68, 77  # cublasComputeType_t
_SCALARS = np.array([0, 1], np.float32)
_ZERO, _ONE = _SCALARS.ctypes.data, _SCALARS.ctypes.data + 4


def _set(setter: Any, handle: int, attribute: int, value: Any) -> None:
    setter(handle, attribute, ctypes.addressof(value), ctypes.sizeof(value))


def _destroy(description: int, layouts: list[int]) -> None:
    lt.matmul_desc_destroy(description)
    for layout in layouts:
        lt.matrix_layout_destroy(layout)


def _failure(error: Exception, product: Product) -> Exception:
    """cuBLASLt loads kernels at their first use, and does not always say that memory was what it lacked."""
    if is_out_of_memory(error):
        return explained(error, f"starting the product {product}")
    return RuntimeError(f"cuBLASLt failed with {error} in the product {product} on {free_memory()}")


@functools.cache
def _preference(any_split: bool) -> int:
    preference, attribute = lt.matmul_preference_create(), lt.MatmulPreferenceAttribute
    prefer = functools.partial(_set, lt.matmul_preference_set_attribute, preference)
    prefer(attribute.MAX_WORKSPACE_BYTES, ctypes.c_uint64(WORKSPACE_SIZE))
    # Each way to split the inner dimension has a fixed order, but all except one sum in the result's type.
    schemes = lt.ReductionScheme.MASK if any_split else lt.ReductionScheme.COMPUTE_TYPE
    prefer(attribute.REDUCTION_SCHEME_MASK, ctypes.c_uint32(schemes))
    for matrix in "ABCD":
        prefer(attribute[f"MIN_ALIGNMENT_{matrix}_BYTES"], ctypes.c_uint32(ARRAY_ALIGNMENT))
    return int(preference)


class _Plan:
    """cuBLASLt is column-major, so it is asked for the transposed result: outᵀ = op(b) op(a)."""

    def __init__(self, handle: int, hopper: bool, tf32: bool, product: Product) -> None:
        rows, columns, inner = product.rows, product.columns, product.inner
        compute = _COMPUTE_TF32 if tf32 and product.dtype == "float32" else _COMPUTE_FLOAT32
        self.description = lt.matmul_desc_create(compute, _DATA_TYPES["float32"])
        kind, b_type, a_type = product.kind, product.dtype, product.dtype
        if product.fp8:
            kind, b_type, a_type = "forward", "e4m3", "e4m3" if kind == "forward" else "e5m2"
            self.set_scales(ARRAY_ALIGNMENT, ARRAY_ALIGNMENT)
        shapes = [
            (b_type, *((inner, columns) if kind == "forward" else (columns, inner))),
            (a_type, *((rows, inner) if kind == "grad_weight" else (inner, rows))),
            (product.out_dtype, columns, rows),
        ]
        self.layouts = [lt.matrix_layout_create(_DATA_TYPES[t], tall, wide, tall) for t, tall, wide in shapes]
        weakref.finalize(self, _destroy, self.description, self.layouts).atexit = False

        self._set(lt.MatmulDescAttribute.TRANSA, ctypes.c_int(kind == "forward"))
        self._set(lt.MatmulDescAttribute.TRANSB, ctypes.c_int(kind == "grad_weight"))
        if product.bias:
            self._set(lt.MatmulDescAttribute.EPILOGUE, ctypes.c_int(lt.Epilogue.BIAS))
            self.set_bias(ARRAY_ALIGNMENT)  # the heuristic looks only at its alignment

        self._results = np.zeros(CANDIDATES, lt.matmul_heuristic_result_dtype)
        count, start = ctypes.c_int(), self._results.ctypes.data
        # Held to one way, a float32 weight gradient may get no split and take six times as long. Hopper's
        # 16-bit kernels have that way, and lose nothing.
        preference = _preference((product.dtype if hopper else product.out_dtype) == "float32")
        problem = self.description, *self.layouts, self.layouts[2]
        lt.matmul_algo_get_heuristic(handle, *problem, preference, CANDIDATES, start, ctypes.addressof(count))
        if not count.value:
            raise RuntimeError(f"cuBLASLt has no algorithm for the product {product}")
        self.algorithms = [start + i * self._results.itemsize for i in range(count.value)]

    def set_bias(self, address: int) -> None:
        self._set(lt.MatmulDescAttribute.BIAS_POINTER, ctypes.c_void_p(address))

    def set_scales(self, of_a: int, of_b: int) -> None:
        self._set(lt.MatmulDescAttribute.A_SCALE_POINTER, ctypes.c_void_p(of_b))
        self._set(lt.MatmulDescAttribute.B_SCALE_POINTER, ctypes.c_void_p(of_a))

    def _set(self, attribute: int, value: Any) -> None:
        _set(lt.matmul_desc_set_attribute, self.description, attribute, value)


class Cublas:
    def __init__(self, hopper: bool, tf32: bool) -> None:
        self.version: int = lt.get_version()
        try:
            self._handle = lt.create()
        except lt.cuBLASLtError as error:
            raise explained(error, "starting cuBLASLt") from error
        self._plan = functools.lru_cache(maxsize=4096)(functools.partial(_Plan, self._handle, hopper, tf32))

    def algorithms(self, product: Product) -> int:
        """How many its heuristic offers, best guess first."""
        try:
            return len(self._plan(product).algorithms)
        except lt.cuBLASLtError as error:
            raise _failure(error, product) from error

    def multiply(self, product: Product, algorithm: int, x: Operands, workspace: int, stream: int) -> None:
        """out = product + bias + add. The caller holds the device's lock, and each stream has a workspace."""
        out = x.out.data.ptr
        beta, add = (_ZERO, out) if x.add is None else (_ONE, x.add.data.ptr)
        try:
            plan = self._plan(product)
            if x.bias is not None:
                plan.set_bias(x.bias.data.ptr)
            if x.scales is not None:
                plan.set_scales(*(scale.data.ptr for scale in x.scales))
            b_layout, a_layout, out_layout = plan.layouts
            factors = _ONE, x.b.data.ptr, b_layout, x.a.data.ptr, a_layout
            result = beta, add, out_layout, out, out_layout
            method = plan.algorithms[algorithm], workspace, WORKSPACE_SIZE
            lt.matmul(self._handle, plan.description, *factors, *result, *method, stream)
        except lt.cuBLASLtError as error:
            raise _failure(error, product) from error
