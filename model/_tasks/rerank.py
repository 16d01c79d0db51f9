"""How well a passage answers a query, as one logit for the pair."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._api.bert import Bert
from .._data.batches import LabelledTexts
from .._data.columns import Example
from .._data.retrieval import QUERIES_AND_PASSAGES, by_query, check_relevant, ranked_examples, read_ranked
from .._data.tables import Table
from .._hub.cross_encoder import CrossEncoderModel
from .._hub.sentence import TextSettings
from .._hub.tokenizer import Encoded
from .._network.steps import Scores
from . import _metrics as metrics
from ._evaluator import Evaluator
from ._settings import Settings
from ._table_task import TableTask
from ._task import Data, Evaluation, Report

_ACTIVATIONS: dict[str, Any] = {"sigmoid": metrics.sigmoid, "tanh": np.tanh, "identity": np.asarray}


class Rerank(TableTask):
    head = "rerank"
    metrics = "mrr", "ndcg"
    fields = ("score",)
    asks, needs_pairs = QUERIES_AND_PASSAGES, True

    read_split = staticmethod(read_ranked)

    @staticmethod
    def read(table: Table) -> list[Example]:
        examples = ranked_examples(table)
        check_relevant(table.origin, examples)
        return examples

    @staticmethod
    def text_settings(folder: Path) -> TextSettings:
        return CrossEncoderModel.load(folder).text

    @cached_property
    def _model(self) -> CrossEncoderModel:
        return CrossEncoderModel.load(self.folder) if self.folder else CrossEncoderModel()

    def encode(self, examples: Sequence[Example]) -> Encoded:
        if prompt := self._model.default_prompt:
            examples = [example._replace(text=prompt + example.text) for example in examples]
        return super().encode(examples)

    def dataset(self, examples: Sequence[Example]) -> LabelledTexts:
        targets = np.array([example.score for example in examples])
        return LabelledTexts(self.encode(examples), targets, self.tokens.with_types)

    def start(self, bert: Bert, data: Data, settings: Settings) -> None:
        """A new head starts at the share of relevant passages.

        Its bias would move too slowly to get there, so the encoder would, by giving every pair one vector.
        """
        super().start(bert, data, settings)
        assert isinstance(data.train, LabelledTexts)
        if Scores.BIAS in bert.initialized and 0 < (share := data.train.labels.mean()) < 1:
            bert.load_state_dict({Scores.BIAS: np.log([share / (1 - share)])}, strict=False)

    def judge(self, evaluator: Evaluator, evaluation: Evaluation) -> Report:
        logits, due = evaluator.outputs(evaluation.data)[:, 0], evaluation.data.labels
        lists = [(logits[rows], due[rows]) for rows in by_query(evaluation.examples)]
        scores: dict[str, Any] = {
            "loss": metrics.binary_cross_entropy(logits, due),
            "mrr": np.mean([metrics.reciprocal_rank(given, gains > 0) for given, gains in lists]),
            "ndcg": np.mean([metrics.ndcg(given, gains) for given, gains in lists]),
        }
        return Report(scores)

    def answers(
        self, examples: Sequence[Example], encoded: Encoded, outputs: NDArray[Any], top_k: int | None
    ) -> list[dict[str, Any]]:
        return [{"score": score} for score in _ACTIVATIONS[self._model.activation](outputs[:, 0]).tolist()]


TASK = Rerank
