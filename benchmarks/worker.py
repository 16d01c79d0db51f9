"""The inside of one side's process: prepare, check, then answer the harness's requests."""

import contextlib
import gc
import math
import os
import pkgutil
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .plan import Settings, Side

LOG = "output.log"
WARM_UP_STEPS = 6  # so that whatever a side records or tunes on its first calls is behind it

Arrays = Mapping[str, NDArray[Any]]


@dataclass
class Loop:
    """Work that is timed in bursts."""

    step: Callable[[], object]  # queues one repetition
    wait: Callable[[], object]  # returns when all of them are done
    amounts: Mapping[str, float] = field(default_factory=dict)  # a step's worth of each rate to report
    finish: Callable[[], None] | None = None  # after the timing, while the device is still ours alone


@dataclass
class Job:
    """Work that runs once, times itself and notes its own facts."""

    finish: Callable[[], None] | None = None


class Bench:
    """What a side sees of the harness."""

    def __init__(self, settings: Settings, folder: Path, notify: Callable[[str], None]) -> None:
        self.settings, self.smoke = settings, settings.smoke
        self.on_gpu = not (settings.smoke or settings.cpu)
        self.backend_name = "cuda" if self.on_gpu else "sycl:cpu" if settings.cpu else "numpy"
        self.scratch = folder  # its own, and removed afterwards
        self.facts: dict[str, Any] = {}
        self._notify = notify

    @contextlib.contextmanager
    def long_device_work(self) -> Iterator[None]:
        """Nothing is timed meanwhile: suspending a process does not stop the kernels that it has queued."""
        self._notify("on the device")
        yield
        gc.collect()
        self._notify("preparing")

    def check(self, function: Callable[[], None]) -> None:
        if not self.settings.check:
            return
        with self.long_device_work():
            try:
                function()
            except Exception:  # the time is still worth knowing, though no row will use it
                self.facts["error"] = traceback.format_exc()

    def expect(self, name: str, value: float, at_most: float) -> None:
        finite = math.isfinite(value)
        self.facts.setdefault("checks", {})[name] = {"value": value if finite else None, "at_most": at_most}
        if not (finite and value <= at_most):
            self.facts["error"] = f"wrong result: {name} is {value:.3g}, expected at most {at_most:g}"

    def expect_close(self, name: str, got: Arrays, expected: Arrays, at_most: float) -> None:
        """Bound ‖got - expected‖ / ‖expected‖ for each array, and note the worst."""
        errors = {key: _relative_error(got[key], value) for key, value in expected.items()}
        worst = max(errors, key=errors.__getitem__)
        self.expect(f"{name} (worst: {worst})", errors[worst], at_most)

    def data(self, name: str) -> Path:
        return _inside(self.settings.data, name, "--data")

    def model(self, name: str) -> Path:
        return _inside(self.settings.models, name, "--models")


def _inside(folder: Path | None, name: str, flag: str) -> Path:
    if folder is None or not (folder / name).is_dir():
        raise FileNotFoundError(f"{flag}: got {folder}, expected a folder that holds {name}/")
    return folder / name


def _relative_error(got: NDArray[Any], expected: NDArray[Any]) -> float:
    expected = expected.astype(np.float32, copy=False)
    difference = got.astype(np.float32, copy=False).reshape(expected.shape) - expected
    error = float(np.linalg.norm(difference)) / max(float(np.linalg.norm(expected)), 1e-30)
    return error if math.isfinite(error) else math.inf


def burst(loop: Loop, steps: int) -> float:
    """Seconds a step. An untimed one goes first, to take the device and its caches from the last side."""
    loop.step()
    loop.wait()
    start = time.perf_counter()
    for _ in range(steps):
        loop.step()
    loop.wait()
    return (time.perf_counter() - start) / steps


def serve(connection: Connection, side: Side, settings: Settings, folder: Path) -> None:
    """Send (state, value) pairs: progress, then "ready", then one "answer" a request; or "failed"."""
    with (folder / LOG).open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    # Inductor's cache keys ignore the attention back end, so no two sides may share one.
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "inductor")
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = os.environ["MAX_JOBS"] = str(side.cores)
    try:
        bench = Bench(settings, folder, lambda state: connection.send((state, None)))
        work = pkgutil.resolve_name(side.function)(bench, **side.arguments)
        if isinstance(work, Loop):
            burst(work, 1 if settings.smoke else WARM_UP_STEPS)
        connection.send(("ready", dict(work.amounts) if isinstance(work, Loop) else None))
        while (steps := connection.recv()) is not None:
            connection.send(("answer", burst(work, steps)))
        if work.finish is not None:
            work.finish()
        connection.send(("answer", bench.facts))
    except (Exception, SystemExit):
        connection.send(("failed", traceback.format_exc()))
