"""`rawkernels train` on Banking77 as a process of its own, from this checkout or an older one."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

from .. import recipes
from ..worker import Bench, Job

#: CuPy and the driver have caches of their own, which must start empty too.
CACHES = "RAWKERNELS_CACHE_DIR", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH"


def _install(checkout: Path, site: Path) -> None:
    """As pip lays it out."""
    shutil.copytree(checkout / "rawkernels", site / "rawkernels", ignore=shutil.ignore_patterns("model"))
    shutil.copytree(checkout / "model", site / "rawkernels/model")


def train(bench: Bench, older: bool = False) -> Job:
    checkout = bench.settings.before if older else Path(__file__).parents[2]
    if checkout is None or not (checkout / "model").is_dir():
        raise FileNotFoundError(f"--before: got {checkout}, expected the folder of an older checkout")
    _install(checkout, bench.scratch)
    settings = recipes.banking77(bench) | {"backend": bench.backend_name}
    command = [sys.executable, "-m", "rawkernels", "train", str(Path(settings.pop("data")).resolve())]
    for name, value in settings.items():
        command.append(f"--{name.replace('_', '-')}={value.resolve() if isinstance(value, Path) else value}")

    def run(out: str, caches: str, *flags: str) -> float:
        environment = os.environ | {name: str(bench.scratch / caches / name) for name in CACHES}
        environment |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(bench.scratch / "bytecode")}
        start = time.perf_counter()
        # `-m` imports from the working folder first.
        subprocess.run([*command, f"--out={out}", *flags], cwd=bench.scratch, env=environment, check=True)
        return time.perf_counter() - start

    def finish() -> None:
        metrics = {}
        for cache in "cold", "warm":
            bench.facts[f"{cache}_seconds"] = run(cache, "caches")
            metrics[cache] = json.loads((bench.scratch / cache / "metrics.json").read_text())
            bench.facts[f"{cache}_train_seconds"] = metrics[cache]["train_seconds"]
        cold, warm = (metrics[cache]["eval_accuracy"] for cache in ("cold", "warm"))
        bench.expect("difference between the two accuracies", abs(cold - warm), 0)
        bench.expect("share of wrong labels", 1 - warm, 1 if bench.smoke else 0.085)

    with bench.long_device_work():
        run("first", "other caches", "--max-steps=2")  # it reads the libraries, and compiles their bytecode
    return Job(finish)
