"""Processes with no toolkit and an empty cache, and those whose current GPU is not their data's."""

import os
import subprocess
import sys

import cupy
import numpy as np
import pytest
from support.closeness import assert_same_bits

import rawkernels as rk
from rawkernels.model import LayerConfig, TransformerLayer

pytestmark = pytest.mark.gpu

ADAM_STEP = """
import rawkernels as rk
backend = rk.get_backend("cuda")
for dtype in backend.dtypes:
    lists = [[backend.asarray([start], dtype)] for start in (1, 1, 0, 0)]
    rk.multi_tensor_adam(65536, None, lists, 0.1, 0.9, 0.999, 1e-8, 1, 1, 1, 0.0)
    print(round(float(backend.to_numpy(lists[1][0])[0]), 2))
"""
DIE_BEFORE_STORING = "import os; os.replace = lambda *paths: os.kill(os.getpid(), 9)"


def test_no_toolkit_and_two_processes_after_one_was_killed_compiling(backend, tmp_path):
    variables = {name: value for name, value in os.environ.items() if name not in ("CUDA_HOME", "CUDA_PATH")}
    variables |= {"PATH": "", "RAWKERNELS_CACHE_DIR": str(tmp_path), "CUPY_CACHE_DIR": str(tmp_path / "cupy")}

    def start(code):
        return subprocess.Popen(
            [sys.executable, "-c", code], env=variables, stdout=subprocess.PIPE, text=True
        )

    victim = start(f"import rawkernels.cuda.backend; {DIE_BEFORE_STORING}{ADAM_STEP}")
    assert victim.communicate()[0] == "" and victim.returncode == -9
    assert any(tmp_path.rglob("*.partial")) and not any(tmp_path.rglob("*.bin"))
    for process in [start(ADAM_STEP), start(ADAM_STEP)]:
        assert process.communicate()[0].split() == ["0.9"] * len(backend.dtypes)


def test_data_on_another_gpu_than_the_current_one(backend):
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("This needs two GPUs")
    other = rk.get_backend("cuda:1")
    x = np.random.default_rng(0).standard_normal((2, 50, 128)).astype(np.float16)

    def results(current):
        with cupy.cuda.Device(current):
            layer = TransformerLayer(LayerConfig(128, 2), other, "float16")
            arrays = {"y": layer.forward(other.asarray(x)), "dx": layer.backward(x), **layer.grads}
            lists = [[other.asarray([start], "float32")] for start in (1, 1, 0, 0)]
            rk.multi_tensor_adam(65536, None, lists, 0.1, 0.9, 0.999, 1e-8, 1, 1, 1, 0.0)
            assert other.to_numpy(lists[1][0]) == pytest.approx([0.9], 1e-5)
            assert {array.device.id for array in arrays.values()} == {1}
            arrays = {name: other.to_numpy(array) for name, array in arrays.items()}
            assert cupy.cuda.runtime.getDevice() == current
        return arrays

    actual, expected = results(current=0), results(current=1)
    for name in expected:
        assert_same_bits(name, actual[name], expected[name])
