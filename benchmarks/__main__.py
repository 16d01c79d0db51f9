"""Time rawkernels and its peers on an NVIDIA GPU, and print each figure beside its target."""

import argparse
import contextlib
import dataclasses
import datetime
import importlib.metadata
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import rawkernels

from . import harness, results
from .cases import CASES
from .pipeline_cases import TRAIN_PROCESS
from .plan import Case, Settings

PACKAGES = (
    "torch",
    "triton",
    "transformers",
    "sentence-transformers",
    "peft",
    "deepspeed",
    "jax",
    "cupy-cuda12x",
    "cupy-cuda13x",
    "nvmath-python",
)

#: Many processes share the host and the card, so none may take all of either.
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "PYTHONUNBUFFERED": "1",
    "PYTHONFAULTHANDLER": "1",
    "RAWKERNELS_TRACEBACK": "1",
    "PYTHONWARNINGS": "ignore:resource_tracker",  # it cleans up after the workers that we kill, and says so
}


def _parser() -> argparse.ArgumentParser:
    groups = dict.fromkeys(case.group for case in CASES)
    listing = "\n".join(f"  {g}: {' '.join(c.name for c in CASES if c.group == g)}" for g in groups)
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog=f"groups and their cases:\n{listing}\n\nThen see `python -m benchmarks.report`.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("names", nargs="*", help="cases or groups (default: all)")
    add("--ours-only", action="store_true", help="run no peer, and check only against our own fp32 kernels")
    add("--no-check", action="store_true", help="with --ours-only: do not check results")
    add("--no-sustained", action="store_true", help="leave out the 20 s runs")
    add("--smoke", action="store_true", help="toy sizes on the CPU, to try the benchmarks themselves")
    add(
        "--out", type=Path, default=Path("build/benchmarks"), help="folder for results (default: %(default)s)"
    )
    add("--data", type=Path, help="folder with the data sets that benchmarks/README.md lists")
    add("--models", type=Path, help="folder with all-MiniLM-L6-v2/")
    add("--before", type=Path, help=f"an older checkout's folder, without which {TRAIN_PROCESS} has no peer")
    add("--timeout", type=float, default=Settings.timeout, help="seconds for a side (default: %(default)s)")
    return parser


def _card() -> tuple[str, str, float]:
    """Its name, its driver and its free gigabytes, without opening a context on it."""
    card = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    query = ["nvidia-smi", f"--id={card}", "--query-gpu=name,driver_version,memory.free"]
    try:
        line = subprocess.check_output([*query, "--format=csv,noheader,nounits"], text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"The benchmarks need an NVIDIA GPU ({error}). --smoke runs them at toy size on the CPU.")
    name, driver, mebibytes = line.strip().split(", ")
    return name, driver, float(mebibytes) * 2**20 / 1e9


def _versions() -> dict[str, str]:
    versions = {"python": sys.version.split()[0], "rawkernels": rawkernels.__version__}
    for name in PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def _without(case: Case, side: str) -> Case:
    return dataclasses.replace(case, sides={name: each for name, each in case.sides.items() if name != side})


def print_case(case: Case, sides: Mapping[str, harness.Facts], elapsed: float) -> None:
    times = (f"{name} {facts['ms']:.4g} ms" for name, facts in sides.items() if "ms" in facts)
    print(f"[{elapsed:3.0f} s] {case.name}: {', '.join(times)}", flush=True)
    for name, facts in sides.items():
        if "error" in facts:
            tail = [
                line[:200]
                for line in facts["error"].splitlines()
                if line.strip(" ^~") and "<frozen" not in line
            ][-8:]
            print(f"  {name} FAILED", *tail, sep="\n    ", flush=True)


def print_table(figures: Sequence[results.Figure]) -> None:
    lines = [results.HEADINGS, *(figure.cells() for figure in figures)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("  ".join(map(str.ljust, line, widths)).rstrip())


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 1 if a side failed or gave a wrong result. A missed target is only reported."""
    parser = _parser()
    options = parser.parse_args(arguments)
    if unknown := set(options.names) - {name for case in CASES for name in (case.name, case.group)}:
        parser.error(f"no case or group is called {', '.join(sorted(unknown))}; --help lists them")
    if options.no_check and not options.ours_only:
        parser.error("--no-check needs --ours-only: a comparison counts only with a checked result")
    cases = [case for case in CASES if not options.names or {case.name, case.group} & set(options.names)]
    if options.no_sustained:
        cases = [dataclasses.replace(case, sustain_seconds=0) for case in cases]
    if not options.before:
        cases = [_without(case, "before") for case in cases]
    folders = {name: getattr(options, name) for name in ("data", "models", "before")}
    settings = Settings(
        options.smoke, options.ours_only, not options.no_check, timeout=options.timeout, **folders
    )
    device, driver, gigabytes = ("CPU at toy size", "none", float("inf")) if options.smoke else _card()
    about = {
        "device": device,
        "versions": _versions() | {"driver": driver},
        "date": str(datetime.date.today()),
    }
    # Partial runs have files of their own, so that they never replace a comparison.
    path = options.out / (
        "smoke.json" if options.smoke else "ours.json" if options.ours_only else "results.json"
    )
    os.environ.update(ENVIRONMENT)

    start, measured = time.monotonic(), results.Results()
    for case, sides in harness.run(cases, settings, 0.93 * gigabytes):
        measured[case.name] = about | {"sides": sides}
        results.merge(path, measured)
        print_case(case, sides, time.monotonic() - start)
    print(f"\n{device}; the full results are in {path}")
    print_table(results.figures(cases, measured))
    return int(any("error" in facts for case in measured.values() for facts in case["sides"].values()))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that workers are ended
    sys.exit(main())
