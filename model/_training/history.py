"""What a run shows of itself: a file of metrics that grows with it, and a plot."""

import json
from array import array
from pathlib import Path
from typing import Any

import numpy as np

_PLOTTED_POINTS = 500


class History:
    """One JSON line for each step and each evaluation."""

    def __init__(self, path: Path, steps_done: int) -> None:
        """Lines after step `steps_done` are dropped: a resumed run does those steps again."""
        self._path = path
        self.steps, self.losses, self.rates = array("q"), array("d"), array("d")
        self._evaluations: dict[int, float] = {}
        with path.open("ab+") as file:
            file.seek(0)
            kept = 0
            for line in file:
                try:
                    record = json.loads(line)
                except ValueError:  # the machine stopped in the middle of a line
                    break
                if record["step"] > steps_done or not line.endswith(b"\n"):
                    break
                self._remember(record)
                kept += len(line)
            file.truncate(kept)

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
