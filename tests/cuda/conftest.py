"""Tests of the CUDA back end itself. Most need its libraries but no GPU; those that take `cuda` need one."""

import importlib.util
import os

import pytest

# In CI a missing library must fail the import, not hide these tests.
if not (os.environ.get("CI") or all(map(importlib.util.find_spec, ("cupy", "nvmath")))):
    collect_ignore_glob = ["test_*.py"]


@pytest.fixture
def cuda(backend, tmp_path):
    """The back end, with a file of product choices that is this test's own."""
    choices = backend._gpu.choices
    before = choices.path, choices.kernels
    choices.path, choices.kernels = tmp_path / "products.json", {}
    yield backend
    choices.path, choices.kernels = before
