"""The SYCL back end: Intel GPUs and x86-64 CPUs, through dpctl and dpnp.

Importing this package needs neither. `python -m rawkernels.sycl` rebuilds the shipped kernels.
"""

import functools
import warnings

from .._backend import Backend, BackendUnavailableError
from . import runtime

_DRIVER_ADVICE = "the SYCL runtime lists no Intel GPU; install Intel's Level Zero or OpenCL driver for it"

#: The GPU's kernels, launch shapes and ordering on the CPU device: slow, and meant for tests.
_REHEARSAL = "cpu-as-gpu"

_devices = functools.cache(runtime.find_devices)


def hardware_present() -> bool:
    return runtime.intel_gpu_present()


def open_backend(device: str) -> Backend:
    """`device` is "cpu", "gpu", a GPU as "1" or "gpu:1", or "" for the first GPU or else the CPU."""
    devices = _devices()
    if not device:
        device = next(iter(devices))
        if device == "cpu" and hardware_present():
            warnings.warn(f"A GPU is present but will not be used: {_DRIVER_ADVICE}", stacklevel=4)
    name = "0" if device == "gpu" else device.removeprefix("gpu:")
    if name not in devices and not (name == _REHEARSAL and "cpu" in devices):
        known = ", ".join(f"'sycl:{known}'" for known in devices)
        advice = f" ({_DRIVER_ADVICE})" if name == "0" else ""
        raise BackendUnavailableError(f"backend: got 'sycl:{device}', expected one of {known}{advice}")
    return _open(name)


@functools.cache
def _open(name: str) -> Backend:
    from .backend import SyclBackend

    device = _devices()["cpu" if name == _REHEARSAL else name]
    return SyclBackend(device, f"sycl:{name}", as_gpu=name != "cpu")
