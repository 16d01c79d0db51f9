"""The texts and models that both sides of a pipeline's case get."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from tokenizers import Tokenizer

from rawkernels.model import Bert

from . import recipes, task_recipes
from .worker import Bench

WARM_UP_QUERIES = 50
_MAX_LENGTH = 256  # all-MiniLM-L6-v2's


class Sample(NamedTuple):
    """Of the texts in order of length, one run of neighbours in every few."""

    run: int
    every: int


SAMPLES = {"short": Sample(64, 8), "paragraphs": Sample(4, 36)}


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


def tokenizer(bench: Bench) -> Tokenizer:
    found = Tokenizer.from_file(str(model(bench) / "tokenizer.json"))
    found.no_padding()
    found.enable_truncation(_MAX_LENGTH)
    return found


def sample(bench: Bench, kind: str) -> list[str]:
    """Few enough for a CPU. A peer that sorts them by length pads no more than it would on all the texts."""
    strings, (run, every) = texts(bench, kind), SAMPLES[kind]
    if bench.smoke:
        return strings
    lengths = [len(each.ids) for each in tokenizer(bench).encode_batch_fast(strings)]
    order = sorted(range(len(strings)), key=lengths.__getitem__)
    chosen = sorted(i for rank, i in enumerate(order) if rank // run % every == every // 2)
    return [strings[i] for i in chosen]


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
