"""Choosing a back end by name, or the best one present."""

import copyreg
import functools
import importlib
import os
import threading
import warnings
from collections.abc import Callable

from ._backend import Backend, BackendUnavailableError

#: Best first. Each is a sub-package with `open_backend(device)` and `hardware_present()`.
NAMES = ("cuda", "sycl", "numpy")

_opening = threading.RLock()  # two threads must get one back end, since it holds the device's lock


def get_backend(name: str | Backend | None = None) -> Backend:
    """The back end called `name`: "cuda", "cuda:1", "sycl", "sycl:cpu" or "numpy".

    With no name it is the one in RAWKERNELS_BACKEND, or else the best one present.
    """
    if name is None:
        name = os.environ.get("RAWKERNELS_BACKEND") or "auto"
    if not isinstance(name, str):
        if isinstance(name, Backend):
            return name
        raise TypeError(f"backend: got {name!r}, expected a back end or a name such as 'cuda'")
    name = name.strip().lower()
    return _best() if name == "auto" else _open(name)


def _open(name: str) -> Backend:
    kind, _, device = name.partition(":")
    if kind not in NAMES:
        raise ValueError(f"backend: got {name!r}, expected one of {', '.join(NAMES)}")
    package = importlib.import_module(f".{kind}", __package__)
    with _opening:
        backend: Backend = package.open_backend(device)
    copyreg.pickle(type(backend), _by_name)
    return backend


def _by_name(backend: Backend) -> tuple[Callable[[str], Backend], tuple[str]]:
    """A copy of a back end is that back end, and a pickle is its name."""
    return get_backend, (backend.spec,)


@functools.cache
def _best() -> Backend:
    for kind in NAMES[:-1]:
        try:
            return _open(kind)
        except BackendUnavailableError as error:
            if importlib.import_module(f".{kind}", __package__).hardware_present():
                warnings.warn(f"A GPU is present but will not be used: {error}", stacklevel=3)
    return _open(NAMES[-1])
