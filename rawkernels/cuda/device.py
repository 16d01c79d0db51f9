"""One GPU: what it can run, and the kernels that are loaded on it."""

import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any, NamedTuple

import cupy
from cupy.cuda import runtime

from .._backend import BackendUnavailableError
from . import compiler
from .context import make_current, on_device, restore
from .cublas import Cublas
from .errors import with_room
from .kernel import Entry, Kernel, load_module, source_text
from .optim.tally import Tally
from .products import Choices, Times
from .stream import current_stream
from .timeline import Timeline

#: The kernel families, by the architecture that they first run on. Those of 90 run on no other.
TURING, AMPERE, HOPPER = 75, 80, 90
ADA = 89  # the first with FP8

_FORCIBLE = (75, 80, 86, 89)
_SHARED_KB = {75: 64, 80: 164, 87: 164, 90: 228, 100: 228, 103: 228, 110: 228}

_CONCURRENCY_FAULT = range(120800, 130300)  # cuBLASLt 12.8 up to 13.3, which came with CUDA 13.2
_EARLY_START_DRIVER = 12030  # the first whose graphs can hold a kernel that starts early


class CaptureSpoiledError(RuntimeError):
    """CUDA gave up a capture, as it does when any thread waits for the whole device meanwhile."""


class Properties(NamedTuple):
    number: int
    name: str
    capability: int  # such as 86
    multiprocessors: int
    architecture: int  # whose kernels it runs: its own, unless RAWKERNELS_CUDA_ARCH names an older one
    allow_tf32: bool = False  # whether float32 products may round their operands

    @property
    def family(self) -> int:
        return HOPPER if self.architecture == HOPPER else AMPERE if self.architecture >= AMPERE else TURING

    @property
    def target(self) -> str:
        return "sm_90a" if self.family == HOPPER else compiler.target_for(self.capability)

    def shared_bytes(self, blocks: int = 1) -> int:
        """The most shared memory for each of a multiprocessor's `blocks`. CUDA keeps 1 KB from sm_80 on."""
        total = min(_shared_bytes(self.architecture), _shared_bytes(self.capability))
        return total // blocks - 1024 * (self.architecture >= AMPERE)

    @property
    def shared_percent(self) -> int | None:
        """How much of its own shared memory stands for that of a forced architecture."""
        own, forced = _shared_bytes(self.capability), _shared_bytes(self.architecture)
        return 100 * forced // own if forced < own else None


def _shared_bytes(architecture: int) -> int:
    """Of a multiprocessor. An unknown one is taken to have the least that any since Ampere has."""
    return 1024 * _SHARED_KB.get(architecture, 100)


def architecture_for(capability: int, forced: str = "") -> int:
    """A GPU's own, or the older one that RAWKERNELS_CUDA_ARCH names."""
    if not forced:
        return capability
    names = {str(one): one for one in (*_FORCIBLE, capability) if one <= capability}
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
    if capability < TURING:
        raise BackendUnavailableError(f"{name} is sm_{capability}, and the kernels need sm_{TURING} or later")
    architecture = architecture_for(capability, os.environ.get("RAWKERNELS_CUDA_ARCH", ""))
    if (major := compiler.nvrtc_major()) > (driver := runtime.driverGetVersion() // 1000):
        raise RuntimeError(f"this driver runs CUDA {driver}, and cannot load the kernels of NVRTC {major}")
    allow_tf32 = os.environ.get("RAWKERNELS_TF32") == "1"
    properties = Properties(index, name, capability, found["multiProcessorCount"], architecture, allow_tf32)
    with on_device(index):
        return Device(properties, Cublas(properties.family == HOPPER, allow_tf32))


def _allows_side_streams(capability: int, cublas_version: int) -> bool:
    """NVIDIA's known issue 5807900: on these cards, concurrent calls of cuBLASLt can give wrong results."""
    return capability // 10 not in (10, 11) or cublas_version not in _CONCURRENCY_FAULT


def _stream_and_event() -> tuple[Any, Any]:
    return cupy.cuda.Stream(non_blocking=True), cupy.cuda.Event(disable_timing=True)


def _end_capture(stream: Any) -> Any:
    try:
        return stream.end_capture()
    except runtime.CUDARuntimeError as error:
        if "cudaErrorStreamCaptureInvalidated" in str(error):
            raise CaptureSpoiledError(f"A graph could not be recorded: {error}") from error
        raise


class Device:
    """As a context manager it makes this GPU current, and keeps other threads from queueing work on it."""

    def __init__(self, properties: Properties, cublas: Cublas) -> None:
        self.properties, self.cublas = properties, cublas
        library = f"cublasLt {cublas.version}" + " tf32" * properties.allow_tf32
        self.allows_side_streams = _allows_side_streams(properties.capability, cublas.version)
        self.choices = Choices(f"{properties.name} sm_{properties.family} {library}")
        self.timeline: Timeline | None = None  # while a profile is taken
        self.wanted: set[Entry] | None = None  # while launches are only collected
        self.tuning: Times | None = None  # while tuning
        self.tally: Tally | None = None  # within `Backend.tallying`
        self.generation = 0  # rises when kernels or choices change, so that graphs are recorded again
        self._modules: dict[compiler.Variant, Any] = {}
        self._started: dict[
            compiler.Variant, tuple[str, Future[bytes]]
        ] = {}  # source and cubin, until loaded
        self._kernels: dict[Entry, Kernel] = {}
        self._side_streams: dict[int, tuple[Any, Any]] = {}
        self._capture_stream: Any = None
        self._lock = threading.RLock()
        self._capture_lock = threading.RLock()
        self._previous: list[Any] = []

    def __enter__(self) -> None:
        previous = make_current(self.properties.number)
        self._lock.acquire()
        self._previous.append(previous)

    def __exit__(self, *error: object) -> None:
        previous = self._previous.pop()
        self._lock.release()
        restore(previous)

    def synchronize(self) -> None:
        """Waiting for the whole device would spoil another thread's capture, so that ends first."""
        with on_device(self.properties.number), self._capture_lock:
            runtime.deviceSynchronize()

    @contextmanager
    def observed(self, timeline: Timeline | None = None, tuning: Times | None = None) -> Iterator[None]:
        """Profile or tune the block's work. The lock is not kept: a framework may use another thread."""
        with self:
            if self.timeline or self.tuning is not None:
                raise RuntimeError(f"cuda:{self.properties.number} is being profiled or tuned already")
            self.timeline, self.tuning = timeline, tuning
        try:
            yield
        finally:
            with self:
                self.timeline = self.tuning = None

    def kernel(self, entry: Entry) -> Kernel:
        if entry not in self._kernels:
            self.load([entry])
        return self._kernels[entry]

    def load(self, entries: Iterable[Entry]) -> None:
        missing = [entry for entry in entries if entry not in self._kernels]
        self._start(missing)
        for variant in {entry.variant for entry in missing} - self._modules.keys():
            text, cubin = self._started.pop(variant)
            load = functools.partial(load_module, text, cubin.result())
            self._modules[variant] = with_room(f"loading {variant.source}.cu", load)
        early_start = self.properties.family == HOPPER and runtime.driverGetVersion() >= _EARLY_START_DRIVER
        shared = self.properties.shared_bytes(), self.properties.shared_percent
        for entry in missing:
            prepare = functools.partial(Kernel, entry, self._modules[entry.variant], early_start, *shared)
            self._kernels[entry] = with_room(f"loading {entry.function}", prepare)

    def _start(self, entries: Iterable[Entry]) -> None:
        variants = list({entry.variant for entry in entries} - self._modules.keys() - self._started.keys())
        for variant, cubin in zip(variants, compiler.started(variants, self.properties.target), strict=True):
            self._started[variant] = source_text(variant), cubin

    def _collect(self, work: Callable[[], None]) -> set[Entry]:
        """The kernels that `work` would launch."""
        wanted: set[Entry] = set()
        self.wanted = wanted
        try:
            work()
        finally:
            self.wanted = None
        return wanted

    def compile_ahead(self, work: Callable[[], None]) -> bool:
        with self:
            if self.tuning is None:  # the tuner would run its races
                self._start(self._collect(work))
            return not all(cubin.done() for _, cubin in self._started.values())

    def capture(self, work: Callable[[], None]) -> Any:
        """`work` as a graph. A first pass only collects its kernels, so that they compile side by side."""
        with self:
            self.load(self._collect(work))
            with self._capture_lock:
                return with_room("recording a graph", lambda: self._capture(work))

    def _capture(self, work: Callable[[], None]) -> Any:
        if self._capture_stream is None:
            self._capture_stream = cupy.cuda.Stream(non_blocking=True)
        with current_stream(self._capture_stream) as stream:
            stream.begin_capture()  # CuPy's mode is the relaxed one, in which any thread may allocate
            try:
                work()
            finally:
                graph = _end_capture(stream)
        return graph

    def choose(self, product: str, kernel: str | None) -> None:
        self.choices.store(product, kernel)
        self.generation += 1

    def forget_kernels(self) -> None:
        self._modules, self._started, self._kernels = {}, {}, {}
        self.generation += 1

    def side_stream(self, stream: int) -> tuple[Any, Any]:
        """A stream's partner and an event to order the two. A shared one would be drawn into captures."""
        if stream not in self._side_streams:
            self._side_streams[stream] = with_room("making a stream", _stream_and_event)
        return self._side_streams[stream]
