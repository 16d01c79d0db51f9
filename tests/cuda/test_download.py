"""Downloads through CuPy's own pool, with ordinary memory in place of pinned and of the device's."""

import ctypes
from contextlib import contextmanager
from types import SimpleNamespace

import cupy
import numpy as np
import pytest
from cupy.cuda import runtime

from rawkernels._dtypes import BFLOAT16
from rawkernels.cuda.common import download


class Memory:
    def __init__(self, size):
        self._bytes = np.empty(size, np.uint8)
        self.ptr, self.size = self._bytes.ctypes.data, size


@pytest.fixture
def calls(monkeypatch):
    calls = []

    class Event:
        def __init__(self, disable_timing):
            pass

        def synchronize(self):
            calls.append("wait")

        def __del__(self):
            calls.append("destroy")

    @contextmanager
    def on_device(number):
        calls.append(f"enter {number}")
        yield
        calls.append("leave")

    def allocate(size):
        return cupy.cuda.PinnedMemoryPointer(Memory(size), 0)

    stream = SimpleNamespace(ptr=0, record=lambda event: event)
    monkeypatch.setattr(download, "_POOL", cupy.cuda.PinnedMemoryPool(allocate))
    monkeypatch.setattr(download, "on_device", on_device)
    monkeypatch.setattr(cupy.cuda, "Event", Event)
    monkeypatch.setattr(cupy.cuda, "get_current_stream", lambda: stream)
    monkeypatch.setattr(runtime, "memcpyAsync", lambda *arguments: ctypes.memmove(*arguments[:3]))
    return calls


def start(values):
    memory = cupy.cuda.UnownedMemory(values.ctypes.data, values.nbytes, values, 3)
    return download.Download(cupy.ndarray(values.shape, values.dtype, cupy.cuda.MemoryPointer(memory, 0)), 3)


@pytest.mark.parametrize("called", [True, False])
def test_the_event_ends_on_its_own_gpu(calls, called):
    fetch = start(np.ones(3))
    if called:
        fetch()
    del fetch
    assert calls == ["enter 3", "wait", "destroy", "leave"]


def test_memory_is_used_again_only_after_its_last_view(calls):
    row = start(np.arange(6).astype(BFLOAT16).reshape(2, 3))()[1]
    start(np.zeros(6, BFLOAT16))()
    assert row.tolist() == [3, 4, 5] and download._POOL.n_free_blocks() == 1
    del row
    assert download._POOL.n_free_blocks() == 2
