"""Errors for CUDA's statuses. Running out of memory is a MemoryError, whichever library finds it."""

from collections.abc import Callable
from typing import Any, TypeVar

import cupy
from cuda.bindings import driver
from cupy.cuda import runtime

T = TypeVar("T")

#: What the runtime, the driver and cuBLASLt call it. Their errors have only these names in common.
_OUT_OF_MEMORY = ("cudaErrorMemoryAllocation", "CUDA_ERROR_OUT_OF_MEMORY", "ALLOC_FAILED")

FORK_ADVICE = "CUDA does not survive a fork, so start processes with multiprocessing's 'spawn' method"


def is_after_fork(error: Exception) -> bool:
    return "cudaErrorInitializationError" in str(error)


def is_out_of_memory(error: object) -> bool:
    return isinstance(error, MemoryError) or any(name in str(error) for name in _OUT_OF_MEMORY)


def free_memory() -> str:
    """The current GPU and its free bytes, in words."""
    free, total = runtime.memGetInfo()
    limit = cupy.get_default_memory_pool().get_limit()
    words = f"cuda:{runtime.getDevice()}, where {free:,} of {total:,} bytes are free"
    return f"{words} and CuPy's pool is limited to {limit:,}" if limit else words


def explained(cause: object, doing: str) -> Exception:
    """What to raise for a library's error, or for the name of its status."""
    if is_out_of_memory(cause):
        return MemoryError(f"Ran out of memory while {doing} on {free_memory()}")
    return RuntimeError(f"CUDA failed with {cause} while {doing}")


def check(status: Any, doing: str) -> None:
    if status != driver.CUresult.CUDA_SUCCESS:
        raise explained(status.name, doing)


def with_room(doing: str, work: Callable[[], T]) -> T:
    """Call `work`, which takes memory outside CuPy's pool; again if the pool's idle memory is needed."""
    try:
        return work()
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
    cupy.get_default_memory_pool().free_all_blocks()
    try:
        return work()
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise explained(error, doing) from error
