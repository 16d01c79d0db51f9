"""Opening SYCL devices in tests that are about this back end alone."""

import os
import subprocess
import sys

import pytest

import rawkernels as rk


def open_sycl(device):
    """As with the `backend` fixture, an absent device is a failure if sycl was asked for."""
    chosen = os.environ.get("RAWKERNELS_TEST_BACKENDS")
    if chosen and "sycl" not in chosen:
        pytest.skip("RAWKERNELS_TEST_BACKENDS leaves out sycl")
    try:
        return rk.get_backend(f"sycl:{device}")
    except rk.BackendUnavailableError as error:
        (pytest.fail if chosen else pytest.skip)(f"The sycl back end is absent: {error}")


def start_python(code, **environment):
    """A new process, with none of the settings that opening a device has left in this one."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("OCL_", "SYCL_"))}
    kept.pop("RAWKERNELS_BACKEND", None)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", code], env=kept | environment, **pipes)


def printed(process):
    out, errors = process.communicate()
    assert process.returncode == 0, errors
    return out.strip()
