"""One label for each text or pair."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._api.bert import Bert
from .._data.batches import LabelledTexts
from .._data.columns import Example
from .._data.labelled import labelled_examples, read_labelled
from .._data.split import Split
from .._hub.tokenizer import Encoded
from . import _metrics as metrics
from ._evaluator import Evaluator
from ._labels import weighted_cross_entropy
from ._settings import Settings
from ._table_task import TableTask
from ._task import Data, Evaluation, Report


class Classify(TableTask):
    head = "classify"
    metrics = "accuracy", "macro_f1"
    fields = "label", "probability"
    options = "class_weights", "keep_labels"
    draws_confusions = True

    read_split = staticmethod(read_labelled)
    read = staticmethod(labelled_examples)

    def labels_of(self, example: Example) -> Sequence[str]:
        return (str(example.label),)

    def dataset(self, examples: Sequence[Example]) -> LabelledTexts:
        numbers = {name: number for number, name in enumerate(self.labels)}
        targets = np.array([numbers[str(example.label)] for example in examples], np.int32)
        return LabelledTexts(self.encode(examples), targets, self.tokens.with_types)

    def facts(self, split: Split[Example]) -> dict[str, Any]:
        if not split.held_out:
            return {}
        counts = Counter(example.label for example in split.train)
        commonest = max(self.labels, key=counts.__getitem__)
        return {"majority_accuracy": float(np.mean([e.label == commonest for e in split.held_out]))}

    def start(self, bert: Bert, data: Data, settings: Settings) -> None:
        super().start(bert, data, settings)
        if settings.class_weights is not None:
            bert._use_loss(weighted_cross_entropy(settings.class_weights, self.labels, data.train.labels))

    def judge(self, evaluator: Evaluator, evaluation: Evaluation) -> Report:
        logits, due, labels = evaluator.outputs(evaluation.data), evaluation.data.labels, self.labels
        given = logits.argmax(axis=1)
        counts = metrics.Counts(
            *(np.bincount(n, minlength=len(labels)) for n in (due[given == due], given, due))
        )
        scores = {
            "loss": metrics.cross_entropy(logits, due),
            "accuracy": counts.total.recall,
            "macro_f1": counts.f1[counts.given + counts.due > 0].mean(),
        }
        wrong = ((labels[a], labels[b]) for a, b in zip(due, given, strict=True) if a != b)
        return Report(scores, counts.by_label(labels), metrics.confusions(wrong))

    def answers(
        self, examples: Sequence[Example], encoded: Encoded, outputs: NDArray[Any], top_k: int | None
    ) -> list[dict[str, Any]]:
        chances = np.exp(metrics.log_softmax(outputs))
        return [
            {"label": self.labels[best], "probability": float(row[best])}
            | ({"probabilities": metrics.likeliest(row, self.labels, top_k)} if top_k else {})
            for row, best in zip(chances, outputs.argmax(axis=1).tolist(), strict=True)
        ]


TASK = Classify
