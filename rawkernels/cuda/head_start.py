"""Starting the driver and a GPU's context in a thread, while Python imports CuPy. Each takes as long."""

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_NOT_INITIALIZED = 3  # a CUresult


@contextmanager
def head_start(driver: ctypes.CDLL, number: int) -> Iterator[None]:
    """Only if nothing has used CUDA yet. Whatever fails here fails again, with a message, in the block."""
    device, context = ctypes.c_int(), ctypes.c_void_p()
    if driver.cuCtxGetCurrent(ctypes.byref(context)) != _NOT_INITIALIZED:
        yield
        return

    def start() -> None:
        if not driver.cuInit(0) and not driver.cuDeviceGet(ctypes.byref(device), number):
            driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)

    thread = threading.Thread(target=start, name="rawkernels-cuda-start")
    try:
        thread.start()
    except RuntimeError:  # Python is shutting down
        yield
        return
    try:
        yield
    finally:
        thread.join()
        if context:  # it lives on if the block has taken it too
            driver.cuDevicePrimaryCtxRelease_v2(device)
