"""One GPU: what it can run, and the kernels that are loaded on it."""

import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import cupy
from cupy.cuda import runtime

from .._select import BackendUnavailableError
from . import compiler
from .cublas import Cublas
from .kernel import Entry, Kernel, load_module
from .products import Choices
from .stream import current_stream
from .timeline import Timeline

#: The kernel families, by the architecture that they first run on. Those of 90 run on no other.
PLAIN, AMPERE, HOPPER = 75, 80, 90


class Properties(NamedTuple):
    number: int
    name: str
    capability: int  # such as 86
    multiprocessors: int
    family: int

    @property
    def target(self) -> str:
        return f"sm_{self.capability}" + "a" * (self.family == HOPPER)


def kernel_family(capability: int, forced: str = "") -> int:
    """The best family for a GPU, or the older one that RAWKERNELS_CUDA_ARCH names."""
    usable = [f for f in (PLAIN, AMPERE) if f <= capability] + [HOPPER] * (capability == HOPPER)
    if not forced:
        return usable[-1]
    names = {str(family): family for family in usable}
    if (name := forced.removeprefix("sm_").removesuffix("a")) not in names:
        raise ValueError(
            f"RAWKERNELS_CUDA_ARCH: got {forced!r}, expected one of {', '.join(names)} on this GPU"
        )
    return names[name]


def open_device(index: int) -> "Device":
    if index >= (count := runtime.getDeviceCount()):
        raise BackendUnavailableError(f"There is no cuda:{index}: this process sees {count} GPU(s)")
    found = runtime.getDeviceProperties(index)
    name, capability = found["name"].decode(), 10 * found["major"] + found["minor"]
    if capability < PLAIN:
        raise BackendUnavailableError(f"{name} is sm_{capability}, and the kernels need sm_{PLAIN} or later")
    family = kernel_family(capability, os.environ.get("RAWKERNELS_CUDA_ARCH", ""))
    compiler.nvrtc_version()  # a missing library should show now
    with cupy.cuda.Device(index):
        return Device(Properties(index, name, capability, found["multiProcessorCount"], family), Cublas())


class Device:
    """As a context manager it makes this GPU current, and keeps other threads from queueing work on it."""

    def __init__(self, properties: Properties, cublas: Cublas) -> None:
        self.properties, self.cublas = properties, cublas
        library = f"cublasLt {cublas.version}" + " tf32" * cublas.allow_tf32
        self.choices = Choices(f"{properties.name} sm_{properties.family} {library}")
        self.timeline: Timeline | None = None  # while a profile is taken
        self.wanted: set[Entry] | None = None  # while launches are only collected
        self.tuning: dict[str, dict[str, float]] | None = None  # while tuning: times by product and kernel
        self.generation = 0  # rises when kernels or choices change, so that graphs are recorded again
        self._modules: dict[compiler.Variant, Any] = {}
        self._kernels: dict[Entry, Kernel] = {}
        self._retired: list[Any] = []
        self._side_streams: dict[int, tuple[Any, Any]] = {}
        self._capture_stream: Any = None
        self._lock = threading.RLock()
        self._previous: list[int] = []

    def __enter__(self) -> None:
        previous = runtime.getDevice()
        runtime.setDevice(self.properties.number)  # even if equal: it gives a new thread its context
        self._lock.acquire()
        self._previous.append(previous)

    def __exit__(self, *error: object) -> None:
        previous = self._previous.pop()
        self._lock.release()
        if previous != self.properties.number:
            runtime.setDevice(previous)

    def kernel(self, entry: Entry) -> Kernel:
        if entry not in self._kernels:
            self.load([entry])
        return self._kernels[entry]

    def load(self, entries: Iterable[Entry]) -> None:
        """Compiles what is missing, side by side."""
        missing = [entry for entry in entries if entry not in self._kernels]
        variants = list({entry.variant for entry in missing} - self._modules.keys())
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            cubins = pool.map(lambda variant: compiler.cubin(variant, self.properties.target), variants)
            self._modules.update(zip(variants, map(load_module, variants, cubins), strict=True))
        for entry in missing:
            self._kernels[entry] = Kernel(
                entry, self._modules[entry.variant], self.properties.family == HOPPER
            )

    def capture(self, work: Callable[[], None]) -> Any:
        """`work` as a graph. A first pass only collects its kernels, so that they compile side by side."""
        with self:
            wanted: set[Entry] = set()
            self.wanted = wanted
            try:
                work()
            finally:
                self.wanted = None
            self.load(wanted)
            if self._capture_stream is None:
                self._capture_stream = cupy.cuda.Stream(non_blocking=True)
            with current_stream(self._capture_stream) as stream:
                stream.begin_capture()
                try:
                    work()
                finally:
                    graph = stream.end_capture()
        return graph

    def choose(self, product: str, kernel: str | None) -> None:
        self.choices.store(product, kernel)
        self.generation += 1

    def forget_kernels(self) -> None:
        self._retired.append((self._modules, self._kernels))  # queued work may still run their code
        self._modules, self._kernels = {}, {}
        self.generation += 1

    def side_stream(self, stream: int) -> tuple[Any, Any]:
        """A stream's partner and an event to order the two. A shared one would be drawn into captures."""
        if stream not in self._side_streams:
            event = cupy.cuda.Event(disable_timing=True)
            self._side_streams[stream] = cupy.cuda.Stream(non_blocking=True), event
        return self._side_streams[stream]
