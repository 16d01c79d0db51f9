"""Probabilities and metrics, on the host. A metric that is not defined, as for a constant, is 0."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Numbers: TypeAlias = NDArray[Any]


def log_softmax(logits: Numbers) -> Numbers:
    wide = logits.astype(np.float64)
    wide -= wide.max(axis=1, keepdims=True)
    wide -= np.log(np.exp(wide).sum(axis=1, keepdims=True))
    return wide


def sigmoid(logits: Numbers) -> Numbers:
    chances: Numbers = np.exp(-np.logaddexp(0, -logits.astype(np.float64)))
    return chances


def cross_entropy(logits: Numbers, targets: Numbers) -> float:
    return float(-log_softmax(logits)[np.arange(len(logits)), targets].mean())


def binary_cross_entropy(logits: Numbers, targets: Numbers) -> float:
    wide = logits.astype(np.float64)
    return float((np.logaddexp(0, wide) - targets * wide).mean())


def cosent(similarities: Numbers, targets: Numbers) -> float:
    """log(1 + Σ exp(sᵢ - sⱼ) over targets[i] < targets[j]), without forming the pairs."""
    order = np.argsort(targets)
    sums = np.concatenate([[-np.inf], np.logaddexp.accumulate(similarities[order])])
    return float(np.logaddexp.reduce([0, *(sums[targets[order].searchsorted(targets)] - similarities)]))


def likeliest(chances: Numbers, labels: Sequence[str], count: int) -> dict[str, float]:
    return {labels[i]: float(chances[i]) for i in np.argsort(-chances, kind="stable")[:count]}


def _share(part: Any, whole: Any) -> Any:
    return part / np.maximum(whole, 1)


class Counts:
    """For each label: how often it was rightly given, how often it was given, and how often it was due."""

    def __init__(self, right: Numbers, given: Numbers, due: Numbers) -> None:
        self.right, self.given, self.due = right, given, due

    @property
    def precision(self) -> Any:
        return _share(self.right, self.given)

    @property
    def recall(self) -> Any:
        return _share(self.right, self.due)

    @property
    def f1(self) -> Any:
        return _share(2 * self.right, self.given + self.due)

    @property
    def total(self) -> "Counts":
        """Of all labels together, whose scores are the micro averages."""
        return Counts(self.right.sum(), self.given.sum(), self.due.sum())

    def by_label(self, labels: Sequence[str]) -> dict[str, dict[str, float]]:
        columns = self.precision.tolist(), self.recall.tolist(), self.f1.tolist(), self.due.tolist()
        return {
            name: dict(zip(("precision", "recall", "f1", "count"), row, strict=True))
            for name, *row in zip(labels, *columns, strict=True)
        }


def confusions(pairs: Iterable[tuple[str, str]]) -> list[dict[str, Any]]:
    """From each (right label, wrong answer), the commonest first."""
    return [
        {"label": due, "predicted": given, "count": n} for (due, given), n in Counter(pairs).most_common()
    ]


def pearson(x: Numbers, y: Numbers) -> float:
    x, y = x - x.mean(dtype=np.float64), y - y.mean(dtype=np.float64)
    spread = np.linalg.norm(x) * np.linalg.norm(y)
    return float(np.clip(x @ y / spread, -1, 1)) if spread else 0.0


def ranks(values: Numbers) -> Numbers:
    """From 1 for the smallest. Equal values share the mean of their ranks."""
    _, place, counts = np.unique(values, return_inverse=True, return_counts=True)
    shared: Numbers = (np.cumsum(counts) - (counts - 1) / 2)[place]
    return shared


def spearman(x: Numbers, y: Numbers) -> float:
    return pearson(ranks(x), ranks(y))


def reciprocal_rank(scores: Numbers, relevant: Numbers) -> float:
    """Of the first relevant item. It stands behind half of the others that it ties with."""
    best, others = scores[relevant].max(), scores[~relevant]
    return float(1 / (1 + np.count_nonzero(others > best) + np.count_nonzero(others == best) / 2))


def ndcg(scores: Numbers, gains: Numbers) -> float:
    """Over the whole list. Items that tie share their gains."""
    discounts = 1 / np.log2(np.arange(len(scores)) + 2)
    _, place, counts = np.unique(-scores, return_inverse=True, return_counts=True)
    shared = np.repeat(np.bincount(place, gains) / counts, counts)
    return float(shared @ discounts / (np.sort(gains)[::-1] @ discounts))
