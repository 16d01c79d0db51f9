"""The CUDA back end: CuPy arrays, and one launcher for each source in `cuda_src`.

Nothing here imports CuPy until a back end is opened.
"""

import atexit
import ctypes
import functools
import importlib
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from .._backend import Backend, BackendUnavailableError
from .head_start import head_start

_MODULES = ("cupy", "cuda.bindings.nvrtc", "nvmath.bindings.cublasLt")
_CUPY_CACHE = "CUPY_CACHE_DIR"


def _driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None


def _driver_version() -> int | None:
    """Such as 13000; None without NVIDIA's driver."""
    if not (driver := _driver()):
        return None
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    return version.value


def hardware_present() -> bool:
    return _driver_version() is not None and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1")


def device_count() -> int:
    """0 if CUDA cannot run here; `open_backend` then says why."""
    try:
        _require_libraries()
        return int(sys.modules["cupy"].cuda.runtime.getDeviceCount())
    except RuntimeError:
        return 0


def open_backend(device: str) -> Backend:
    if device and not device.isdecimal():
        raise ValueError(f"backend: got 'cuda:{device}', expected 'cuda' or a device number such as 'cuda:1'")
    if "cupy" not in sys.modules and find_spec("cupy") and (driver := _driver()):
        with head_start(driver, int(device or 0)):
            return _open_or_explain(device)
    return _open_or_explain(device)


def _open_or_explain(device: str) -> Backend:
    _require_libraries()
    try:
        return _open(int(device) if device else sys.modules["cupy"].cuda.runtime.getDevice())
    except BackendUnavailableError:
        raise
    except (RuntimeError, OSError, MemoryError) as error:
        raise BackendUnavailableError(f"CUDA could not start: {error}{_advice_for(error)}") from error


@functools.cache
def _open(index: int) -> Backend:
    from .backend import CudaBackend
    from .device import open_device

    return CudaBackend(open_device(index))


def _installed_cuda() -> int | None:
    """The major version that PyTorch, or else CuPy, was built for. Reading it imports neither."""
    from importlib import metadata  # slow to import

    if version := getattr(getattr(sys.modules.get("torch"), "version", None), "cuda", None):
        return int(version.partition(".")[0])
    for name in "torch", "cupy-cuda12x", "cupy-cuda13x":
        for package in metadata.distributions(name=name):
            # As in "cupy-cuda12x", "2.11.0+cu128" or "nvidia-cudnn-cu12".
            about = " ".join([name, package.version, *(package.requires or ())])
            if found := re.search(r"\bcu(?:da)?(1[23])", about):
                return int(found[1])
    return None


def _install_advice() -> str:
    """A driver also runs older versions of CUDA, and the libraries of two cannot share an environment."""
    major = 13 if (_driver_version() or 0) >= 13000 and _installed_cuda() != 12 else 12
    return f'run `pip install ".[cuda{major}]"` in the project folder'


def _advice_for(error: Exception) -> str:
    from .errors import FORK_ADVICE, is_after_fork, is_out_of_memory

    if is_out_of_memory(error):
        return "; other programs hold all of the GPU's memory"
    if is_after_fork(error):
        return f"; {FORK_ADVICE}"
    return "" if "cudaErrorNoDevice" in str(error) else f"; {_install_advice()}"


@functools.cache
def _require_libraries() -> None:
    if _driver_version() is None:
        raise BackendUnavailableError(
            "CUDA needs an NVIDIA GPU and its driver, which was not found,"
            f' and `pip install ".[cuda{_installed_cuda() or 13}]"`'
        )
    for name in _MODULES:
        try:
            with _somewhere_for_cupy_to_cache():
                importlib.import_module(name)
        except (ImportError, OSError) as error:
            raise BackendUnavailableError(f"CUDA needs {name} ({error}); {_install_advice()}") from error


@contextmanager
def _somewhere_for_cupy_to_cache() -> Iterator[None]:
    """Importing CuPy fails unless it can make a folder in the home, although we compile nothing with it."""
    folder = os.path.expanduser("~/.cupy/kernel_cache")
    if "cupy" in sys.modules or _CUPY_CACHE in os.environ or _can_make(folder):
        yield
        return
    os.environ[_CUPY_CACHE] = tempfile.mkdtemp(prefix="cupy-")
    atexit.register(shutil.rmtree, os.environ[_CUPY_CACHE], ignore_errors=True)
    try:
        yield
    finally:
        del os.environ[_CUPY_CACHE]


def _can_make(folder: str) -> bool:
    if not os.path.isabs(folder):  # there is no home
        return False
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError:
        return False
    return True
