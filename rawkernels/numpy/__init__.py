"""The NumPy back end: the reference for every operation, and the fallback where no other runs."""

from .._backend import Backend, BackendUnavailableError
from .backend import NumpyBackend

_BACKEND = NumpyBackend()


def open_backend(device: str) -> Backend:
    if device not in ("", "cpu", "0"):
        raise BackendUnavailableError(f"backend: got 'numpy:{device}', but NumPy has only the device 'cpu'")
    return _BACKEND


def hardware_present() -> bool:
    return True
