"""Finding Intel's runtime among the installed wheels, and the devices that it offers."""

import os
from importlib import metadata
from pathlib import Path
from typing import Any

from .._backend import BackendUnavailableError

INSTALL = 'pip install ".[sycl]" in the rawkernels folder (Linux on x86-64; about 3 GB on disk)'

_INTEL = "0x8086"
_DRIVERS = "OCL_ICD_FILENAMES"


def installed_library(distribution: str, name: str) -> Path | None:
    try:
        files = metadata.files(distribution) or []
    except metadata.PackageNotFoundError:
        return None
    return next((Path(file.locate()).resolve() for file in files if file.name == name), None)


def intel_gpu_present() -> bool:
    vendors = Path("/sys/class/drm").glob("renderD*/device/vendor")
    return any(vendor.read_text().strip() == _INTEL for vendor in vendors)


def register_cpu_driver() -> None:
    """The wheel's CPU driver is in no list that OpenCL reads. This must precede any device query."""
    drivers = [path for path in os.environ.get(_DRIVERS, "").split(os.pathsep) if path]
    if any(Path(path).name.startswith("libintelocl.so") for path in drivers):
        return
    if driver := installed_library("intel-opencl-rt", "libintelocl.so"):
        os.environ[_DRIVERS] = os.pathsep.join([*drivers, str(driver)])


def find_devices() -> dict[str, Any]:
    """Intel GPUs as "0", "1" and so on, and then "cpu"."""
    register_cpu_driver()
    try:
        import dpctl
        import dpnp  # noqa: F401
    except ImportError as error:
        raise BackendUnavailableError(f"the sycl back end needs dpnp ({error}). Run {INSTALL}") from error

    def intel_gpus(driver: str) -> list[Any]:
        return [gpu for gpu in dpctl.get_devices(driver, "gpu") if "intel" in gpu.vendor.lower()]

    # Both drivers may list the same card.
    devices = {str(i): gpu for i, gpu in enumerate(intel_gpus("level_zero") or intel_gpus("opencl"))}
    if cpus := dpctl.get_devices("opencl", "cpu"):
        devices["cpu"] = cpus[0]
    if not devices:
        raise BackendUnavailableError(
            "the SYCL runtime lists no device. It looks only once, so call rawkernels.get_backend before"
            f" using dpnp or dpctl, and check ONEAPI_DEVICE_SELECTOR. For its CPU driver, run {INSTALL}"
        )
    return devices
