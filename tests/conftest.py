"""Runs each test that takes `backend` on every back end.

An absent back end skips its tests. RAWKERNELS_TEST_BACKENDS=cuda,numpy selects some, and then an absent
one fails. Tests marked `gpu` have shapes that are too heavy for a CPU, and run only on CUDA.
"""

import functools
import os
import re

import pytest

import rawkernels as rk
from rawkernels._dtypes import as_dtype
from rawkernels.model._training import history, loop

CHOSEN = [name.strip() for name in os.environ.get("RAWKERNELS_TEST_BACKENDS", "").split(",") if name.strip()]

# These take longest. They go first, so that parallel workers end together.
LONGEST = re.compile(r"test_(compile|notebooks|data_parallel|wheel|benchmarks|train|checkpoints|sycl_\w+)")
PLOTS = {(history, "plot_training"): history.plot_training, (loop, "plot_confusions"): loop.plot_confusions}


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: too heavy for a CPU, so run only on the CUDA back end")


def pytest_collection_modifyitems(config, items):
    def too_heavy(item):
        name = item.callspec.params.get("backend", "cuda") if hasattr(item, "callspec") else "cuda"
        return item.get_closest_marker("gpu") and not name.startswith("cuda")

    config.hook.pytest_deselected(items=[item for item in items if too_heavy(item)])
    items[:] = [item for item in items if not too_heavy(item)]
    if hasattr(config, "workerinput"):
        items.sort(key=lambda item: not LONGEST.fullmatch(item.path.stem))


@functools.cache
def _open(name):
    try:
        return rk.get_backend(name)
    except rk.BackendUnavailableError as error:
        return str(error)


@pytest.fixture(scope="session", params=CHOSEN or ["numpy", "sycl", "cuda"])
def backend(request):
    opened = _open(request.param)
    if isinstance(opened, str):
        (pytest.fail if CHOSEN else pytest.skip)(f"The {request.param} back end is absent: {opened}")
    return opened


@pytest.fixture(params=["fp32", "fp16", "bf16"])
def dtype(request, backend):
    if as_dtype(request.param) not in backend.dtypes:
        pytest.skip(f"The {backend.name} back end does not compute in {request.param}")
    return as_dtype(request.param)


@pytest.fixture
def device(backend, monkeypatch):
    """The PyTorch device whose tensors go to `backend`, with its generator seeded."""
    import torch

    monkeypatch.setenv("RAWKERNELS_BACKEND", backend.spec)
    torch.manual_seed(0)
    if backend.name == "cuda" and not torch.cuda.is_available():
        pytest.skip("This PyTorch was built without CUDA")
    return torch.device(backend.spec if backend.name == "cuda" else "cpu")


@pytest.fixture(scope="module", autouse=True)
def without_plots():
    """Drawing is three quarters of a tiny run, so in this process only tests that take `plots` do it."""
    with pytest.MonkeyPatch.context() as patch:
        for place in PLOTS:
            patch.setattr(*place, lambda *arguments: None)
        yield


@pytest.fixture
def plots(monkeypatch):
    for place, plot in PLOTS.items():
        monkeypatch.setattr(*place, plot)
