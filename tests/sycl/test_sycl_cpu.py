"""Opening the back end, and what is special about its CPU device."""

import itertools
import os

import numpy as np
import pytest
import torch
from support.closeness import assert_close
from support.packages import needs
from support.sycl_devices import open_sycl, printed, start_python

import rawkernels as rk
from rawkernels import sycl
from rawkernels._dtypes import FLOAT32
from rawkernels._records import Extent
from rawkernels.model import LayerConfig, TransformerLayer

ADAM = 65536, None  # chunk size and flag
SETTINGS = 0.1, 0.9, 0.999, 1e-8, 1, 1, 1, 0.0


@pytest.fixture
def cpu():
    return open_sycl("cpu")


def test_a_new_process_needs_no_setting_and_no_compiler(cpu, tmp_path):
    code = f"""
import dpnp  # too early to see the CPU driver, but importing alone must not list the devices
import rawkernels as rk
backend = rk.get_backend("sycl:cpu")
for dtype in backend.dtypes:
    g, p, m, v = (backend.asarray([start], dtype) for start in (1, 1, 0, 0))
    rk.multi_tensor_adam(*{ADAM}, [[g], [p], [m], [v]], *{SETTINGS})
    print(round(float(p[0]), 2))
"""
    process = start_python(code, PATH="", RAWKERNELS_CACHE_DIR=str(tmp_path))
    assert printed(process).split() == ["0.9"] * 3
    assert not any(tmp_path.iterdir())


def test_without_dpctl_the_error_says_what_to_install():
    code = """
import sys
sys.modules["dpctl"] = None
import rawkernels as rk
try:
    rk.get_backend("sycl")
except rk.BackendUnavailableError as error:
    print(error)
"""
    assert 'pip install ".[sycl]"' in printed(start_python(code))


def test_the_users_opencl_drivers_are_kept(cpu, monkeypatch):
    monkeypatch.setenv("OCL_ICD_FILENAMES", "theirs.so")
    for _ in range(2):
        sycl.runtime.register_cpu_driver()
    theirs, ours = os.environ["OCL_ICD_FILENAMES"].split(":")
    assert theirs == "theirs.so" and "libintelocl" in ours


def test_an_unknown_device_is_refused_with_the_known_ones(cpu):
    with pytest.raises(rk.BackendUnavailableError, match=r"got 'sycl:99', expected one of .*'sycl:cpu'"):
        rk.get_backend("sycl:99")


def test_passing_over_a_gpu_that_has_no_driver_says_why(cpu, monkeypatch):
    monkeypatch.setattr(sycl, "_devices", lambda: {"cpu": None})
    monkeypatch.setattr(sycl.runtime, "intel_gpu_present", lambda: True)
    with pytest.warns(UserWarning, match="Level Zero"):
        assert rk.get_backend("sycl") is cpu


@pytest.mark.parametrize("library", [np, torch])
def test_adam_updates_host_arrays_in_place(cpu, monkeypatch, library):
    monkeypatch.setenv("RAWKERNELS_BACKEND", "sycl:cpu")
    launched, launch = [], cpu.stream.launch
    monkeypatch.setattr(
        cpu.stream, "launch", lambda name, *a, **k: (launched.append(name), launch(name, *a, **k))
    )
    fills = library.ones, library.ones, library.zeros, library.zeros
    lists = [[fill(size, dtype=library.float32) for size in (3, 0, 70_001)] for fill in fills]
    rk.multi_tensor_adam(*ADAM, lists, *SETTINGS)
    assert launched == ["adam.adam"]
    np.testing.assert_allclose(np.concatenate(lists[1]), 0.9, rtol=1e-6)


@pytest.mark.parametrize("on_host", [False, True])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), list(itertools.product([1, 5], [1, 3], [1, 4])))
def test_products_with_sides_of_one_in_either_memory(cpu, on_host, rows, inputs, outputs):
    """A matrix with a side of 1 is both row-major and column-major, and dpnp goes by the order."""
    random = np.random.default_rng(0)
    shapes = (rows, inputs), (outputs, inputs), (rows, outputs)
    x, w, dy = host = [random.standard_normal(shape, np.float32) for shape in shapes]
    given = host if on_host else [cpu.asarray(array.tolist(), FLOAT32) for array in host]
    dx, dw, y = (np.empty(shape, FLOAT32) if on_host else cpu.empty(shape) for shape in shapes)
    with cpu.operations() as ops:
        ops.linear(given[0], given[1], None, y)
        ops.linear_grad_input(given[2], given[1], dx)
        ops.linear_grad_weight(given[2], given[0], dw, False)
    for name, actual, expected in ("y", y, x @ w.T), ("dx", dx, dy @ w), ("dw", dw, dy.T @ x):
        assert_close(name, cpu.to_numpy(actual), expected, 1e-6, floor=1)


def test_too_little_scratch_is_refused(cpu):
    with cpu.operations(cpu.empty(16, "uint8")) as ops, pytest.raises(ValueError, match="scratch: got 16"):
        ops.column_sum(cpu.zeros((4, 64)), cpu.zeros(64), False)


@pytest.mark.parametrize("device", ["cpu", "cpu-as-gpu"])
def test_memory_is_linear_in_the_sequence_length(device):
    backend = open_sycl(device)
    layer = TransformerLayer(LayerConfig(hidden_size=768, num_heads=12), backend=backend, dtype="float32")
    assert layer.workspace_size(1, 4096) <= 8.5 * layer.workspace_size(1, 512)
    assert backend.attention_bits_size(Extent(4096, 1, 4096, 768, 12, 3072, FLOAT32)) == 0


def test_the_cpu_benchmarks_run_and_check_their_results_at_toy_size(cpu, capsys):
    needs("psutil")
    from benchmarks import cpu as benchmarks

    assert benchmarks.main(["--smoke", "layer-short", "adam"]) == 0
    assert capsys.readouterr().out.count("ms, PyTorch") == 2


def test_finished_products_leave_no_memory_behind(cpu):
    """In a new process, which has no freed memory to hide a leak in."""
    code = """
import psutil, rawkernels as rk
from rawkernels.sycl.onemkl import multiply
backend = rk.get_backend("sycl:cpu")
x, out = backend.zeros((8, 8)), backend.zeros((8, 8))
for count in 3_000, 10_000:
    for _ in range(count):
        multiply(backend.stream, x, x, out, False, True)
    print(psutil.Process().memory_info().rss)
"""
    before, after = map(int, printed(start_python(code)).split())
    assert after - before < 2**20
