"""Making a GPU current in this thread for a while.

`cudaSetDevice` creates a context, of some hundred megabytes. Going back with it would leave one on
GPU 0 for each process that uses another GPU, so the driver's own contexts are swapped instead.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cuda.bindings import driver
from cupy.cuda import runtime

from .errors import FORK_ADVICE, check, is_after_fork


@functools.cache
def _primary_context(number: int) -> Any:
    """The one that the runtime uses, and so CuPy, PyTorch and JAX."""
    status, device = driver.cuDeviceGet(number)
    check(status, f"finding cuda:{number}")
    status, context = driver.cuDevicePrimaryCtxRetain(device)
    if status != driver.CUresult.CUDA_SUCCESS:  # `check` would need a context to say what is free
        raise RuntimeError(f"CUDA failed with {status.name} while starting cuda:{number}")
    return context


def _set_context(context: Any) -> None:
    (status,) = driver.cuCtxSetCurrent(context)
    check(status, "changing the current GPU")


def make_current(number: int) -> Any:
    """Returns what `restore` takes."""
    try:
        if runtime.getDevice() == number:
            runtime.setDevice(number)  # it gives a new thread its context
            return None
    except runtime.CUDARuntimeError as error:
        if is_after_fork(error):
            raise RuntimeError(f"{error}; {FORK_ADVICE}") from None
        raise
    status, previous = driver.cuCtxGetCurrent()
    check(status, "asking for the current context")
    _set_context(_primary_context(number))
    return previous


def restore(previous: Any) -> None:
    if previous is not None:
        _set_context(previous)


@contextmanager
def on_device(number: int) -> Iterator[None]:
    previous = make_current(number)
    try:
        yield
    finally:
        restore(previous)
