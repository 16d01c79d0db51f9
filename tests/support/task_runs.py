"""Small runs of each task."""

import json

import numpy as np
import pytest

from rawkernels.model import train
from support.training_runs import FILLERS, TOPICS, labelled_rows, small_run, write_csv


def _multilabel(count):
    for number, (text, label) in enumerate(labelled_rows(count)):
        yield (text + " extra", f"{label};more") if number % 4 == 0 else (text, label)


def _regress(count):
    return ((text, 150_000 + 90_000 * list(TOPICS).index(label)) for text, label in labelled_rows(count))


def _rerank(count):
    random = np.random.default_rng(0)
    for number, (query, label) in enumerate(labelled_rows(count // 3)):
        for topic, words in TOPICS.items():
            yield f"{query} {number}", " ".join(random.choice(words, 3)), int(topic == label)


def _embed(count):
    """Every seventh passage comes again, and every third row has a negative."""
    random = np.random.default_rng(0)
    passages = [" ".join(random.choice(TOPICS[label], 4)) for _, label in labelled_rows(count)]
    for number, (query, _) in enumerate(labelled_rows(count)):
        yield (
            query,
            passages[number - 3 * (number % 7 == 6)],
            "" if number % 3 else f"a {passages[number - 1]}",
        )


def tagged_sentences(count, seed=0):
    """Words and their tags in BIO. Some sentences pass `small_run`'s length."""
    random = np.random.default_rng(seed)
    for _ in range(count):
        words, tags = [], []
        for kind in random.choice(list(TOPICS), random.integers(1, 5)):
            fillers, names = (random.choice(some, random.integers(1, 4)) for some in (FILLERS, TOPICS[kind]))
            words += [*fillers.tolist(), *names.tolist()]
            tags += ["O"] * len(fillers) + [f"B-{kind}"] + [f"I-{kind}"] * (len(names) - 1)
        yield words, tags


def _tag(count):
    return ((" ".join(words), " ".join(tags)) for words, tags in tagged_sentences(count))


TABLES = {
    "classify": (["text", "label"], labelled_rows),
    "embed": (["query", "passage", "negative"], _embed),
    "mlm": (["text", "label"], labelled_rows),
    "multilabel": (["text", "labels"], _multilabel),
    "regress": (["text", "score"], _regress),
    "rerank": (["query", "passage", "label"], _rerank),
    "tag": (["tokens", "tags"], _tag),
}


def task_file(folder, task, count=60):
    header, rows = TABLES[task]
    return write_csv(folder / f"{task}-{count}.csv", header, rows(count))


def task_run(folder, task, **changes):
    """Settings for `train`, in float32 on every back end."""
    return small_run(folder, task) | {"data": task_file(folder, task), "dtype": "float32"} | changes


def records(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


class Crash(Exception):
    pass


def crash_after(step, **settings):
    """Run until the record of `step`, and end there without a checkpoint of it, as a kill would."""

    def callback(record):
        if record["step"] >= step:
            raise Crash

    with pytest.raises(Crash):
        train(**settings, callback=callback)
