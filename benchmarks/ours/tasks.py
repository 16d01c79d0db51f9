"""`rawkernels train` for each task: its quality over several seeds, and the time of one run."""

import json
import statistics
import subprocess
import sys
import time
from typing import Any

import numpy as np

from rawkernels.model import embed, train

from .. import recipes, task_recipes
from ..worker import Bench, Job
from .device import release_memory


def _neighbour_accuracy(bench: Bench, model: str) -> float:
    """Each test text of Banking77 gets the intent of the closest training text."""
    files = recipes.banking77(bench)
    vectors, intents = [], []
    for rows in map(task_recipes.read_rows, (files["data"], files["eval"])):
        found = embed(model, [row["text"] for row in rows], batch_size=1024, backend=bench.backend_name)
        vectors.append(found / np.linalg.norm(found, axis=1, keepdims=True))
        intents.append(np.array([row["category"] for row in rows]))
    return float(np.mean(intents[0][(vectors[1] @ vectors[0].T).argmax(axis=1)] == intents[1]))


def run(bench: Bench, recipe: str, metric: str, seeds: int = 3, whole_process: bool = False) -> Job:
    """The other seeds go first, and fill the kernel cache for the one that is timed."""
    settings = getattr(task_recipes, recipe)(bench) | {"backend": bench.backend_name, "quiet": True}
    scores = []

    def once(seed: int, as_process: bool = False) -> dict[str, Any]:
        own = settings | {"seed": seed, "out": bench.scratch / f"seed-{seed}"}
        metrics = _in_a_process(bench, own) if as_process else train(**own)
        scores.append(metrics[metric] if metric in metrics else _neighbour_accuracy(bench, str(own["out"])))
        return metrics

    with bench.long_device_work():
        for seed in range(1, 2 if bench.smoke else seeds):
            once(seed)
        release_memory(bench)

    def finish() -> None:
        metrics = once(0, whole_process)
        bench.facts |= {"seconds": metrics["train_seconds"], "steps": metrics["steps"]}
        bench.facts["ms"] = 1e3 * metrics["train_seconds"] / metrics["steps"]
        bench.facts |= {"score": statistics.mean(scores), "scores": scores}

    return Job(finish)


def _in_a_process(bench: Bench, settings: dict[str, Any]) -> dict[str, Any]:
    flags = [f"--{k.replace('_', '-')}={v}" for k, v in settings.items() if k not in ("data", "quiet")]
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "rawkernels", "train", settings["data"], *flags], check=True)
    bench.facts["process_seconds"] = time.perf_counter() - start
    metrics: dict[str, Any] = json.loads((settings["out"] / "metrics.json").read_text())
    return metrics
