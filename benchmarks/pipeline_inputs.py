"""The texts and models that both sides of a pipeline's case get."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from rawkernels.model import Bert

from . import recipes, task_recipes
from .worker import Bench

WARM_UP_QUERIES = 50


def model(bench: Bench) -> Path:
    return Path(recipes.banking77(bench)["model"])


def reranker(bench: Bench) -> Path:
    """The model with a seeded head, which makes it as large as ms-marco-MiniLM-L6-v2."""
    folder = bench.scratch / "reranker"
    Bert.from_pretrained(model(bench), "rerank", backend="numpy").save_pretrained(folder)
    return folder


def texts(bench: Bench, kind: str) -> list[str]:
    if kind == "short":
        return [row["text"] for row in task_recipes.read_rows(recipes.banking77(bench)["eval"])]
    lines = recipes.wikitext2(bench)["data"].read_text("utf-8").splitlines()
    return [line.strip() for line in lines if len(line) > 200 or bench.smoke]


def queries(bench: Bench) -> Iterator[str]:
    return itertools.cycle(texts(bench, "short"))


def search(bench: Bench) -> tuple[str, list[str]]:
    return "Where does the European lobster live?", texts(bench, "paragraphs")[:100]


def reference(bench: Bench) -> Path:
    """Where the peer's side leaves its float32 results, for ours to be checked against."""
    return bench.scratch.parent / "reference.npy"


def median_ms(work: Callable[[], object], times: int) -> float:
    durations = []
    for _ in range(times):
        start = time.perf_counter()
        work()
        durations.append(time.perf_counter() - start)
    return 1e3 * statistics.median(durations)
