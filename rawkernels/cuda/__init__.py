"""The CUDA back end: CuPy arrays, and one launcher for each source in `cuda_src`.

Nothing here imports CuPy until a back end is opened.
"""

import ctypes
import functools
import importlib
import os
import sys

from .._backend import Backend
from .._select import BackendUnavailableError

_MODULES = ("cupy", "cuda.bindings.nvrtc", "nvmath.bindings.cublasLt")


def _driver_version() -> int | None:
    """Such as 13000; None without NVIDIA's driver."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    return version.value


def hardware_present() -> bool:
    return _driver_version() is not None and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")


def open_backend(device: str) -> Backend:
    if device and not device.isdecimal():
        raise ValueError(f"backend: got 'cuda:{device}', expected 'cuda' or a device number such as 'cuda:1'")
    return _open(int(device) if device else _cupy_device())


@functools.cache
def _require_libraries() -> str:
    """The advice to give if one of them turns out to be broken."""
    version = _driver_version()
    if version is None:
        raise BackendUnavailableError(
            'CUDA needs an NVIDIA GPU and its driver, which was not found, and `pip install ".[cuda13]"`'
        )
    advice = f'run `pip install ".[cuda{13 if version >= 13000 else 12}]"` in the project folder'
    for name in _MODULES:
        try:
            importlib.import_module(name)
        except ImportError as error:
            raise BackendUnavailableError(f"CUDA needs {name} ({error}); {advice}") from error
    return advice


def _cupy_device() -> int:
    _require_libraries()
    try:
        return int(sys.modules["cupy"].cuda.runtime.getDevice())
    except RuntimeError as error:
        raise BackendUnavailableError(f"CUDA found no usable GPU: {error}") from error


@functools.cache
def _open(index: int) -> Backend:
    advice = _require_libraries()
    from .backend import CudaBackend
    from .device import open_device

    try:
        return CudaBackend(open_device(index))
    except BackendUnavailableError:
        raise
    except (RuntimeError, OSError) as error:
        raise BackendUnavailableError(f"CUDA could not start ({error}); {advice}") from error
