"""Each task in eager Transformers or Sentence Transformers, and a classifier in compiled PyTorch.

A peer's time is that of a warm step: its batches are on the device, and each has already run once.
"""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

import rawkernels
from rawkernels.model._data.batches import Batch
from rawkernels.model._tasks._settings import Settings
from rawkernels.model._training.job import prepare

from .. import task_recipes
from ..inputs import DROPOUT, UNSCORED, Shape
from ..task_recipes import Recipe
from ..worker import Bench, Job, Loop
from . import formulas, pytorch
from .tensors import device_of, put, wait
from .training import train

TIMED_STEPS = 80

#: A model, and for a batch the function that gives its loss.
Trainee = tuple[Any, Callable[[Any], Tensor]]


def _fit(bench: Bench, recipe: Recipe, trainee: Trainee, batches: Sequence[Any]) -> None:
    model, loss = trainee
    train(
        bench,
        recipe,
        model.train().parameters(),
        pytorch.fused_adamw,
        len(batches),
        lambda i: loss(batches[i]),
    )
    wait(bench)


def _timed(bench: Bench, recipe: Recipe, trainee: Trainee, batches: Sequence[Any]) -> Job:
    with bench.long_device_work():
        _fit(bench, recipe, trainee, batches)

    def finish() -> None:
        start = time.perf_counter()
        _fit(bench, recipe, trainee, batches)
        bench.facts["ms"] = 1e3 * (time.perf_counter() - start) / len(batches)

    return Job(finish)


def _padded(bench: Bench, batch: Batch) -> dict[str, Tensor]:
    real = np.arange(batch.lengths.max()) < batch.lengths[:, None]

    def spread(values: Any, filler: int = 0) -> Tensor:
        rows = np.full(real.shape, filler)
        rows[real] = values
        return put(bench, rows)

    tensors = {"input_ids": spread(batch.ids), "attention_mask": spread(1)}
    if batch.types is not None:
        tensors["token_type_ids"] = spread(batch.types)
    kind = "int64" if batch.labels.dtype.kind == "i" else "float32"
    return tensors | {
        "labels": spread(batch.labels, UNSCORED) if batch.by_token else put(bench, batch.labels, kind)
    }


def _our_batches(bench: Bench, recipe: Recipe) -> tuple[int, list[dict[str, Tensor]]]:
    """The number of labels, and the command's own first batches."""
    job = prepare(Settings(**recipe), rawkernels.get_backend("numpy"))
    batches = [_padded(bench, job.batches.at(step)) for step in range(min(job.steps, TIMED_STEPS))]
    return job.bert.num_labels, batches


def eager(bench: Bench, recipe: str) -> Job:
    """Transformers, which takes the loss from the labels' type and shape."""
    settings = getattr(task_recipes, recipe)(bench)
    labels, batches = _our_batches(bench, settings)
    library: Any = transformers
    kind = (
        library.BertForTokenClassification
        if settings["task"] == "tag"
        else library.BertForSequenceClassification
    )
    model = kind.from_pretrained(
        settings["model"], num_labels=labels, dtype=torch.float32, ignore_mismatched_sizes=True
    )
    return _timed(bench, settings, (model.to(device_of(bench)), lambda batch: model(**batch).loss), batches)


def compiled(bench: Bench, recipe: str, kernel: str) -> Loop:
    """A graph has one shape, so this is the step on a batch of the median padded length."""
    settings = getattr(task_recipes, recipe)(bench)
    classes, batches = _our_batches(bench, settings)
    batch = sorted(batches, key=lambda each: each["input_ids"].shape[1])[len(batches) // 2]
    config = transformers.AutoConfig.from_pretrained(settings["model"])
    sizes = config.hidden_size, config.num_attention_heads, config.num_hidden_layers, config.vocab_size
    count, length = batch["input_ids"].shape
    shape = Shape(count, length, *sizes)
    arguments = batch["input_ids"], batch["labels"], shape.heads, DROPOUT, batch["attention_mask"].bool()
    ends = formulas.classifier_ends(shape, classes)
    return pytorch.whole_step(bench, shape, kernel, ends, formulas.classifier, *arguments)


def _row_batches(recipe: Recipe, seed: int) -> list[list[dict[str, str]]]:
    """For embed, a row whose text is already in the batch waits, as in `NoDuplicatesBatchSampler`."""
    rows, random, batches = task_recipes.read_rows(recipe["data"]), np.random.default_rng(seed), []
    for _ in range(recipe["epochs"]):
        waiting = [rows[i] for i in random.permutation(len(rows))]
        while waiting:
            batch, later, seen = list[dict[str, str]](), list[dict[str, str]](), set[str]()
            for row in waiting:
                fits = len(batch) < recipe["batch_size"] and seen.isdisjoint(row.values())
                (batch if fits else later).append(row)
                if fits and recipe["task"] == "embed":
                    seen.update(row.values())
            batches.append(batch)
            waiting = later
    return batches


def _sentence_trainee(
    bench: Bench, recipe: Recipe, seed: int, most_steps: int | None
) -> tuple[Trainee, list[Any]]:
    import sentence_transformers as library
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
    from sentence_transformers.util import batch_to_device

    torch.manual_seed(seed)
    options: dict[str, Any] = {"device": device_of(bench), "model_kwargs": {"dtype": torch.float32}}
    rows = _row_batches(recipe, seed)[: recipe.get("max_steps", most_steps)]
    columns = [list(zip(*(row.values() for row in batch), strict=True)) for batch in rows]
    if recipe["task"] == "embed":
        model: Any = library.SentenceTransformer(str(recipe["model"]), **options)
        model.max_seq_length, loss = recipe["max_length"], MultipleNegativesRankingLoss(model)
        texts = [
            [batch_to_device(model.preprocess(list(side)), model.device) for side in both] for both in columns
        ]
        return (model, lambda both: loss([dict(side) for side in both], None)), texts

    options["model_kwargs"]["ignore_mismatched_sizes"] = True
    model = library.CrossEncoder(
        str(recipe["model"]), num_labels=1, max_length=recipe["max_length"], **options
    )

    def pairs(queries: Any, passages: Any, labels: Any) -> tuple[Any, Tensor]:
        tokens = model.tokenizer(queries, passages, padding=True, truncation=True, return_tensors="pt")
        return tokens.to(model.device), put(bench, np.array(labels, np.float32))

    def binary(batch: tuple[Any, Tensor]) -> Tensor:
        return F.binary_cross_entropy_with_logits(model.model(**batch[0]).logits[:, 0], batch[1])

    return (model, binary), [pairs(*batch) for batch in columns]


def _xquad_mrr(bench: Bench, task: str, model: Any) -> float:
    questions = list(task_recipes.xquad_questions(bench, held_out=True))
    if task == "embed":
        passages = list(dict.fromkeys(own for _, own, _ in questions))
        scores = model.similarity(model.encode([row[0] for row in questions]), model.encode(passages)).numpy()
        places = [passages.index(own) for _, own, _ in questions]
    else:
        pairs = [(query, passage) for query, _, passages in questions for passage in passages]
        scores = model.predict(pairs, batch_size=256, activation_fn=torch.nn.Identity()).reshape(
            len(questions), -1
        )
        places = [passages.index(own) for _, own, passages in questions]
    return statistics.mean(
        1 / int((row >= row[place]).sum()) for row, place in zip(scores, places, strict=True)
    )


def sentence_transformers(bench: Bench, recipe: str, seeds: int = 0) -> Job:
    """With `seeds`, it first trains so many times to the end, for its MRR on XQuAD."""
    settings, scores = getattr(task_recipes, recipe)(bench), []
    for seed in range(min(seeds, 1) if bench.smoke else seeds):
        trainee, batches = _sentence_trainee(bench, settings, seed, None)
        with bench.long_device_work():
            _fit(bench, settings, trainee, batches)
            scores.append(_xquad_mrr(bench, settings["task"], trainee[0]))
        bench.facts |= {"score": statistics.mean(scores), "scores": scores}
    return _timed(bench, settings, *_sentence_trainee(bench, settings, 0, TIMED_STEPS))
