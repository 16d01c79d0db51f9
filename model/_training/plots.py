"""The pictures that a run draws. Pillow is imported only then."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from .._core.messages import escaped
from .._tasks._task import Report

_PLOTTED_POINTS = 500
_PLOTTED_LABELS = 25
_CELL, _MARGIN = 26, 36  # pixels
_WHITE, _NAVY = np.array([247, 251, 255]), np.array([8, 48, 107])


def plot_training(
    path: Path,
    series: tuple[Sequence[int], Sequence[float], Sequence[float]],
    evaluations: Mapping[int, Mapping[str, float]],
    metric: str | None,
) -> None:
    """`series` has each step's number, loss and speed. `metric` is the held-out one to show too."""
    from .canvas import ORANGE, PANEL, Series, blank, chart, save

    def held_out(key: str | None) -> Series:
        steps = [step for step, record in evaluations.items() if key in record]
        return Series(steps, [evaluations[step][str(key)] for step in steps], ORANGE, dotted=True)

    count, last = len(series[0]), series[0][-1]
    edges = np.linspace(0, count, min(count, _PLOTTED_POINTS) + 1).round().astype(int)
    steps, losses, rates = np.add.reduceat(np.array(series), edges[:-1], axis=1) / np.diff(edges)
    curves = [Series(steps, losses, name="training")]
    if evaluations:
        curves.append(held_out("eval_loss")._replace(name="held out", joined=False))
    panels = [chart(curves, "loss", last)]
    if (scores := held_out(metric)).steps:
        panels.append(
            chart([scores], f"held-out {str(metric).removeprefix('eval_').replace('_', ' ')}", last)
        )
    panels.append(chart([Series(steps, rates)], "tokens a second", last, from_zero=True))
    picture = blank(PANEL[0] * len(panels), PANEL[1])
    for place, panel in enumerate(panels):
        picture.paste(panel, (place * PANEL[0], 0))
    save(picture, path)


def plot_confusions(path: Path, report: Report) -> None:
    """Of many labels, those in the commonest confusions."""
    from .canvas import blank, font, save, write, write_upwards

    assert report.labels is not None and report.confusions is not None
    confused = (each[side] for each in report.confusions for side in ("label", "predicted"))
    chosen = set(list(dict.fromkeys([*confused, *report.labels]))[:_PLOTTED_LABELS])
    names = [name for name in report.labels if name in chosen]
    counts = np.diag([round(report.labels[name]["recall"] * report.labels[name]["count"]) for name in names])
    for each in report.confusions:
        if {each["label"], each["predicted"]} <= chosen:
            counts[names.index(each["label"]), names.index(each["predicted"])] = each["count"]

    shown = [" ".join(escaped(name if len(name) <= 30 else name[:29] + "…").split()) for name in names]
    cell = max(_CELL, 320 // len(names), math.ceil(font(10).getlength(str(counts.max()))) + 4)
    side = cell * len(names)
    legend = blank(math.ceil(max(map(font(11).getlength, shown))) + 10, side)
    for row, name in enumerate(shown):
        write(legend, legend.width - 6, (row + 0.5) * cell, name, "rm", 11)
    left, top = _MARGIN + legend.width, _MARGIN
    picture = blank(left + side + _MARGIN, top + side + legend.width + _MARGIN)
    picture.paste(legend, (_MARGIN, top))
    picture.paste(legend.rotate(90, expand=True), (left, top + side))

    picture.paste(tuple(_WHITE.tolist()), (left, top, left + side, top + side))
    for row, column in np.argwhere(counts).tolist():
        share = counts[row, column] / max(report.labels[names[row]]["count"], 1)
        x, y, shade = left + column * cell, top + row * cell, _WHITE + share**0.5 * (_NAVY - _WHITE)
        picture.paste(tuple(shade.astype(int).tolist()), (x, y, x + cell, y + cell))
        colour = "white" if share > 0.3 else "black"
        write(picture, x + cell / 2, y + cell / 2, str(counts[row, column]), size=10, colour=colour)
    part = f": the {len(names)} most confused of {len(report.labels):,} labels"
    write(picture, left + side / 2, top / 2, "Held out" + part * (len(names) < len(report.labels)))
    write(picture, left + side / 2, picture.height - _MARGIN / 2, "predicted")
    write_upwards(picture, _MARGIN // 2, top + side // 2, "label")
    save(picture, path)
