"""Each task's report against scikit-learn and SciPy, on outputs with ties and on labels that never occur."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy import special, stats
from sklearn import metrics as peer

from rawkernels.model._data.columns import Example
from rawkernels.model._tasks import task_named
from rawkernels.model._tasks._task import Evaluation

LABELS = list("abcdef")
RANDOM = np.random.default_rng(0)
LOGITS = RANDOM.standard_normal((120, 6)).round(1) - [0, 0, 0, 0, 0, 50]


def judged(task, logits, targets, examples=()):
    evaluator = SimpleNamespace(outputs=lambda data: logits.astype(np.float32))
    return task_named(task)(None, LABELS).judge(
        evaluator, Evaluation(SimpleNamespace(labels=targets), examples)
    )


def assert_by_label(report, due, given):
    expected = peer.precision_recall_fscore_support(due, given, labels=range(6), zero_division=0)
    np.testing.assert_allclose([list(row.values()) for row in report.labels.values()], np.transpose(expected))


def test_classify():
    due, given = np.arange(120) % 4, LOGITS.argmax(axis=1)
    report = judged("classify", LOGITS, due)
    assert report.metrics == pytest.approx(
        {
            "loss": peer.log_loss(due, special.softmax(LOGITS, axis=1), labels=range(6)),
            "accuracy": peer.accuracy_score(due, given),
            "macro_f1": peer.f1_score(due, given, average="macro"),
        }
    )
    assert_by_label(report, due, given)
    matrix = peer.confusion_matrix(due, given, labels=range(6)) * (1 - np.eye(6))
    listed = [matrix[LABELS.index(c["label"]), LABELS.index(c["predicted"])] for c in report.confusions]
    assert listed == [c["count"] for c in report.confusions] == sorted(matrix[matrix > 0], reverse=True)


def test_multilabel():
    due = np.random.default_rng(1).random(LOGITS.shape) < [0.1, 0.3, 0.5, 0.7, 0, 0]
    report = judged("multilabel", LOGITS, due)
    assert report.metrics == pytest.approx(
        {
            "loss": peer.log_loss(due.ravel(), special.expit(LOGITS).ravel()),
            "micro_f1": peer.f1_score(due, LOGITS >= 0, average="micro"),
            "macro_f1": peer.f1_score(due, LOGITS >= 0, average="macro", zero_division=0),
        }
    )
    assert_by_label(report, due, LOGITS >= 0)


def test_regress():
    given, due = LOGITS[:, 0], (LOGITS[:, 0] + LOGITS[:, 1]).round()
    assert judged("regress", LOGITS, due).metrics == pytest.approx(
        {
            "loss": peer.mean_squared_error(due, given),
            "spearman": stats.spearmanr(given, due).statistic,
            "pearson": stats.pearsonr(given, due).statistic,
            "mae": peer.mean_absolute_error(due, given),
        }
    )
    assert judged("regress", 0 * LOGITS, due).metrics["spearman"] == 0


def test_rerank():
    def report(logits, gains):  # the queries' rows are not side by side
        examples = [Example(row, f"query {row % 24}", "passage") for row in range(120)]
        return judged("rerank", logits.T.reshape(-1, 1), gains.T.ravel(), examples).metrics

    tied, first = LOGITS[:, 0].reshape(24, 5).round(), np.eye(5)[np.zeros(24, int)]
    graded = np.maximum(first, np.random.default_rng(2).random(tied.shape).round(1))
    assert report(tied, graded)["ndcg"] == pytest.approx(peer.ndcg_score(graded, tied))
    distinct = np.random.default_rng(3).standard_normal(tied.shape)
    # With one relevant passage, average precision is the reciprocal rank.
    assert report(distinct, first)["mrr"] == pytest.approx(
        peer.label_ranking_average_precision_score(first, distinct)
    )
    assert report(0 * tied, first)["mrr"] == pytest.approx(1 / 3)  # standing first in the file does not help
