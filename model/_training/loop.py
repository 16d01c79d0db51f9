"""The training loop.

Steps are queued in stretches of about half a second. Within one the host never waits: it prepares the
next batch while the device works. Between them it reads the losses, and the ranks agree on what is next.
"""

import dataclasses
import math
import signal
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from rawkernels._checks import as_integer, as_number
from rawkernels._rounding import ceil_div
from rawkernels._threads import Pool

from .._core.messages import TrainingError, log
from .._hub.folder import NotFiniteError
from .._optim.state import FP8_SCALES
from .._tasks._task import Report
from .ahead import compile_ahead
from .best import Best
from .checkpoint import Arrays
from .history import History, Record
from .job import Job
from .plots import plot_confusions
from .run_folder import CONFUSIONS, HISTORY, PLOT, REPORT, RunFolder, write_json
from .step import Step
from .team import Team
from .tensorboard import writing_events

_STRETCH_SECONDS = 0.5
_STRETCH_STEPS = 200
_SAVE_SECONDS = 600
_PLOT_SECONDS = 120


class Interrupted(KeyboardInterrupt):
    """A signal stopped the run, after a checkpoint was written."""

    def __init__(self, message: str, number: int) -> None:
        super().__init__(message)
        self.number = number


@dataclasses.dataclass
class Position:
    """How far a run has come. The step alone decides the next batch and its masks."""

    step: int = 0
    passes: int = 0  # which decides dropout
    tokens: int = 0
    seconds: float = 0.0


class Loop:
    """Every rank runs this. Only rank 0, the leader, writes."""

    def __init__(self, job: Job, team: Team, folder: RunFolder) -> None:
        self.job, self.team, self.folder = job, team, folder
        self.position = Position()
        self._signal = 0
        bert, settings = job.bert, job.settings
        self._best = Best(settings) if settings.keep_best or settings.patience else None
        self._eval_every = settings.eval_every or (job.batches.per_epoch if self._best else None)
        self._last_report: tuple[int, Report] | None = None  # with its step
        self._restore()
        team.require_same("checkpoint in --out", {"the step": self.position.step})
        bert.seed, bert.passes = settings.seed + (team.rank << 32), self.position.passes
        self._step = Step(job, team)
        self._listeners: list[Callable[[Record], object]] = []
        with folder.writing():
            self._history = History(folder.work / HISTORY, self.position.step) if team.rank == 0 else None

    def _restore(self) -> None:
        if not (checkpoint := self.folder.load_checkpoint()):
            return
        (groups, position), job = checkpoint, self.job
        with self.folder.reading_checkpoint():
            self.position = Position(
                as_integer("step", position["step"], 1, job.steps - 1),
                as_integer("passes", position["passes"], 0),
                as_integer("tokens", position["tokens"], 0),
                as_number("seconds", position["seconds"], 0),
            )
            job.bert.load_state_dict(groups["model"])
            if (own := groups.get(FP8_SCALES, {}).get(str(self.team.rank))) is not None:
                groups["optimizer"][FP8_SCALES] = own  # a rank that is new starts from the leader's
            job.optimizer.load_state_dict(groups["optimizer"])
            if self._best:
                self._best.restore(position["best"], groups.get("best", {}))
        log.info(f"Resuming after step {self.position.step:,}")

    def run(self) -> dict[str, Any]:
        """Train to the last step, evaluate, and write the model. Returns the metrics."""
        job = self.job
        bar = tqdm(
            total=job.steps,
            initial=self.position.step,
            unit="step",
            disable=job.settings.quiet or self.team.rank > 0,
            mininterval=0.1 if sys.stderr.isatty() else 10,  # a log file keeps every redrawing
        )
        with self._catching_signals(), job.explaining_memory(self.team.size):
            with bar, self._open_listeners():
                compile_ahead(job, job.share(self.team), self.position.step)
                self._train(bar)
                report = self._evaluate()
            return self.team.share(self._finish(report))

    def _open_listeners(self) -> ExitStack:
        stack, settings = ExitStack(), self.job.settings
        if settings.tensorboard and self._history:
            with self.folder.writing():
                self._listeners.append(
                    stack.enter_context(writing_events(self.folder.work, self.position.step))
                )
        if settings.callback and self._history:
            self._listeners.append(settings.callback)
        return stack

    def _train(self, bar: Any) -> None:
        settings, position, team = self.job.settings, self.position, self.team
        saved = plotted = time.monotonic()
        stride = 1  # the first step compiles, so it is timed alone
        while position.step < self.job.steps:
            ends = [(position.step // n + 1) * n for n in (settings.save_every, self._eval_every) if n]
            pace = self._stretch(min(position.step + stride, self.job.steps, *ends), bar)
            if position.step == self.job.steps:
                break

            now = time.monotonic()
            stride = max(1, min(int(_STRETCH_SECONDS / pace), 4 * stride + 4, _STRETCH_STEPS))
            due = (
                position.step % settings.save_every == 0
                if settings.save_every
                else now > saved + _SAVE_SECONDS
            )
            stride, due = team.share((stride, due))
            stop = max(team.gather(self._signal))
            # Before the checkpoint, which holds its verdict. Without one to give, it does not delay a stop.
            if self._eval_every and position.step % self._eval_every == 0 and (self._best or not stop):
                self._evaluate()
                if self._best and self._best.out_of_patience:
                    log.info(
                        f"Stopping early: the {self._best.metric} was best after step {self._best.step:,}"
                    )
                    break
            if stop or due:
                self._save()
                saved = time.monotonic()
            if self._history and (stop or now > plotted + _PLOT_SECONDS):
                with self.folder.staging() as staged:
                    self._plot(staged)
                plotted = time.monotonic()
            if stop:
                team.share(None)  # a rank that left earlier would make the launcher kill the leader
                message = (
                    f"Stopped after step {position.step:,}. To go on, add --out {self.folder.path} --resume"
                )
                raise Interrupted(message, stop)

    def _stretch(self, end: int, bar: Any) -> float:
        """Run up to step `end` and record it. Returns the seconds that a step took."""
        job, position, team = self.job, self.position, self.team
        first = position.step
        losses, rates, tokens = [], [], 0
        started = time.perf_counter()
        while position.step < end:
            batch = job.batches.at(position.step)
            rates.append(job.optimizer.current_lr)
            losses.append(self._step(batch))
            tokens += len(batch.ids)
            position.step += 1
            if self._signal and team.size == 1:  # several ranks can stop only where they all agree to
                break
        job.bert.backend.synchronize()
        values = team.sum(self._step.read(losses))
        seconds = time.perf_counter() - started

        position.tokens += tokens
        position.seconds += seconds
        finite = len(values) if np.isfinite(values).all() else int(np.argmin(np.isfinite(values)))
        if self._history:
            speed = round(tokens / seconds, 1)
            rows = enumerate(zip(values[:finite].tolist(), rates, strict=False), first + 1)
            self._record(
                [{"step": n, "loss": x, "lr": lr, "tokens_per_second": speed} for n, (x, lr) in rows]
            )
            bar.set_postfix_str(f"loss {values.mean():.3f}, {speed:,.0f} tokens/s", refresh=False)
            bar.update(len(values))
        if finite < len(values):
            raise self._diverged(f"the loss became {values[finite]} at step {first + finite + 1:,}")
        return seconds / len(values)

    def _judge(self) -> Report:
        job = self.job
        assert job.held_out
        job.bert.eval()
        with np.errstate(all="ignore"):
            report = job.task.judge(job.evaluator(job.share(self.team)), job.held_out)
        job.bert.train()
        for name, value in report.metrics.items():
            if not math.isfinite(value):
                raise self._diverged(f"the held-out {name} is {value} after step {self.position.step:,}")
        return report

    def _evaluate(self) -> Report | None:
        """Once for a step."""
        step = self.position.step
        if self.job.held_out and not (self._last_report and self._last_report[0] == step):
            self._last_report = step, (report := self._judge())
            self._record([{"step": step, **report.scores}])
            if self._best:
                self._best.note(step, report.metrics, self.job.bert)
        return self._last_report[1] if self._last_report else None

    def _record(self, records: list[Record]) -> None:
        if self._history:
            with self.folder.writing():
                self._history.add(records)
            for listener in self._listeners:
                for record in records:
                    listener(dict(record))

    def _plot(self, folder: Path) -> None:
        assert self._history
        names: Sequence[str] = (
            [self._best.metric] if self._best and self._best.metric != "loss" else self.job.task.metrics
        )
        self._history.plot(folder / PLOT, f"eval_{names[0]}" if names else None)

    def _finite_weights(self) -> Arrays:
        weights: Arrays = self.job.bert.params.snapshot()
        if not all(np.isfinite(array).all() for array in weights.values()):
            raise self._weights_diverged()
        return weights

    def _weights_diverged(self) -> TrainingError:
        return self._diverged(f"the weights are not finite after step {self.position.step:,}")

    def _diverged(self, cause: str) -> TrainingError:
        return TrainingError(
            f"{cause}, so the run has stopped and that state was not saved; try a lower --lr"
        )

    def _others_scales(self) -> Arrays:
        """Each rank has FP8 scales for its own share of the batches. The leader's are in its optimizer."""
        bert = self.job.bert
        if bert.params.fp8_scales is None:
            return {}
        everyones = self.team.gather(bert.backend.to_numpy(bert.params.fp8_scales))
        return {str(rank): scales for rank, scales in enumerate(everyones) if rank}

    def _save(self) -> None:
        scales = self._others_scales()
        if self.team.rank == 0:
            self.position.passes = self.job.bert.passes
            groups = {"model": self._finite_weights(), "optimizer": self.job.optimizer.state_dict()}
            groups[FP8_SCALES] = scales
            position = dataclasses.asdict(self.position)
            if self._best:
                groups["best"], position["best"] = self._best.weights, self._best.position()
            self.folder.save_checkpoint(groups, position)

    def _finish(self, report: Report | None) -> dict[str, Any]:
        """`report` is that of the last step."""
        job, position, history, best = self.job, self.position, self._history, self._best
        if best and best.weights and best.step < position.step:
            job.bert.load_state_dict(best.weights)
            report = self._judge()
        if not history:
            return {}
        recent = min(job.batches.per_epoch, ceil_div(position.step, 10))
        metrics = {
            "steps": position.step,
            "epochs": job.batches.epochs(position.step),
            "train_loss": float(np.mean(history.losses[-recent:])),
            **(report.scores if report else {}),
            **({"best_step": best.step} if best else {}),
            **job.facts,
            "tokens": position.tokens,
            "train_seconds": position.seconds,
            "tokens_per_second": position.tokens / position.seconds,
            "median_tokens_per_second": statistics.median(history.rates),
            "skipped_steps": job.optimizer.skipped_steps,
            "backend": job.bert.backend.name,
            "device": job.bert.backend.device,
            "dtype": job.bert.dtype.name,
            "ranks": self.team.size,
        }
        with self.folder.finishing(metrics) as staged, Pool(1, "rawkernels-report") as beside:
            reported = beside.submit(self._report, staged, report)  # saving mostly waits for the disk
            tokenizer = beside.submit(job.task.tokenizer_files, job.bert)
            try:
                job.task.save(job.bert, staged, tokenizer)
            except NotFiniteError:
                raise self._weights_diverged() from None
            reported.result()
        return metrics

    def _report(self, folder: Path, report: Report | None) -> None:
        self._plot(folder)
        if report:
            write_json(folder / REPORT, report.as_json())
        if report and self.job.task.draws_confusions:
            plot_confusions(folder / CONFUSIONS, report)

    @contextmanager
    def _catching_signals(self) -> Iterator[None]:
        def note(number: int, frame: object) -> None:
            if self._signal == number == signal.SIGINT and self.team.size == 1:
                raise KeyboardInterrupt  # a second Ctrl-C does not wait for the checkpoint
            self._signal = number

        allowed = threading.current_thread() is threading.main_thread()
        before = {
            number: signal.signal(number, note) for number in (signal.SIGINT, signal.SIGTERM) if allowed
        }
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
