"""compute-sanitizer, from the CUDA toolkit, finds no bad access and no race in any of our kernels."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tool", "verdict"), [("memcheck", "ERROR SUMMARY: 0 errors"), ("racecheck", "(0 errors, 0 warnings)")]
)
@pytest.mark.parametrize("architecture", ["", "75", "86"])
def test_clean(cuda, tool, verdict, architecture, monkeypatch):
    if int(architecture or 0) >= cuda._gpu.properties.capability:
        pytest.skip("This GPU is no newer than those kernels")
    monkeypatch.setenv("RAWKERNELS_CUDA_ARCH", architecture)
    if not shutil.which("compute-sanitizer"):
        pytest.skip("compute-sanitizer is not on the path")
    script = Path(__file__).with_name("every_kernel.py")
    # The bindings ask the driver for functions that it may lack; every call that matters raises in Python.
    options = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
    command = ["compute-sanitizer", *options, sys.executable, script]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0 and verdict in result.stdout, result.stdout[:6000] + result.stderr[-2000:]
