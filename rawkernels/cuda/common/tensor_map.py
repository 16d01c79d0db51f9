"""Descriptions of 16-bit arrays for Hopper's copy engine, as the bytes of `struct TensorMap`."""

import ctypes
import functools

from cuda.bindings import driver

from ..errors import check

#: All the shared memory that one block can have.
HOPPER_SHARED_BYTES = 227 << 10


@functools.lru_cache(maxsize=8192)
def tensor_map(address: int, sizes: tuple[int, ...], strides: tuple[int, ...], box: tuple[int, ...]) -> bytes:
    """Innermost axis first; it has no stride, and the others' are in bytes. A box's rows are swizzled.

    The result depends on the arguments alone, so it holds for any later array at the same address.
    """
    swizzle = driver.CUtensorMapSwizzle
    status, result = driver.cuTensorMapEncodeTiled(
        driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
        len(sizes),
        address,
        [driver.cuuint64_t(size) for size in sizes],
        [driver.cuuint64_t(stride) for stride in strides],
        [driver.cuuint32_t(size) for size in box],
        [driver.cuuint32_t(1)] * len(sizes),
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        {32: swizzle.CU_TENSOR_MAP_SWIZZLE_64B, 64: swizzle.CU_TENSOR_MAP_SWIZZLE_128B}[box[0]],
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    check(status, f"describing an array of sizes {sizes} to the copy engine")
    return ctypes.string_at(result.getPtr(), 128)
