"""Any number of labels for each text or pair."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._api.bert import Bert
from .._data.batches import LabelledTexts
from .._data.columns import Example, Reading
from .._data.multilabel import PLACES, multilabel_examples, read_multilabel
from .._data.tables import Source
from .._hub.options import Options
from .._hub.run_record import METRICS
from .._hub.tokenizer import Encoded
from .._network.losses import Cells
from . import _metrics as metrics
from ._evaluator import Evaluator
from ._labels import class_weights
from ._settings import Settings
from ._table_task import TableTask
from ._task import Data, Evaluation, Report


class Multilabel(TableTask):
    head = "multilabel"
    metrics = "micro_f1", "macro_f1"
    fields = "label", "probability", "labels", "probabilities"
    options = "class_weights", "keep_labels", "label_separator", "threshold"

    read_split = staticmethod(read_multilabel)
    read = staticmethod(multilabel_examples)

    def labels_of(self, example: Example) -> Sequence[str]:
        return example.labels

    def dataset(self, examples: Sequence[Example]) -> LabelledTexts:
        numbers = {name: number for number, name in enumerate(self.labels)}
        targets = np.zeros((len(examples), len(numbers)), bool)
        for row, example in zip(targets, examples, strict=True):
            row[[numbers[name] for name in example.labels]] = True
        return LabelledTexts(self.encode(examples), targets, self.tokens.with_types)

    def start(self, bert: Bert, data: Data, settings: Settings) -> None:
        super().start(bert, data, settings)
        if settings.class_weights is not None:
            positives = data.train.labels.sum(axis=0)
            balanced = np.maximum(len(data.train) - positives, 1) / np.maximum(positives, 1)
            weights = class_weights(settings.class_weights, self.labels, balanced)
            bert._use_loss(Cells("binary_cross_entropy", len(self.labels), weights))

    def evaluation(self, source: Source, reading: Reading) -> Evaluation:
        places = Options.read(self.folder / METRICS).get(PLACES, int) if self.folder else None
        return super().evaluation(source, dataclasses.replace(reading, label_places=places))

    def judge(self, evaluator: Evaluator, evaluation: Evaluation) -> Report:
        logits, due, labels = evaluator.outputs(evaluation.data), evaluation.data.labels, self.labels
        given = metrics.sigmoid(logits) >= self.threshold
        counts = metrics.Counts((given & due).sum(axis=0), given.sum(axis=0), due.sum(axis=0))
        scores = {
            "loss": metrics.binary_cross_entropy(logits, due),
            "micro_f1": counts.total.f1,
            "macro_f1": counts.f1.mean(),
        }
        wrong = (  # a label that a row missed, with one that it wrongly got
            (labels[a], labels[b])
            for missed, extra in zip(due & ~given, given & ~due, strict=True)
            for a in np.flatnonzero(missed)
            for b in np.flatnonzero(extra)
        )
        return Report(scores, counts.by_label(labels), metrics.confusions(wrong))

    def answers(
        self, examples: Sequence[Example], encoded: Encoded, outputs: NDArray[Any], top_k: int | None
    ) -> list[dict[str, Any]]:
        """`labels` are those that are given, and `probabilities` every label's, both the likeliest first."""
        answers = []
        for row, best in zip(metrics.sigmoid(outputs), outputs.argmax(axis=1).tolist(), strict=True):
            chances = metrics.likeliest(row, self.labels, len(row))
            answers.append(
                {
                    "label": self.labels[best],
                    "probability": float(row[best]),
                    "labels": [name for name, chance in chances.items() if chance >= self.threshold],
                    "probabilities": dict(list(chances.items())[:top_k]),
                }
            )
        return answers


TASK = Multilabel
