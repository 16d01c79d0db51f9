"""The back end under test, and what CuPy can tell about it."""

import functools
import gc
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

import rawkernels

from ..inputs import Arrays
from ..worker import Bench

_SPIN = """extern "C" __global__ void spin(long long cycles) {
    for (long long start = clock64(); clock64() - start < cycles;) {}
}"""


def open_backend(bench: Bench) -> rawkernels.Backend:
    if bench.on_gpu:
        _stream().use()
    return rawkernels.get_backend(bench.backend_name)


@functools.cache
def _stream() -> Any:
    """All our work goes here, because the default stream cannot be captured."""
    import cupy

    return cupy.cuda.Stream(non_blocking=True)


def graphed(bench: Bench, work: Callable[[], object]) -> Callable[[], object]:
    """`work` as a CUDA graph, as the peers are. It must have run once, so that it compiles nothing now."""
    if not bench.on_gpu:
        return work
    stream = _stream()
    stream.synchronize()
    stream.begin_capture()
    try:
        work()
    finally:
        graph = stream.end_capture()

    def replay(work: object = work) -> None:  # the graph uses arrays that only `work` keeps alive
        graph.launch(stream)

    return replay


def poisoned(backend: rawkernels.Backend, shape: tuple[int, ...], dtype: str) -> Any:
    """An output that fails its check unless all of it is written."""
    return backend.asarray(np.full(shape, np.nan, dtype))


def fetch(backend: rawkernels.Backend, arrays: Mapping[str, Any]) -> Arrays:
    return {name: backend.to_numpy(array) for name, array in arrays.items()}


def release_memory(bench: Bench) -> None:
    """Give the card back whatever is no longer in use."""
    gc.collect()
    if bench.on_gpu:
        import cupy

        cupy.cuda.runtime.deviceSynchronize()
        cupy.get_default_memory_pool().free_all_blocks()


def held_gigabytes() -> float:
    """All that CuPy's pool has taken from the card: no less than the peak since `release_memory`."""
    import cupy

    return float(cupy.get_default_memory_pool().total_bytes()) / 1e9


def count_allocations(work: Callable[[], object]) -> int:
    """How often `work` asks for device memory, even if the pool has it at hand."""
    import cupy

    requests = []

    class Counter(cupy.cuda.MemoryHook):  # type: ignore[misc]
        name = "Counter"

        def malloc_preprocess(self, **request: int) -> None:
            requests.append(request)

    with Counter():
        work()
    return len(requests)


def waits_for_device(work: Callable[[], object]) -> bool | None:
    """Whether `work` outlasts a kernel of about 0.3 s queued before it; None if that is over too soon."""
    import cupy

    spin = cupy.RawKernel(_SPIN, "spin")  # kept until the end: unloading a kernel waits for the device
    spin((1,), (1,), (np.int64(600_000_000),))
    spun = _stream().record()
    if spun.done:
        return None
    work()
    return bool(spun.done)
