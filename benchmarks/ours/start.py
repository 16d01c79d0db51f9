"""From the start of a process to the end of BERT-base's first step, with an empty cache and a warm one."""

import importlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

from safetensors.numpy import load_file

import rawkernels
from rawkernels.model import Bert

from .. import inputs
from ..inputs import Shape
from ..worker import Bench, Job
from .process import CACHES
from .steps import new_bert, train_step

SHAPE = Shape(32, 512)


def first_step(bench: Bench) -> Job:
    model = bench.scratch / "model"
    new_bert(rawkernels.get_backend("numpy"), SHAPE.scaled(bench.smoke), "float32").save_pretrained(model)
    caches = {name: str(bench.scratch / name) for name in CACHES}
    command = [sys.executable, "-m", __name__, str(model), "numpy" if bench.smoke else "cuda"]

    def finish() -> None:
        runs = {}
        for cache in ("cold", "warm"):
            runs[cache] = json.loads(
                subprocess.check_output(command, env=os.environ | caches).splitlines()[-1]
            )
            bench.facts |= {f"{cache}_{name}": value for name, value in runs[cache].items()}
        bench.expect("difference between the two losses", abs(runs["cold"]["loss"] - runs["warm"]["loss"]), 0)

    return Job(finish)


def _measure(model: Path, backend_name: str) -> dict[str, float]:
    """Opening the device and uploading the weights count. Imports and reading the file do not."""
    if backend_name == "cuda":
        for module in ("cupy", "nvmath.bindings.cublasLt", "rawkernels.cuda"):
            importlib.import_module(module)
    ids, labels = inputs.masked_batch(SHAPE.scaled(backend_name != "cuda"))
    start = time.perf_counter()
    backend = rawkernels.get_backend(backend_name)
    opened = time.perf_counter()
    bert = Bert.from_pretrained(model, head="mlm", backend=backend, dtype="bfloat16")
    loaded = time.perf_counter()
    bert.train()
    loss = float(backend.to_numpy(train_step(bert)(ids, None, labels)))
    end = time.perf_counter()
    load_file(model / "model.safetensors")
    reading = time.perf_counter() - end
    parts = {"open_seconds": opened - start, "load_seconds": loaded - opened, "read_seconds": reading}
    return {"seconds": end - start - reading, "loss": loss, **parts}


if __name__ == "__main__":
    print(json.dumps(_measure(Path(sys.argv[1]), sys.argv[2])))
