"""Add results to the recorded ones, then redraw the tables and the charts in the docs."""

import argparse
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from . import results
from .cases import CASES

ROOT = Path(__file__).parent.parent
#: A page has a table wherever it names some groups of cases.
START, END = "<!-- results: {} -->", "<!-- end of results -->"
_SECTION = re.compile(f"{START.format('([^>]*)')}.*?{END}", re.DOTALL)
SETTING = "setting"  # in place of groups, for the device and the versions
CURVES = "curves"  # likewise, for the held-out losses of pretraining with and without FP8
CHART, CURVES_CHART = "performance.svg", "fp8-curves.svg"


def _markdown(lines: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def table(recorded: results.Results, groups: Sequence[str]) -> str:
    """Figures alone: the targets are for those who run the benchmarks."""
    cases = [case for group in groups for case in CASES if case.group == group]
    lines: list[tuple[str, ...]] = [results.HEADINGS[:4], ("---",) * 4]
    lines += [figure.cells()[:4] for figure in results.figures(cases, recorded)]
    return _markdown(lines)


def setting(recorded: results.Results) -> str:
    cases = recorded.values()
    devices, dates = (", ".join(sorted({case[key] for case in cases})) for key in ("device", "date"))
    versions = {f"{name} {number}" for case in cases for name, number in case["versions"].items()}
    return f"Measured on {devices}, {dates}, with {', '.join(sorted(versions))}."


def _save(figure: Any, path: Path) -> None:
    from matplotlib import rc_context

    with rc_context({"svg.hashsalt": "rawkernels"}):  # equal results give an equal file
        figure.savefig(path, metadata={"Date": None})


def curves(recorded: results.Results, path: Path) -> str:
    """Draws them, and gives the picture's link with their figures."""
    from matplotlib.figure import Figure

    sides = recorded.get("fp8-wikitext2", {}).get("sides", {})
    runs = {"bf16": sides.get("bf16", {}), "FP8": sides.get("ours", {})}
    if any("error" in run or not run.get("curve") for run in runs.values()):
        return "The curves have not been measured."
    losses = {name: dict(run["curve"]) for name, run in runs.items()}
    figure = Figure(figsize=(7, 3.5), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "Step", "ylabel": "Held-out loss on WikiText-2"})
    for (name, curve), style in zip(losses.items(), ("o-", "x--"), strict=True):
        axes.plot(list(curve), list(curve.values()), style, label=name)
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    _save(figure, path)
    steps = [step for step in losses["bf16"] if step in losses["FP8"]]
    lines = [["Step", *(f"{step:,}" for step in steps)], ["---"] * (1 + len(steps))]
    lines += [[name, *(f"{curve[step]:.3f}" for step in steps)] for name, curve in losses.items()]
    return f"![Held-out loss in bf16 and in FP8]({path.name})\n\n{_markdown(lines)}"


def draw(recorded: results.Results, path: Path) -> None:
    """A bar for each speed-up."""
    from matplotlib.figure import Figure

    found = [
        (f.row, f.value) for f in results.figures(CASES, recorded) if f.row.form == "speed-up" and f.value
    ]
    places, values = range(len(found)), [value for _, value in found]
    figure = Figure(figsize=(9, 1.2 + 0.3 * len(found)), layout="constrained")
    axes = figure.subplots()
    # Bars grow from 1, where both sides are equally fast.
    axes.barh(places, [value - 1 for value in values], 0.65, left=1, color="#2a78b5")
    axes.set_xscale("log")
    axes.set_xticks(ticks := [0.25, 0.5, 1, 1.5, 2, 3, 5, 10, 20, 50, 100], [f"{tick:g}×" for tick in ticks])
    axes.set_xlim(0.9 * min([1, *values]), 1.1 * max([1, *values]))
    axes.minorticks_off()
    axes.axvline(1, color="#222222", linewidth=0.8)
    axes.set_yticks(places, [f"{row.work} (vs {row.against_name})" for row, _ in found], fontsize=9)
    figures = axes.secondary_yaxis("right")
    figures.set_yticks(places, [f"{value:.3g}×" for value in values], fontweight="bold")
    figures.tick_params(length=0)
    figures.spines["right"].set_visible(False)
    axes.set_xlabel("Speed-up over the peer, timed in the same run")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    _save(figure, path)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="results.json files, oldest first")
    parser.add_argument("--recorded", type=Path, default=ROOT / "benchmarks/results.json")
    parser.add_argument("--page", type=Path, default=ROOT / "docs/performance.md")
    options = parser.parse_args(arguments)
    for path in (options.page, *(options.files or [options.recorded])):
        if not path.is_file():
            parser.error(f"{path} does not exist")
    page = options.page.read_text(encoding="utf-8")
    added = {name: case for path in options.files for name, case in results.load(path).items()}
    placed = {group for groups in _SECTION.findall(page) for group in groups.split()}
    if homeless := {case.group for case in CASES if case.name in added} - placed:
        parser.error(f"{options.page} lacks the lines {START.format(' '.join(sorted(homeless)))} and {END}")
    recorded = results.merge(options.recorded, added)

    def section(match: re.Match[str]) -> str:
        if match[1] == SETTING:
            text = setting(recorded)
        elif match[1] == CURVES:
            text = curves(recorded, options.page.with_name(CURVES_CHART))
        else:
            text = table(recorded, match[1].split())
        return f"{START.format(match[1])}\n\n{text}\n\n{END}"

    draw(recorded, options.page.with_name(CHART))
    options.page.write_text(_SECTION.sub(section, page), encoding="utf-8")


if __name__ == "__main__":
    main()
