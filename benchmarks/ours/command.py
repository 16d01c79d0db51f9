"""`rawkernels train` on real data."""

import json
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rawkernels.model._cli import main

from .. import recipes
from ..worker import Bench, Job
from .device import release_memory


def run_training(bench: Bench, recipe: Mapping[str, Any], out: Path) -> dict[str, Any]:
    """Run the command as a user would, progress bar included, and read its metrics."""
    settings = {**recipe, "backend": bench.backend_name, "out": out}
    words = ["train", str(settings.pop("data"))]
    words += [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    if status := main(words):
        raise RuntimeError(f"rawkernels {' '.join(words)} ended with status {status}")
    metrics: dict[str, Any] = json.loads((out / "metrics.json").read_text())
    return metrics


def _job(bench: Bench, recipe: Mapping[str, Any]) -> Job:
    if not bench.settings.cpu:  # whose driver has no cache
        with bench.long_device_work():
            run_training(bench, {**recipe, "epochs": 1}, bench.scratch / "warm-up")  # fills the kernel cache
            release_memory(bench)

    def finish() -> None:
        start = time.perf_counter()
        metrics = run_training(bench, recipe, bench.scratch / "timed")
        bench.facts["command_seconds"] = time.perf_counter() - start  # with reading, evaluating and saving
        bench.facts |= {name: metrics[name] for name in ("steps", "tokens_per_second", "eval_loss")}
        bench.facts["seconds"] = metrics["train_seconds"]
        if "eval_accuracy" in metrics:
            bench.facts["accuracy_percent"] = 100 * metrics["eval_accuracy"]

    return Job(finish)


def banking77(bench: Bench) -> Job:
    return _job(bench, recipes.banking77(bench))


def wikitext2(bench: Bench) -> Job:
    return _job(bench, recipes.wikitext2(bench))
