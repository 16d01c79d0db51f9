"""Small data sets, and runs of the command in this process or in another."""

import csv
import json
import os
import subprocess
import sys
import time

import numpy as np
from safetensors.numpy import load_file

from rawkernels.model._families import family_of
from rawkernels.model._tasks._settings import flag
from support.tiny_bert import tiny_config

TOPICS = {
    "007": ["agent", "secret", "mission", "gadget", "villain"],
    "NA": ["sodium", "metal", "salt", "element", "atom"],
    "fruit": ["apple", "pear", "plum", "grape", "melon"],
}
FILLERS = ["the", "a", "of", "with", "some", "very", "and", "near"]


def labelled_rows(count, seed=0):
    random = np.random.default_rng(seed)
    for row in range(count):
        label = list(TOPICS)[row % len(TOPICS)]
        words = [*random.choice(TOPICS[label], 3), *random.choice(FILLERS, random.integers(1, 9))]
        yield " ".join(random.permutation(words)), label


def write_csv(path, header, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def small_run(folder, task="classify", model_type="bert", **changes):
    """Settings for `train`: a tiny model from scratch, on 50 examples that are written into `folder`."""
    config = folder / "tiny.json"
    config.write_text(json.dumps(family_of(model_type).to_json(tiny_config(model_type, vocab_size=200))))
    data = write_csv(folder / "data.csv", ["text", "label"], labelled_rows(50))
    settings = {"data": data, "task": task, "config": config, "max_length": 16, "batch_size": 8, "lr": 2e-3}
    settings |= {"max_steps": 8, "out": folder / "out", "cache_dir": folder / "cache", "quiet": True}
    return settings | {"backend": "numpy"} | changes


def words(settings):
    """The command line for those settings."""
    line = ["train", str(settings["data"])]
    for name, value in settings.items():
        if name != "data" and value is not None:
            line += [flag(name)] if value is True else [flag(name), str(value)]
    return line


def start(settings, launcher=(), program=("-m", "rawkernels"), **options):
    # Ranks share the cores. A lone process keeps our number of threads, on which BLAS's bits depend.
    environment = os.environ | ({"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"} if launcher else {})
    command = [*launcher, sys.executable, *program, *words(settings)]
    return subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True, **options)


def finish(process, status=0):
    """What it said."""
    try:
        said = process.communicate(timeout=300)[1]
    finally:
        process.terminate()
    assert process.returncode == status, said
    return said


def wait_for(condition, process):
    deadline = time.monotonic() + 300
    while not condition():
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.001)


def steps_logged(out):
    path = out / "metrics.jsonl"
    return path.read_bytes().count(b'"lr"') if path.exists() else 0


def losses(out):
    records = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    return [(record["step"], record["loss"]) for record in records if "loss" in record]


def weights(out):
    return np.concatenate(
        [array.ravel() for _, array in sorted(load_file(out / "model.safetensors").items())]
    )


def assert_same_run(out, expected):
    assert losses(out) == losses(expected)
    for name in "model.safetensors", "tokenizer.json", "config.json":
        assert (out / name).read_bytes() == (expected / name).read_bytes(), name
