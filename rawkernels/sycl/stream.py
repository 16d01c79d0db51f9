"""Ordered launches on one device.

Work goes to dpnp's own queue for the device, through dpnp's order manager, so that it is ordered with
whatever the caller does to the same arrays. All threads share that manager.
"""

import ctypes
import functools
import itertools
import struct
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import dpctl
import dpctl.program
import dpctl.utils

from .._records import Array, Dropout
from . import spirv
from .arrays import TYPES, address
from .shapes import Shapes

#: Starts some work after the given events, and returns its own. It keeps the work's arrays alive.
Step: TypeAlias = Callable[[list[Any]], Any]

_TENSOR = struct.Struct("Qq")
_DROPOUT = struct.Struct("QIIf4x")
_STEPS_BETWEEN_WAITS = 1024
_MOST_FOLLOWERS = 8


class LocalMemory(NamedTuple):
    """A kernel argument that gives each team this many bytes."""

    size: int


def tensor_bytes(array: Array | None) -> bytes:
    """A `Tensor` of tensor.hpp."""
    return _TENSOR.pack(0, 0) if array is None else _TENSOR.pack(address(array), TYPES[array.dtype])


def dropout_bytes(dropout: Dropout | None) -> bytes:
    """A `Dropout` of dropout.hpp."""
    if dropout is None:
        return bytes(_DROPOUT.size)
    return _DROPOUT.pack(address(dropout.key), dropout.site % 2**32, dropout.threshold, dropout.scale)


def _argument(value: object) -> object:
    if isinstance(value, int):
        return ctypes.c_int64(value)
    if isinstance(value, float):
        return ctypes.c_float(value)
    if isinstance(value, LocalMemory):
        return dpctl.WorkGroupMemory(value.size)
    return dpctl.RawKernelArg(value if isinstance(value, bytes) else tensor_bytes(value))


@functools.cache
def _program(queue: Any, binary: bytes) -> Any:
    return dpctl.program.create_program_from_spirv(queue, binary)


class Stream:
    def __init__(self, device: Any, shapes: Shapes, on_host: bool) -> None:
        self.queue = dpctl.get_device_cached_queue(device)
        self.shapes = shapes
        # On the host every step is waited for. The waiting thread works as one of the device's cores,
        # and callers may read their own memory as soon as a call returns.
        self.on_host = on_host
        self._kernels: dict[str, Any] = {}
        self._running: deque[tuple[Any, Step]] = deque()
        self._followers: tuple[Any, ...] = ()
        self._steps = itertools.count(1)
        self._lock = threading.Lock()
        self._thread = threading.local()

    def launch(self, name: str, teams: int, *values: object, keep: object = None) -> None:
        """Run the kernel "source.function". `keep` owns any memory that `values` name only by address.

        An int is passed as an `Index`, bytes as a struct, and an array or None as a `Tensor`.
        """
        if not teams:
            return
        if (kernel := self._kernels.get(name)) is None:
            source, function = name.split(".")
            module = spirv.Module(spirv.source_folder() / f"{source}.cpp", self.shapes.target)
            program = _program(self.queue, module.load())
            kernel = self._kernels[name] = program.get_sycl_kernel(f"__sycl_kernel_{function}")
        team, arguments = self.shapes.team, [_argument(value) for value in values]
        start = functools.partial(self.queue.submit_async, kernel, arguments, [teams * team], [team])
        self.submit(functools.partial(_holding, start, (values, keep)))

    def forget_kernels(self) -> None:
        self._kernels.clear()

    def submit(self, step: Step) -> None:
        if (recording := getattr(self._thread, "recording", None)) is not None:
            recording.append(step)
            return
        if next(self._steps) % _STEPS_BETWEEN_WAITS == 0:
            self.queue.wait()  # only this makes the runtime free its records of finished products
        order = dpctl.utils.SequentialOrderManager[self.queue]
        try:
            event = step(order.submitted_events)
            if event is None:  # it ran on this thread
                return
            if self.on_host:
                event.wait()
                return
            with self._lock:
                self._running.append((event, step))
        except KeyboardInterrupt:  # nothing holds the step's arrays any more
            self.queue.wait()
            raise
        order.add_event_pair(event, event)
        for queue in self._followers:
            dpctl.utils.SequentialOrderManager[queue].add_event_pair(event, event)
        self._release_finished()

    def _release_finished(self) -> None:
        with self._lock:
            while self._running and self._running[0][0].execution_status == dpctl.event_status_type.complete:
                self._running.popleft()

    def join(self, queue: Any) -> None:
        """Wait for another queue of this context. From now on, dpnp's work there follows ours."""
        queue.wait()
        if queue not in self._followers:
            self._followers = (queue, *self._followers)[:_MOST_FOLLOWERS]

    def wait(self) -> None:
        # The manager's own `wait` walks its lists without the GIL, and crashes if another thread submits.
        order = dpctl.utils.SequentialOrderManager[self.queue]
        for event in order.submitted_events + order.host_task_events:
            event.wait()
        self._release_finished()

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        """dpctl has no graphs, but a replay at least skips the launchers and finds its arguments packed."""
        steps: list[Step] = []
        outer, self._thread.recording = getattr(self._thread, "recording", None), steps
        try:
            work()
        finally:
            self._thread.recording = outer

        def replay() -> None:
            for step in steps:
                self.submit(step)

        return replay


def _holding(start: Step, arrays: object, events: list[Any]) -> Any:
    return start(events)
