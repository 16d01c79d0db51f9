"""A number for each text or pair.

It trains on standard scores, so that any unit trains alike. The saved model's last layer undoes that.
"""

from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._api.bert import Bert
from .._data.batches import LabelledTexts
from .._data.columns import Example, Reading
from .._data.scores import read_scored, scored_examples
from .._data.split import Split
from .._data.tables import Source
from .._families import family_of
from .._hub.options import Options
from .._hub.run_record import METRICS
from .._hub.tokenizer import Encoded
from .._network.steps import Scores
from . import _metrics as metrics
from ._evaluator import Evaluator
from ._labels import trained_for
from ._settings import Settings
from ._table_task import TableTask
from ._task import Data, Evaluation, Report


def _rescale(bert: Bert, factor: float, shift: float) -> None:
    """Make the model answer `factor` times what it did, plus `shift`."""
    state, shifts = bert.state_dict(), {Scores.WEIGHT: 0.0, Scores.BIAS: shift}
    scaled = {name: state[name].astype(np.float64) * factor + shifts[name] for name in shifts.keys() & state}
    bert.load_state_dict(scaled, strict=False)


class Regress(TableTask):
    head = "regress"
    metrics = "spearman", "pearson", "mae"
    fields = ("score",)

    read_split = staticmethod(read_scored)
    read = staticmethod(scored_examples)

    _mean, _deviation = 0.0, 1.0  # of the targets, while the model answers in standard scores
    _loss_unit = 1.0  # the deviation that it was trained with, once it answers in the user's units

    def facts(self, split: Split[Example]) -> dict[str, Any]:
        scores = np.array([example.score for example in split.train])
        config = self.tokens.config
        if Scores.BIAS in family_of(config.model_type).head(config, "sequence", 1).shapes:
            self._mean, self._deviation = float(scores.mean()), float(scores.std()) or 1.0
        else:  # nothing could add the mean again
            self._deviation = float(np.sqrt(np.mean(scores**2))) or 1.0
        return {"target_mean": self._mean, "target_deviation": self._deviation}

    def dataset(self, examples: Sequence[Example]) -> LabelledTexts:
        targets = (np.array([example.score for example in examples]) - self._mean) / self._deviation
        return LabelledTexts(self.encode(examples), targets, self.tokens.with_types)

    def start(self, bert: Bert, data: Data, settings: Settings) -> None:
        super().start(bert, data, settings)
        if self.folder and not bert.initialized and trained_for(self.folder) == "regress":
            _rescale(bert, 1 / self._deviation, -self._mean / self._deviation)

    def save(self, bert: Bert, folder: Path, tokenizer: Future[dict[str, bytes]]) -> None:
        _rescale(bert, self._deviation, self._mean)
        super().save(bert, folder, tokenizer)

    def evaluation(self, source: Source, reading: Reading) -> Evaluation:
        if self.folder:
            self._loss_unit = Options.read(self.folder / METRICS).get("target_deviation", float) or 1.0
        return super().evaluation(source, reading)

    def judge(self, evaluator: Evaluator, evaluation: Evaluation) -> Report:
        given, due = evaluator.outputs(evaluation.data)[:, 0].astype(np.float64), evaluation.data.labels
        scores = {
            "loss": np.mean(((given - due) / self._loss_unit) ** 2),
            "spearman": metrics.spearman(given, due),
            "pearson": metrics.pearson(given, due),
            "mae": np.abs(given - due).mean() * self._deviation,
        }
        return Report(scores)

    def answers(
        self, examples: Sequence[Example], encoded: Encoded, outputs: NDArray[Any], top_k: int | None
    ) -> list[dict[str, Any]]:
        return [{"score": score} for score in outputs[:, 0].tolist()]


TASK = Regress
