"""The cuda back end."""

from .._backend import Backend
from .._select import BackendUnavailableError


def hardware_present() -> bool:
    return False


def open_backend(device: str) -> Backend:
    raise BackendUnavailableError("this build has no cuda back end")
