"""`rawkernels info`: what can run here, and what is missing."""

import importlib.metadata
import itertools
import platform
import warnings
from collections.abc import Iterator

import rawkernels
from rawkernels._backend import BackendUnavailableError
from rawkernels._select import NAMES, get_backend

_OPTIONAL = {
    "mpi4py": "training on several ranks; pip install mpi4py mpich",
    "torch": "rawkernels.model.torch",
    "jax": "rawkernels.model.jax",
}


def describe() -> Iterator[str]:
    yield f"rawkernels {rawkernels.__version__}, Python {platform.python_version()}, {platform.platform()}"
    yield "\nBack ends"
    for kind in NAMES:
        yield from _devices(kind)
    with warnings.catch_warnings(action="ignore"):  # the reasons stand above
        try:
            yield f"  The default is {get_backend().spec}"
        except (BackendUnavailableError, ValueError) as error:
            yield f"  RAWKERNELS_BACKEND cannot be used: {error}"
    yield "\nOptional packages"
    for package, purpose in _OPTIONAL.items():
        try:
            yield f"  {package:<9} {importlib.metadata.version(package)}"
        except importlib.metadata.PackageNotFoundError:
            yield f"  {package:<9} missing: needed only for {purpose}"


def _devices(kind: str) -> Iterator[str]:
    specs = (f"cuda:{number}" for number in itertools.count()) if kind == "cuda" else [kind]
    for found, spec in enumerate(specs):
        try:
            backend = get_backend(spec)
        except (BackendUnavailableError, ValueError) as error:
            if not found:
                yield f"  {kind:<9} missing: {error}"
            return
        yield f"  {backend.spec:<9} {backend.device}; {', '.join(dtype.name for dtype in backend.dtypes)}"
