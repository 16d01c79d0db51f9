"""Sentence Transformers, from Python strings to results on the host."""

import functools
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer

from .. import pipeline_inputs as given
from ..worker import Bench, Job, Loop
from .tensors import device_of

DEFAULT_BATCH = 32


def _load(bench: Bench, kind: Any, folder: Path) -> Any:
    """In float32, as the published weights are."""
    return kind(str(folder), device=str(device_of(bench)), model_kwargs={"dtype": torch.float32})


def _at_its_best(bench: Bench, call: Callable[..., object], sizes: Sequence[int], times: int) -> Job:
    calls = {size: functools.partial(call, batch_size=size) for size in sizes}
    with bench.long_device_work():
        for work in calls.values():
            work()

    def finish() -> None:
        found = {size: given.median_ms(work, times) for size, work in calls.items()}
        bench.facts |= {"ms": min(found.values()), "ms_by_batch_size": found}

    return Job(finish)


def embed(bench: Bench, texts: str, dtype: str) -> Job:
    model, strings = _load(bench, SentenceTransformer, given.model(bench)), given.texts(bench, texts)
    with bench.long_device_work():
        np.save(given.reference(bench), model.encode(strings, batch_size=256))
    if dtype == "float32":
        return _at_its_best(bench, functools.partial(model.encode, strings), [DEFAULT_BATCH], 1)
    return _at_its_best(bench, functools.partial(model.half().encode, strings), [128, 256, 512, 1024], 1)


def embed_sample(bench: Bench, texts: str, size: int, is_reference: bool) -> Loop:
    """In bfloat16. `encode` sorts the texts by length."""
    model, strings = _load(bench, SentenceTransformer, given.model(bench)), given.sample(bench, texts)
    if is_reference:
        np.save(given.reference(bench), model.encode(strings))
    return Loop(functools.partial(model.bfloat16().encode, strings, batch_size=size), wait=lambda: None)


def query(bench: Bench) -> Loop:
    model, queries = _load(bench, SentenceTransformer, given.model(bench)), given.queries(bench)
    first = list(itertools.islice(queries, given.WARM_UP_QUERIES))
    np.save(given.reference(bench), model.encode(first))
    model.half().encode(first, batch_size=1)
    return Loop(lambda: model.encode(next(queries)), wait=lambda: None)


def rank(bench: Bench) -> Job:
    model, (question, passages) = _load(bench, CrossEncoder, given.reranker(bench)), given.search(bench)
    pairs = [(question, passage) for passage in passages]
    np.save(given.reference(bench), model.predict(pairs, activation_fn=torch.nn.Identity()))
    ranking = functools.partial(model.half().rank, question, passages)
    return _at_its_best(bench, ranking, [DEFAULT_BATCH, 50, 100], 5)
