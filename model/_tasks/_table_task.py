"""What the tasks share that learn from a table's rows."""

import dataclasses
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np

from .._api.bert import Bert
from .._core.messages import InputError, counted, log
from .._data.batches import LabelledDataset
from .._data.columns import Reading
from .._data.split import HeldOut, Split
from .._data.tables import Source, Table
from .._hub.tokenizer import Tokenizer
from ._labels import check_known, chosen_labels, start_from_trained_rows, trained_labels
from ._settings import Settings
from ._task import Data, Evaluation, Request, Task, Tokens


class TableTask(Task):
    joins_pairs: ClassVar[bool] = True  # into one sequence

    @staticmethod
    @abstractmethod
    def read_split(source: Source, reading: Reading, held_out: HeldOut) -> Split[Any]:
        """The examples of a run, checked."""

    @staticmethod
    @abstractmethod
    def read(table: Table) -> list[Any]:
        """Examples to evaluate on, checked."""

    @abstractmethod
    def dataset(self, examples: Sequence[Any]) -> LabelledDataset:
        """Their tokens and targets."""

    def labels_of(self, example: Any) -> Sequence[str]:
        """Those that a saved model must have to be judged on it."""
        return ()

    @staticmethod
    def texts_of(example: Any) -> str:
        """For training a tokenizer."""
        return f"{example.text} {example.pair or ''}"

    def facts(self, split: Split[Any]) -> dict[str, Any]:
        """For metrics.json. It is asked before any `dataset`, so it may also note what those need."""
        return split.facts

    @classmethod
    def prepare(cls, request: Request) -> tuple[Self, Data]:
        settings, config = request.settings, request.config
        assert settings.max_length
        known = trained_labels(request.folder, cls.head)
        if settings.keep_labels and not known:
            raise InputError("--keep-labels: expected a --model that has labels for this task")
        reading = dataclasses.replace(request.reading, kept_labels=known if settings.keep_labels else ())
        split = cls.read_split(settings.data, reading, settings.evaluation)
        tokenizer = request.tokenizer or Tokenizer.train(
            lambda: map(cls.texts_of, split.train), settings.vocab_size or config.vocab_size
        )
        labels = chosen_labels(split.names, known, settings.keep_labels)
        task = cls(Tokens(tokenizer, settings.max_length, config), labels, request.folder)
        task.threshold = task.threshold if settings.threshold is None else settings.threshold
        facts = task.facts(split)
        train = task.dataset(split.train)
        held_out = Evaluation(task.dataset(split.held_out), split.held_out) if split.held_out else None

        pairs = split.train[0].pair is not None
        noun, sizes = "pair" if pairs else "text", (len(split.train), len(split.held_out))
        if (unknown := float(np.mean(train.ids == tokenizer.special_id("unk")))) > 0.05:
            log.warning(
                f"{unknown:.0%} of the tokens are unknown to the tokenizer; try a multilingual --model"
            )
        with_labels = f", with {len(labels)} labels" if labels else ""
        log.info(f"{counted(sizes[0], noun)} to train on and {sizes[1]:,} to evaluate on{with_labels}")
        if task.tokens.cut:
            cut = counted(task.tokens.cut, noun if cls.joins_pairs else "text")
            log.warning(f"Cut {cut} to {settings.max_length} tokens")
        counts = {
            "train_examples": sizes[0],
            "eval_examples": sizes[1],
            "truncated_examples": task.tokens.cut,
        }
        return task, Data(train, held_out, split.digests, counts | {"pairs": pairs} | facts)

    def start(self, bert: Bert, data: Data, settings: Settings) -> None:
        start_from_trained_rows(bert, settings.keep_labels)

    def evaluation(self, source: Source, reading: Reading) -> Evaluation:
        table = Table(source, reading)
        examples = self.read(table)
        check_known(
            table.origin, self.labels, ((e.line, name) for e in examples for name in self.labels_of(e))
        )
        return Evaluation(self.dataset(examples), examples)
