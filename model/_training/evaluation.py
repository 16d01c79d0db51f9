"""Scores on held-out data. Each rank takes a share of every batch."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._data.batches import Batch, in_order
from .._inference.scores import log_softmax
from .job import Job
from .team import Team


def evaluate(job: Job, team: Team) -> dict[str, float]:
    job.bert.eval()
    scores = (_masked_scores if job.settings.task == "mlm" else _class_scores)(job, team)
    job.bert.train()
    return scores


def own_parts(batch: Batch, team: Team, accumulate: int) -> list[Batch]:
    """What this rank runs of a global batch, one part after another."""
    return [batch.part(team.rank * accumulate + i, team.size * accumulate) for i in range(accumulate)]


def macro_f1(right: NDArray[Any], predicted: NDArray[Any], actual: NDArray[Any]) -> float:
    """The mean F1 of the labels that occur or are predicted, from counts by label."""
    present = predicted + actual > 0
    return float(np.mean(2 * right[present] / (predicted + actual)[present]))


def _held_out(job: Job, team: Team) -> Iterator[Batch]:
    assert job.held_out
    for batch in in_order(job.held_out, job.settings.batch_size):
        yield from (part for part in own_parts(batch, team, job.settings.accumulate) if part.scored)


def _masked_scores(job: Job, team: Team) -> dict[str, float]:
    total, scored = 0.0, 0
    for batch in _held_out(job, team):
        total += float(
            job.bert.evaluate(batch.ids, None, batch.labels, lengths=batch.lengths, loss_weight=1.0)
        )
        scored += batch.scored
    total, scored = team.sum([total, scored])
    return {"eval_loss": float(total / max(scored, 1))}


def _class_scores(job: Job, team: Team) -> dict[str, float]:
    bert, total = job.bert, 0.0
    counts = np.zeros((3, len(bert.label_names or ())))
    for batch in _held_out(job, team):
        logits = bert.backend.to_numpy(
            bert.logits(batch.ids, lengths=batch.lengths, token_type_ids=batch.types)
        )
        total -= log_softmax(logits)[np.arange(len(logits)), batch.labels].sum()
        guesses = logits.argmax(axis=1)
        for row, labels in zip(
            counts, (guesses[guesses == batch.labels], guesses, batch.labels), strict=True
        ):
            np.add.at(row, labels, 1)
    right, predicted, actual = team.sum(counts)
    return {
        "eval_loss": float(team.sum([total])[0] / actual.sum()),
        "eval_accuracy": float(right.sum() / actual.sum()),
        "eval_macro_f1": macro_f1(right, predicted, actual),
    }
