"""What a run shows of itself as it goes: a file of metrics that grows with it, and a plot."""

import json
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeAlias

from rawkernels._checks import as_integer, as_number
from rawkernels._files import replacing

from .._core.messages import log
from .plots import plot_training

Record: TypeAlias = dict[str, Any]


class History:
    """One JSON line for each step and each evaluation."""

    def __init__(self, path: Path, steps_done: int) -> None:
        """Lines after step `steps_done` are dropped: a resumed run does those steps again."""
        self._path = path
        self.steps, self.losses, self.rates = array("q"), array("d"), array("d")
        self._evaluations: dict[int, Record] = {}
        # A new file, so that a link in someone else's folder is never written through.
        with replacing(path, durable=steps_done > 0) as new, new.open("w", encoding="utf-8") as file:
            for record in _records(path):
                if record["step"] <= steps_done:
                    self._remember(record)
                    file.write(json.dumps(record) + "\n")

    def add(self, records: list[Record]) -> None:
        for record in records:
            self._remember(record)
        with self._path.open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(record) + "\n" for record in records)

    def plot(self, path: Path, metric: str | None = None) -> None:
        plot_training(path, (self.steps, self.losses, self.rates), self._evaluations, metric)

    def _remember(self, record: Record) -> None:
        if "eval_loss" in record:
            self._evaluations[record["step"]] = record
        else:
            self.steps.append(record["step"])
            self.losses.append(record["loss"])
            self.rates.append(record["tokens_per_second"])


def _records(path: Path) -> Iterator[Record]:
    """Those that are whole. The machine may have stopped in the middle of a line."""
    if not path.is_file():
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                record = json.loads(line)
                as_integer("step", record["step"], 1, 2**62)
                for key in record if "eval_loss" in record else ("loss", "tokens_per_second"):
                    as_number(key, record[key])
            except (ValueError, TypeError, KeyError, RecursionError):
                log.warning(f"{path}, line {number}: dropped a damaged record")
            else:
                yield record
