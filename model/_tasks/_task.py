"""A task: the data that it reads, its head, how it is judged and what it answers. It contains no loop.

docs/extending.md shows how to add one.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

from numpy.typing import NDArray

from .._api.bert import Bert
from .._api.config import BertConfig
from .._api.heads import HeadName
from .._core.messages import InputError
from .._data.batches import Batches, Dataset
from .._data.columns import TEXTS, Example, Reading, Schema
from .._data.tables import Source
from .._hub.sentence import TextSettings, save_max_length
from .._hub.tokenizer import Encoded, Tokenizer, save_tokenizer
from ._evaluator import Evaluator
from ._settings import Settings


class Tokens:
    """A tokenizer as one model needs it."""

    def __init__(self, tokenizer: Tokenizer, max_length: int, config: BertConfig) -> None:
        self.tokenizer, self.max_length, self.config = tokenizer, max_length, config
        self.with_types, self.hidden_size = config.type_vocab_size > 1, config.hidden_size
        self.cut = 0  # how many texts have been shortened

    def encode(self, examples: Sequence[Example]) -> Encoded:
        encoded = self.tokenizer.encode(examples, self.max_length)
        self.cut += encoded.cut
        return encoded


class Request(NamedTuple):
    """What a run knows before it reads its data."""

    settings: Settings  # with the length filled in, and `model` a folder
    reading: Reading
    config: BertConfig
    tokenizer: Tokenizer | None  # None if one is to be trained

    @property
    def folder(self) -> Path | None:
        return Path(self.settings.model) if self.settings.model else None


class Evaluation(NamedTuple):
    """Data to judge a model on."""

    data: Any  # the task's kind of `Dataset`
    examples: Sequence[Any] = ()  # what it was made from


@dataclass
class Data:
    train: Any  # the task's kind of `Dataset`
    held_out: Evaluation | None
    digests: tuple[str, str | None]  # of the data, and of a second source to evaluate on
    facts: dict[str, Any]  # for metrics.json


class Report(NamedTuple):
    metrics: dict[str, float]  # `loss`, and those that the task names
    labels: dict[str, dict[str, float]] | None = None  # precision, recall, F1 and count
    confusions: list[dict[str, Any]] | None = None  # all of them, the commonest first

    @property
    def scores(self) -> dict[str, float]:
        return {f"eval_{name}": float(value) for name, value in self.metrics.items()}

    def as_json(self) -> dict[str, Any]:
        details = {"labels": self.labels, "confusions": self.confusions and self.confusions[:20]}
        return self.scores | {name: part for name, part in details.items() if part is not None}


class Task(ABC):
    """One serves one model: a new one, through `prepare`, or a saved one, through the constructor."""

    head: ClassVar[HeadName]
    metrics: tuple[str, ...] = ()  # beside the loss, which the data may change. The first is drawn
    fields: ClassVar[tuple[str, ...]] = ()  # those that `answers` always gives; none if it predicts nothing
    asks: ClassVar[Schema] = TEXTS  # the columns that `predict` reads
    needs_pairs: ClassVar[bool] = False  # whoever trained the model
    options: ClassVar[tuple[str, ...]] = ()  # the settings of `TASK_OPTIONS` that it takes
    cuts: ClassVar[bool] = True  # whether `encode` drops what is past the length limit
    draws_confusions: ClassVar[bool] = False
    pretrains: ClassVar[bool] = False  # by default from scratch, for one epoch, at a rate for that

    def __init__(self, tokens: Tokens, labels: Sequence[str] = (), folder: Path | None = None) -> None:
        """`folder` is the model's, or the one that it starts from."""
        self.tokens, self.labels, self.folder = tokens, tuple(labels), folder
        self.threshold = 0.5  # the probability from which one of several labels is given

    @staticmethod
    def text_settings(folder: Path) -> TextSettings:
        """What the library that opens this task's folders sets beside the tokenizer's own files."""
        return TextSettings()

    # Training

    @classmethod
    @abstractmethod
    def prepare(cls, request: Request) -> tuple[Self, Data]:
        """Read and check a run's data."""

    def batches(self, data: Dataset, batch_size: int, seed: int) -> Batches:
        return Batches(data, batch_size, seed)

    def start(self, bert: Bert, data: Data, settings: Settings) -> None:  # noqa: B027
        """Suit the new model's head and loss to the data."""

    def save(self, bert: Bert, folder: Path, tokenizer: Future[dict[str, bytes]]) -> None:
        """After the last step. `tokenizer` gives `tokenizer_files`, which another thread can make."""
        bert.save_pretrained(folder)
        save_tokenizer(folder, tokenizer.result())
        if self.text_settings(folder).max_length:
            save_max_length(folder, self.tokens.max_length)

    def tokenizer_files(self, bert: Bert) -> dict[str, bytes]:
        """The tokenizer will cut texts as they were cut in training."""
        return self.tokens.tokenizer.files(self.tokens.max_length)

    # Judging

    @abstractmethod
    def evaluation(self, source: Source, reading: Reading) -> Evaluation:
        """Read and check data to judge a saved model on."""

    @abstractmethod
    def judge(self, evaluator: Evaluator, evaluation: Evaluation) -> Report: ...

    # Answering

    def encode(self, examples: Sequence[Example]) -> Encoded:
        """The sequences that the model must run to answer for these."""
        return self.tokens.encode(examples)

    def answers(
        self, examples: Sequence[Example], encoded: Encoded, outputs: NDArray[Any], top_k: int | None
    ) -> list[dict[str, Any]]:
        """What `predict` writes beside each example's text, from the head's `outputs` for `encoded`."""
        raise InputError(f"{self.folder} has no head that predicts; give it one with `rawkernels train`")
