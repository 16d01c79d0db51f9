"""compute-sanitizer, from the CUDA toolkit, finds no bad access and no race in any of our kernels."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from rawkernels.cuda import compiler
from rawkernels.cuda.signature import kernel_names


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tool", "verdict"), [("memcheck", "ERROR SUMMARY: 0 errors"), ("racecheck", "(0 errors, 0 warnings)")]
)
def test_clean(cuda, tool, verdict):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("compute-sanitizer is not on the path")
    names = [name for path in compiler.source_folder().iterdir() for name in kernel_names(path.read_text())]
    ours = [word for name in names for word in ("--kernel-name", f"kne={name}")]
    script = Path(__file__).with_name("every_kernel.py")
    # The bindings ask the driver for functions that it may lack; every call that matters raises in Python.
    options = ["--tool", tool, "--error-exitcode", "1", "--report-api-errors", "no"]
    command = ["compute-sanitizer", *options, *ours, sys.executable, script]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0 and verdict in result.stdout, result.stdout[:6000] + result.stderr[-2000:]
