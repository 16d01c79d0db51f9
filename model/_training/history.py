"""What a run shows of itself: a file of metrics that grows with it, and a plot."""

import json
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rawkernels._checks import as_integer, as_number
from rawkernels._files import replacing

from .._core.messages import log

_PLOTTED_POINTS = 500


class History:
    """One JSON line for each step and each evaluation."""

    def __init__(self, path: Path, steps_done: int) -> None:
        """Lines after step `steps_done` are dropped: a resumed run does those steps again."""
        self._path = path
        self.steps, self.losses, self.rates = array("q"), array("d"), array("d")
        self._evaluations: dict[int, float] = {}
        # A new file, so that a link in someone else's folder is never written through.
        with replacing(path, durable=steps_done > 0) as new, new.open("w", encoding="utf-8") as file:
            for record in _records(path):
                if record["step"] <= steps_done:
                    self._remember(record)
                    file.write(json.dumps(record) + "\n")

    def add(self, records: list[dict[str, Any]]) -> None:
        for record in records:
            self._remember(record)
        with self._path.open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(record) + "\n" for record in records)

    def plot(self, path: Path) -> None:
        from matplotlib.figure import Figure  # slow to import, and it needs no display

        figure = Figure(figsize=(10, 3.5), layout="constrained")
        loss, speed = figure.subplots(1, 2)
        runs = np.array_split(np.arange(len(self.steps)), min(len(self.steps), _PLOTTED_POINTS))
        steps, losses, rates = (
            [np.asarray(series)[run].mean() for run in runs]
            for series in (self.steps, self.losses, self.rates)
        )
        loss.plot(steps, losses, linewidth=1, label="training")
        if self._evaluations:
            loss.plot(list(self._evaluations), list(self._evaluations.values()), "o", label="held out")
        loss.set(xlabel="step", ylabel="loss")
        loss.legend()
        speed.plot(steps, rates, linewidth=1)
        speed.set(xlabel="step", ylabel="tokens a second", ylim=(0, 1.1 * max(rates)))
        figure.savefig(path, dpi=100)

    def _remember(self, record: dict[str, Any]) -> None:
        if "eval_loss" in record:
            self._evaluations[record["step"]] = record["eval_loss"]
        else:
            self.steps.append(record["step"])
            self.losses.append(record["loss"])
            self.rates.append(record["tokens_per_second"])


def _records(path: Path) -> Iterator[dict[str, Any]]:
    """Those that are whole. The machine may have stopped in the middle of a line."""
    if not path.is_file():
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                record = json.loads(line)
                as_integer("step", record["step"], 1, 2**62)
                for key in ("eval_loss",) if "eval_loss" in record else ("loss", "tokens_per_second"):
                    as_number(key, record[key])
            except (ValueError, TypeError, KeyError, RecursionError):
                log.warning(f"{path}, line {number}: dropped a damaged record")
            else:
                yield record
