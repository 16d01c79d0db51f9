"""Stored results, and the figures that rows draw from them."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from rawkernels._files import writing

from .plan import Case, Row

#: By case: "date", "device", "versions" and "sides", which holds each side's facts.
Results = dict[str, dict[str, Any]]

_FORMATS = {
    "ms": "{:.4g} ms",
    "sustained_ms": "{:.4g} ms",
    "seconds": "{:.3g} s",
    "cold_seconds": "{:.3g} s",
    "warm_seconds": "{:.3g} s",
    "peak_gb": "{:.3g} GB",
    "process_seconds": "{:.3g} s",
    "workspace_gb": "{:.3g} GB",
    "score": "{:.3f}",
    "kept_mb": "{:.3g} MB",
    "tb_per_second": "{:.3g} TB/s",
    "tflops": "{:.0f} TFLOP/s",
    "tokens_per_second": "{:,.0f} tokens/s",
    "accuracy_percent": "{:.1f}%",
    "eval_loss": "{:.3f}",
}


def load(path: Path) -> Results:
    results: Results = json.loads(path.read_text())
    return results


def merge(path: Path, results: Results) -> Results:
    """Add to the file. A case is replaced whole, so its sides always come from one run."""
    merged = (load(path) if path.exists() else {}) | results
    with writing(path, "w") as file:
        file.write(json.dumps(merged, indent=1, sort_keys=True) + "\n")
    return merged


class Figure(NamedTuple):
    """A row with its measurements. A value is None if a side that it needs failed or did not run."""

    row: Row
    ours: float | None
    theirs: float | None

    @property
    def value(self) -> float | None:
        if self.row.form == "value" or self.ours is None:
            return self.ours
        if self.theirs is None:
            return None
        if self.row.form == "difference":
            return self.ours - self.theirs
        return self.theirs / self.ours if self.row.form == "speed-up" else self.ours / self.theirs

    @property
    def met(self) -> bool | None:
        low, high, value = self.row.at_least, self.row.at_most, self.value
        if value is None or (low is None and high is None):
            return None
        return (low is None or value >= low) and (high is None or value <= high)

    def cells(self) -> tuple[str, ...]:
        """The work, our figure, the other side's, the result, the target, and whether it is met."""
        row, plain = self.row, _FORMATS.get(self.row.fact, "{:g}")
        result = {"value": plain, "difference": "{:+.2g}"}.get(row.form, "{:.3g}×")

        def show(pattern: str, value: float | None) -> str:
            return "–" if value is None else pattern.format(value)

        bounds = {"≥": row.at_least, "≤": row.at_most}
        reached = result
        if self.met is False and show(result, self.value) in [show(result, b) for b in bounds.values()]:
            reached = "{:.5g}×" if result.endswith("×") else "{:g}"  # rounding must not hide a miss
        return (
            row.work,
            show(plain, self.ours),
            f"{show(plain, self.theirs)}, {row.against_name}" if row.against else "",
            show(reached, self.value) if row.against else "",
            ", ".join(
                f"{sign} {result.format(bound)}" for sign, bound in bounds.items() if bound is not None
            ),
            {True: "yes", False: "no", None: ""}[self.met],
        )


HEADINGS = ("Work", "rawkernels", "Against", "Result", "Target", "Met")


def _least(sides: Mapping[str, Any], names: Iterable[str], fact: str) -> float | None:
    # One peer that failed might have been the best, so the others cannot stand in for it.
    if any(name not in sides or "error" in sides[name] for name in names):
        return None
    return min((sides[name][fact] for name in names if fact in sides[name]), default=None)


def figures(cases: Iterable[Case], results: Results) -> list[Figure]:
    """The rows of those cases that have results."""
    measured = [
        (row, results[case.name]["sides"]) for case in cases if case.name in results for row in case.rows
    ]
    return [
        Figure(row, _least(sides, [row.side], row.fact), _least(sides, row.against, row.fact))
        for row, sides in measured
    ]
