"""Living beside what is already installed: the bounds, the advice, and the first notebook's set-up cell."""

import importlib.metadata
import importlib.util
import json
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest
from lowest_versions import PROJECT, requirements
from packaging.requirements import Requirement

from rawkernels import _host, cuda

#: Versions that our requirements must admit, so that pip leaves them in place.
NEIGHBOURS = {
    "Colab": "numpy 2.1.3, scipy 1.16.3, torch 2.11.0+cu130, transformers 5.21.0, tokenizers 0.23.3,"
    " huggingface_hub 1.33.0, jax 0.11.1",
    "an earlier Colab": "numpy 2.0.2, torch 2.10.0+cu128, transformers 5.0.0, tokenizers 0.22.2",
    "Transformers 4": "torch 2.6.0, transformers 4.57.6, tokenizers 0.22.2, huggingface_hub 0.36.2",
    "PyTorch on a later CUDA": "cuda-toolkit 13.2.2, nvidia-cublas 13.4.3.11, cuda-bindings 13.2.0",
    "PyTorch for XPU": "intel-sycl-rt 2026.0.0, intel-opencl-rt 2026.0.0",
}


@pytest.mark.parametrize("neighbour", NEIGHBOURS)
def test_the_bounds_admit(neighbour):
    ours = list(
        map(Requirement, PROJECT["dependencies"] + requirements("transformers", "jax", "cuda13", "sycl"))
    )
    for name, version in map(str.split, NEIGHBOURS[neighbour].split(",")):
        admitted = [version in each.specifier for each in ours if each.name == name]
        assert admitted and all(admitted), (name, version)


class Exporter:
    """Another library's array, which gives DLPack's flags only if it is `versioned`."""

    def __init__(self, array, versioned):
        self.array, self.versioned = array, versioned

    def __dlpack_device__(self):
        return 1, 0

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options if self.versioned else {})


@pytest.mark.parametrize("versioned", [False, True])
def test_a_borrowed_array_is_writable_on_any_numpy_and_from_any_pytorch(versioned):
    array = np.zeros((2, 4))
    _host.borrow_host(Exporter(array[:, ::2], versioned))[:] = 1
    assert array.tolist() == [[1, 0, 1, 0]] * 2


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.1.0", reason="It cannot export read-only arrays")
def test_a_read_only_array_stays_so():
    assert not _host.borrow_host(Exporter(np.broadcast_to(np.zeros(2), (2,)), True)).flags.writeable


def pretend_installed(monkeypatch, packages):
    """`packages` has each one's version, then its requirements."""

    def distributions(name):
        version, *requires = packages[name].split() if name in packages else [None]
        return [types.SimpleNamespace(name=name, version=version, requires=requires)] if version else []

    monkeypatch.setattr(importlib.metadata, "distributions", distributions)


@pytest.mark.parametrize(
    ("driver", "packages", "extra"),
    [
        (13000, {}, "cuda13"),
        (13000, {"torch": "2.11.0+cu128"}, "cuda12"),
        (13000, {"torch": "2.6.0 filelock nvidia-cudnn-cu12==9.1.0.70"}, "cuda12"),
        (13000, {"torch": "2.11.0 nvidia-cudnn-cu13", "cupy-cuda12x": "14.0.1"}, "cuda13"),
        (13000, {"torch": "2.13.0+cpu", "cupy-cuda12x": "14.0.1"}, "cuda12"),
        (12080, {"torch": "2.11.0+cu130"}, "cuda12"),
    ],
)
def test_advice_follows_the_cuda_that_is_installed(monkeypatch, driver, packages, extra):
    pretend_installed(monkeypatch, packages)
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    monkeypatch.setattr(cuda, "_driver_version", lambda: driver)
    assert f"[{extra}]" in cuda._install_advice()


@pytest.mark.parametrize(("card", "name"), [("13", "rawkernels[cuda13]"), ("", "rawkernels")])
@pytest.mark.parametrize("start", [".", "clone"])
def test_the_set_up_cell_installs_a_clone_and_holds_colabs_packages(tmp_path, monkeypatch, card, name, start):
    cells = json.loads((Path(__file__).parents[2] / "notebooks/1-fine-tune.ipynb").read_text())["cells"]
    source, commands = "".join(next(cell for cell in cells if cell["cell_type"] == "code")["source"]), []
    for folder in "rawkernels/cuda_src", "notebooks":
        (tmp_path / "clone" / folder).mkdir(parents=True)

    def run(command, **options):
        commands.append(command)
        return subprocess.CompletedProcess(command, 0, card)

    monkeypatch.chdir(tmp_path / start)
    monkeypatch.setattr(subprocess, "run", run)
    exec(source, {})
    assert not commands
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    pretend_installed(monkeypatch, {"numpy": "2.1.3", "torch": "2.11.0+cu130"})
    exec(source, {})
    expected = [
        "pip",
        "install",
        f"{name} @ {(tmp_path / 'clone').as_uri()}",
        "numpy==2.1.3",
        "torch==2.11.0+cu130",
    ]
    assert commands[-1][2:] == expected
