"""The pictures that a run draws. Matplotlib is slow to import, and needs no display."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .._core.messages import escaped
from .._tasks._task import Report

_PLOTTED_POINTS = 500
_PLOTTED_LABELS = 25


def plot_training(
    path: Path,
    series: tuple[Sequence[int], Sequence[float], Sequence[float]],
    evaluations: Mapping[int, Mapping[str, float]],
    metric: str | None,
) -> None:
    """`series` has each step's number, loss and speed. `metric` is the held-out one to show too."""
    from matplotlib.figure import Figure

    def held_out(key: str | None) -> tuple[list[int], list[float]]:
        steps = [step for step, record in evaluations.items() if key in record]
        return steps, [evaluations[step][str(key)] for step in steps]

    panels = 3 if held_out(metric)[0] else 2
    figure = Figure(figsize=(4.5 * panels + 1, 3.5), layout="constrained")
    loss, *score, speed = figure.subplots(1, panels)
    runs = np.array_split(np.arange(len(series[0])), min(len(series[0]), _PLOTTED_POINTS))
    steps, losses, rates = ([values[run].mean() for run in runs] for values in map(np.asarray, series))
    loss.plot(steps, losses, linewidth=1, label="training")
    if evaluations:
        loss.plot(*held_out("eval_loss"), "o", label="held out")
    loss.set(xlabel="step", ylabel="loss")
    loss.legend()
    for axes in score:
        axes.plot(*held_out(metric), "o-", color="C1", linewidth=1)
        name = str(metric).removeprefix("eval_").replace("_", " ")
        axes.set(xlabel="step", ylabel=f"held-out {name}", xlim=loss.get_xlim())
    speed.plot(steps, rates, linewidth=1)
    speed.set(xlabel="step", ylabel="tokens a second", ylim=(0, 1.1 * max(rates)))
    figure.savefig(path, dpi=100)


def plot_confusions(path: Path, report: Report) -> None:
    """Of many labels, those in the commonest confusions."""
    from matplotlib.figure import Figure

    assert report.labels is not None and report.confusions is not None
    confused = (each[side] for each in report.confusions for side in ("label", "predicted"))
    chosen = set(list(dict.fromkeys([*confused, *report.labels]))[:_PLOTTED_LABELS])
    names = [name for name in report.labels if name in chosen]
    counts = np.diag([round(report.labels[name]["recall"] * report.labels[name]["count"]) for name in names])
    for each in report.confusions:
        if {each["label"], each["predicted"]} <= chosen:
            counts[names.index(each["label"]), names.index(each["predicted"])] = each["count"]

    shown = [escaped(name if len(name) <= 30 else name[:29] + "…") for name in names]
    side = 2.5 + 0.3 * len(names) + 0.07 * max(map(len, shown))
    figure = Figure(figsize=(side, side), layout="constrained")
    axes: Any = figure.subplots()
    shares = counts / np.array([[max(report.labels[name]["count"], 1)] for name in names])
    axes.imshow(np.sqrt(shares), cmap="Blues", vmin=0, vmax=1)
    for row, column in zip(*np.nonzero(counts), strict=True):
        colour = "white" if shares[row, column] > 0.4 else "black"
        axes.text(column, row, counts[row, column], ha="center", va="center", fontsize=7, color=colour)
    plain = {"parse_math": False, "fontsize": 8}  # a label is text, whatever dollar signs it has
    axes.set_xticks(range(len(names)), shown, rotation=90, **plain)
    axes.set_yticks(range(len(names)), shown, **plain)
    part = f": the {len(names)} most confused of {len(report.labels):,} labels" * (
        len(names) < len(report.labels)
    )
    axes.set(xlabel="predicted", ylabel="label", title=f"Held out{part}")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # report.json has the names in any script
        figure.savefig(path, dpi=100)
