"""A real training run for each task, as settings of `rawkernels train`. The peers follow the same ones."""

import csv
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from . import recipes
from .worker import Bench

Recipe = dict[str, Any]

_HELD_OUT_ARTICLES = 10  # XQuAD's last


def read_rows(path: Path) -> list[dict[str, str]]:
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def _table(path: Path, header: str, rows: Iterable[Sequence[object]]) -> Path:
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header.split(","), *rows])
    return path


def _recipe(bench: Bench, task: str, data: Path, held_out: Path | None, **settings: Any) -> Recipe:
    common = recipes.banking77(bench) | {"task": task, "data": data, "max_length": 16 if bench.smoke else 128}
    del common["eval"]
    held = {"eval": held_out} if held_out else {"held_out": 0}
    return common | held | settings | ({"max_steps": 4, "max_length": 16} if bench.smoke else {})


def _toy_rows(bench: Bench) -> list[tuple[int, str]]:
    return list(enumerate(dict.fromkeys(row["text"] for row in read_rows(recipes.banking77(bench)["data"]))))


def banking77(bench: Bench) -> Recipe:
    return recipes.banking77(bench) | {"task": "classify"}


def goemotions(bench: Bench) -> Recipe:
    if bench.smoke:
        toy = _table(
            bench.scratch / "toy.csv", "text,labels", ((t, f"a{n % 2};b") for n, t in _toy_rows(bench))
        )
        return _recipe(bench, "multilabel", toy, toy)
    folder = bench.data("goemotions")
    return _recipe(
        bench, "multilabel", folder / "train.tsv", folder / "test.tsv", header="text,labels,id", epochs=3
    )


def stsb(bench: Bench) -> Recipe:
    if bench.smoke:
        toy = _table(bench.scratch / "toy.csv", "text,score", ((text, n) for n, text in _toy_rows(bench)))
        return _recipe(bench, "regress", toy, toy)
    files = (bench.data("stsb") / f"stsb-en-{part}.csv" for part in ("train", "test"))
    return _recipe(bench, "regress", *files, header="sentence1,sentence2,score", epochs=5)


def wnut17(bench: Bench) -> Recipe:
    if bench.smoke:
        toy = bench.scratch / "toy.conll"
        toy.write_text(
            "".join(f"{text.split()[0]}\tB-first\n{text.split()[1]}\tO\n\n" for _, text in _toy_rows(bench))
        )
        return _recipe(bench, "tag", toy, toy)
    folder = bench.data("wnut17")
    return _recipe(bench, "tag", folder / "wnut17train.conll", folder / "emerging.test.annotated", epochs=10)


def banking77_pairs(bench: Bench) -> Recipe:
    """Each text with the next of its intent."""
    intents = defaultdict(list)
    for row in read_rows(recipes.banking77(bench)["data"]):
        intents[row["category"]].append(row["text"])
    pairs = (pair for texts in intents.values() for pair in zip(texts, [*texts[1:], texts[0]], strict=True))
    data = _table(bench.scratch / "pairs.csv", "anchor,positive", pairs)
    return _recipe(bench, "embed", data, None, epochs=3, lr=1e-4)


def xquad_questions(bench: Bench, held_out: bool) -> Iterator[tuple[str, str, list[str]]]:
    """Each question, its paragraph, and all those of its article."""
    if bench.smoke:
        texts = [text for _, text in _toy_rows(bench)]
        yield from ((text, texts[n % 3], texts[:3]) for n, text in enumerate(texts[3:]))
        return
    articles = json.loads((bench.data("xquad") / "xquad.en.json").read_bytes())["data"]
    for article in articles[-_HELD_OUT_ARTICLES:] if held_out else articles[:-_HELD_OUT_ARTICLES]:
        passages = [paragraph["context"] for paragraph in article["paragraphs"]]
        for paragraph in article["paragraphs"]:
            yield from ((each["question"], paragraph["context"], passages) for each in paragraph["qas"])


def _xquad(bench: Bench, task: str) -> Recipe:
    def table(held_out: bool) -> Path:
        path, questions = bench.scratch / f"xquad-{held_out}.csv", xquad_questions(bench, held_out)
        if task == "embed":
            return _table(path, "query,passage", (row[:2] for row in questions))
        rows = ((query, each, int(each == own)) for query, own, passages in questions for each in passages)
        return _table(path, "query,passage,label", rows)

    return _recipe(bench, task, table(False), table(True), epochs=3, lr=1e-4, max_length=256)


def xquad_embed(bench: Bench) -> Recipe:
    return _xquad(bench, "embed")


def xquad_rerank(bench: Bench) -> Recipe:
    return _xquad(bench, "rerank")
