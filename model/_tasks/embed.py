"""A vector for each text: near its positive's and far from the batch's others, or as near as a score says."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from .._api.bert import Bert
from .._api.embedding import embedding_loss
from .._core.messages import InputError, log
from .._data.batches import UNSCORED, Batches, Dataset
from .._data.columns import Example
from .._data.retrieval import check_searchable, embedding_examples, read_embedding
from .._data.split import folded
from .._data.tables import Table
from .._data.text_groups import DistinctBatches, TextGroups, Texts
from .._hub.sentence import MODULES, SentenceModel, TextSettings, save_cosine
from .._network.contrastive import SCALE
from . import _metrics as metrics
from ._evaluator import Evaluator
from ._settings import Settings
from ._table_task import TableTask
from ._task import Data, Evaluation, Report, Request

_SCORES_AT_ONCE = 1 << 24


class Embed(TableTask):
    head = "embed"
    metrics: tuple[str, ...] = "mrr", "recall_at_1"
    options = ("matryoshka",)
    joins_pairs = False

    read_split = staticmethod(read_embedding)

    @staticmethod
    def read(table: Table) -> list[Example]:
        examples = embedding_examples(table)
        check_searchable(table.origin, examples)
        return examples

    @staticmethod
    def texts_of(example: Example) -> str:
        return " ".join(_texts(example))

    @staticmethod
    def text_settings(folder: Path) -> TextSettings:
        return TextSettings.load(folder) if (folder / MODULES).is_file() else TextSettings()

    @cached_property
    def _model(self) -> SentenceModel:
        return SentenceModel.load(self.folder, self.tokens.hidden_size) if self.folder else SentenceModel()

    def _prompts(self, scored: bool) -> tuple[str, str]:
        """For a row's first text, and for its others. The texts of a scored pair are alike."""

        def first_of(*names: str) -> str:
            named = () if scored else map(self._model.prompts.get, names)
            return next(filter(None, named), self._model.default_prompt)

        return first_of("query"), first_of("document", "passage", "corpus")

    @classmethod
    def prepare(cls, request: Request) -> tuple[Self, Data]:
        task, data = super().prepare(request)
        scored = data.train.labels is not None
        if scored:
            task.metrics = ("spearman",)
        if request.settings.batch_size == 1 and len(data.train.members) == 2 * len(data.train):
            raise InputError("--batch-size: got 1, expected more, since a pair is compared with the others")
        if any(prompts := task._prompts(scored)):
            log.info(
                f"The prompt {prompts[0]!r} goes before each first text, and {prompts[1]!r} before the rest"
            )
        return task, data

    def dataset(self, examples: Sequence[Example]) -> TextGroups:
        """Each text is tokenized once for each prompt that it comes with."""
        scored, tokens = examples[0].score is not None, self.tokens
        prompts = self._prompts(scored)
        numbers: dict[tuple[str, str], int] = {}
        lines: list[int] = []  # where each first stands
        members = []
        for example in examples:
            for place, text in enumerate(_texts(example)):
                members.append(numbers.setdefault((prompts[place > 0], text), len(numbers)))
                lines += [example.line] * (len(numbers) - len(lines))
        encoded = self.encode(
            [Example(n, prompt + text) for n, (prompt, text) in zip(lines, numbers, strict=True)]
        )

        skips = {
            prompt: 0
            if self._model.include_prompt
            else tokens.tokenizer.prompt_length(prompt, tokens.max_length)
            for prompt in prompts
        }
        skipped = np.array([skips[prompt] for prompt, _ in numbers], np.int32)
        if (empty := encoded.lengths <= skipped).any():
            raise InputError(
                f"a text on line {lines[empty.argmax()]} has no token to pool, as include_prompt is false"
            )
        alike: dict[str, int] = {}
        names = np.array([alike.setdefault(folded(text), len(alike)) for _, text in numbers])
        sizes = np.array([2 + len(example.negatives) for example in examples])
        scores = np.array([example.score for example in examples]) if scored else None
        return TextGroups(Texts(encoded, skipped), names, np.array(members), sizes, scores)

    def batches(self, data: Dataset, batch_size: int, seed: int) -> Batches:
        assert isinstance(data, TextGroups)
        if data.labels is not None:
            return super().batches(data, batch_size, seed)
        batches = DistinctBatches(data, batch_size, seed)
        usual = len(data) / batches.per_epoch
        if usual == 1 and len(data.members) == 2 * len(data):
            raise InputError("every two pairs share a text, so none has a negative; add pairs or negatives")
        if usual < min(batch_size, len(data)) / 2:
            log.warning(
                f"No text may stand twice in a batch, which leaves {usual:.1f} pairs in one on average"
            )
        return batches

    def start(self, bert: Bert, data: Data, settings: Settings) -> None:
        super().start(bert, data, settings)
        name = "ranking" if data.train.labels is None else "cosent"
        width = self._model.width(bert.config.hidden_size)
        bert._use_loss(embedding_loss(name, settings.matryoshka or (), width, "--matryoshka"))

    def save(self, bert: Bert, folder: Path, tokenizer: Future[dict[str, bytes]]) -> None:
        super().save(bert, folder, tokenizer)
        save_cosine(folder)

    def judge(self, evaluator: Evaluator, evaluation: Evaluation) -> Report:
        """The loss is that of batches in the data's order, and of the whole vectors alone."""
        data: TextGroups = evaluation.data
        units = evaluator.outputs(data.texts)
        if not np.isfinite(units).all():
            return Report({"loss": np.nan})
        units /= np.maximum(np.linalg.norm(units, axis=1, keepdims=True), 1e-12)
        batches = data.dealt(range(len(data)), evaluator.batch_size)
        sizes = list(map(len, batches))
        if data.labels is not None:
            cosines = np.einsum("ij,ij->i", *units[data.pairs.T], dtype=np.float64)
            losses = [metrics.cosent(SCALE * cosines[rows], data.labels[rows]) for rows in batches]
            spearman = metrics.spearman(cosines, data.labels)
            return Report({"loss": np.average(losses, weights=sizes), "spearman": spearman})
        losses = [_ranking_loss(units, *data.layout(np.array(rows))) for rows in batches]
        found = np.fromiter(_reciprocal_ranks(units, data), float)
        return Report(
            {
                "loss": np.average(losses, weights=sizes),
                "mrr": found.mean(),
                "recall_at_1": np.mean(found == 1),
            }
        )


def _texts(example: Example) -> tuple[str, ...]:
    return example.text, example.pair or "", *example.negatives


def _ranking_loss(units: NDArray[Any], texts: NDArray[Any], labels: NDArray[Any]) -> float:
    is_anchor = labels != UNSCORED
    logits = SCALE * units[texts[is_anchor]] @ units[texts[~is_anchor]].T
    return metrics.cross_entropy(logits, np.flatnonzero(~is_anchor).searchsorted(labels[is_anchor]))


def _reciprocal_ranks(units: NDArray[Any], data: TextGroups) -> Iterator[float]:
    """Each distinct anchor searches all distinct positives and negatives, but for its own text."""
    anchors, passages = (data.distinct(texts) for texts in (data.pairs[:, 0], data.passages))
    column = {name: place for place, name in enumerate(data.names[passages].tolist())}
    positives: dict[int, list[int]] = {}
    for anchor, positive in data.names[data.pairs].tolist():
        positives.setdefault(anchor, []).append(column[positive])
    searched = units[passages].T
    for some in np.array_split(anchors, 1 + len(anchors) * len(passages) // _SCORES_AT_ONCE):
        for anchor, scores in zip(data.names[some].tolist(), units[some] @ searched, strict=True):
            relevant = np.zeros(len(scores), bool)
            relevant[positives[anchor]] = True
            if anchor in column and not relevant[column[anchor]]:
                scores[column[anchor]] = -np.inf
            yield metrics.reciprocal_rank(scores, relevant)


TASK = Embed
