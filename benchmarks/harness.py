"""Prepares many sides at once, and times one at a time.

Compiling takes far longer than timing, so as many cases prepare as the cores and the device's memory
allow. When all sides of a case are ready, every other process is suspended and those sides take turns.
"""

import contextlib
import math
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil

from .plan import Case, Settings, Side
from .worker import LOG, serve

BURSTS = 9
BURST_SECONDS = 0.02
BURST_STEPS = 4  # at least
REST_SECONDS = 0.02  # between bursts, so that the card stays under its power limit
STOP_SECONDS = 1

Facts = dict[str, Any]


def _stop(process: psutil.Process) -> None:
    """The signal takes effect only when the process next runs. One stuck in a driver is given up on."""
    process.suspend()
    deadline = time.monotonic() + STOP_SECONDS
    while (
        process.status() not in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE) and time.monotonic() < deadline
    ):
        time.sleep(0.001)


class Worker:
    """The harness's end of one side. Once it has failed, it answers None."""

    def __init__(self, name: str, side: Side, settings: Settings, folder: Path) -> None:
        self.name, self.side, self.timeout = name, side, settings.timeout
        self.state = "preparing"  # or "on the device", "ready", "ended"
        self.amounts: dict[str, float] | None = None  # None for a job
        self.facts: Facts = {}
        folder = folder / name
        folder.mkdir(parents=True)
        self.log = folder / LOG
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=serve, args=(theirs, side, settings, folder))
        self._process.start()
        theirs.close()
        self.started = time.monotonic()

    @property
    def busy(self) -> bool:
        return self.state in ("preparing", "on the device")

    def poll(self) -> None:
        """Take note of its progress in preparing."""
        while self.busy and self._connection.poll():
            state, value = self._receive()
            if state == "ready":
                self.amounts = value
                self.facts["prepare_seconds"] = round(time.monotonic() - self.started, 1)
            self.state = state
        if self.busy and time.monotonic() - self.started > self.timeout:
            self._fail(f"not ready after {self.timeout:g} s")

    def ask(self, steps: int | None) -> Any:
        """The seconds a step over one burst; or, for None, the side's facts."""
        if self.state != "ready":
            return None
        with contextlib.suppress(OSError):  # receiving says why
            self._connection.send(steps)
        while self._connection.poll(self.timeout):
            state, value = self._receive()
            if state in ("answer", "ended"):
                return value
        self._fail(f"no answer after {self.timeout:g} s")
        return None

    def _receive(self) -> tuple[str, Any]:
        try:
            state, value = self._connection.recv()
        except (EOFError, OSError):
            self._process.join(5)
            state, value = "failed", f"its process ended with status {self._process.exitcode}"
        if state == "failed":
            self._fail(value)
            return "ended", None
        return state, value

    def _fail(self, reason: str) -> None:
        output = self.log.read_text(errors="replace")[-1500:] if self.log.exists() else ""
        self.facts["error"] = f"{output}\n{reason}".strip()
        self.end()

    def suspend(self) -> list[psutil.Process]:
        """Stop the side and all that it started, parents first so that no new child is missed."""
        stopped: list[psutil.Process] = []
        if self.state != "ended":
            with contextlib.suppress(psutil.NoSuchProcess):
                stopped.append(psutil.Process(self._process.pid))
        for process in stopped:  # grows as it goes
            with contextlib.suppress(psutil.NoSuchProcess):
                _stop(process)
                stopped += process.children()
        return stopped

    def end(self) -> None:
        for process in self.suspend():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.state = "ended"

    def join(self) -> None:
        """Wait until its memory is free again."""
        self._process.join(30)
        self._connection.close()


@contextlib.contextmanager
def _suspended(workers: Sequence[Worker]) -> Iterator[None]:
    stopped = [process for worker in workers for process in worker.suspend()]
    start = time.monotonic()
    try:
        yield
    finally:
        for process in stopped:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()
        for worker in workers:
            worker.started += time.monotonic() - start


def _time_bursts(loops: Sequence[Worker], smoke: bool) -> None:
    steps, times = {}, {worker: list[float]() for worker in loops}
    for worker in loops:
        seconds = worker.ask(2) or 1
        steps[worker] = 1 if smoke else max(BURST_STEPS, math.ceil(BURST_SECONDS / seconds))
    for turn in range(2 if smoke else BURSTS):
        for worker in reversed(loops) if turn % 2 else loops:
            time.sleep(REST_SECONDS)
            times[worker].append(worker.ask(steps[worker]))
    for worker in loops:
        if worker.state == "ready":
            seconds = statistics.median(times[worker])
            worker.facts |= {"ms": 1e3 * seconds, "bursts_ms": [round(1e3 * t, 4) for t in times[worker]]}
            worker.facts |= {rate: amount / seconds for rate, amount in (worker.amounts or {}).items()}


def _time_sustained(loops: Sequence[Worker], seconds: float) -> None:
    ready = [worker for worker in loops if worker.state == "ready"]
    peers = sorted((worker for worker in ready if worker.side.peer), key=lambda worker: worker.facts["ms"])
    for worker in [worker for worker in ready if not worker.side.peer] + peers[:1]:
        if step := worker.ask(math.ceil(1e3 * seconds / worker.facts["ms"])):
            worker.facts["sustained_ms"] = 1e3 * step


def _measure(case: Case, workers: Sequence[Worker], smoke: bool) -> dict[str, Facts]:
    loops = [worker for worker in workers if worker.amounts is not None]
    _time_bursts(loops, smoke)
    if case.sustain_seconds:
        _time_sustained(loops, 0.05 if smoke else case.sustain_seconds)
    for worker in workers:
        facts = worker.ask(None)
        worker.facts |= facts or {}
        worker.end()
    return {worker.name: worker.facts for worker in workers}


def run(
    cases: Sequence[Case], settings: Settings, device_gigabytes: float
) -> Iterator[tuple[Case, dict[str, Facts]]]:
    """Each case with its sides' facts, as soon as it is measured. A failed side has an "error"."""
    waiting = sorted(cases, key=lambda case: -case.prepare_seconds)
    running: list[tuple[Case, list[Worker]]] = []
    cores = psutil.cpu_count() or 1

    def sides_of(case: Case) -> dict[str, Side]:
        return {name: side for name, side in case.sides.items() if not (side.peer and settings.ours_only)}

    def everyone() -> list[Worker]:
        return [worker for _, workers in running for worker in workers]

    def fits(case: Case) -> bool:
        return not running or (
            sum(worker.busy for worker in everyone()) < cores
            and case.gigabytes + sum(other.gigabytes for other, _ in running) <= device_gigabytes
        )

    with tempfile.TemporaryDirectory(prefix="benchmarks-", ignore_cleanup_errors=True) as root:
        try:
            while waiting or running:
                while case := next(filter(fits, waiting), None):
                    waiting.remove(case)
                    folder = Path(root, case.name)
                    running.append(
                        (case, [Worker(*item, settings, folder) for item in sides_of(case).items()])
                    )
                time.sleep(0.05)
                for worker in everyone():
                    worker.poll()
                if any(worker.state == "on the device" for worker in everyone()):
                    continue
                ready = [entry for entry in running if not any(worker.busy for worker in entry[1])]
                for case, workers in ready[:1]:
                    with _suspended([worker for worker in everyone() if worker not in workers]):
                        facts = _measure(case, workers, settings.smoke)
                    for worker in workers:
                        worker.join()
                    running.remove((case, workers))
                    yield case, facts
        finally:
            for worker in everyone():
                worker.end()
