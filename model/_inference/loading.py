"""Loading a model's folder for one task: its weights, and its tokenizer as the peer sets it up."""

import functools
import threading
from pathlib import Path
from typing import NamedTuple

from rawkernels._backend import Backend
from rawkernels._checks import as_integer

from .._api.config import BertConfig, config_from_json
from .._api.heads import stored_head
from .._api.stored_weights import has_head
from .._core.messages import explaining_memory
from .._data.columns import Example
from .._data.files import PathLike
from .._families import family_of
from .._hub.folder import CONFIG, model_folder, read_json
from .._hub.run_record import trained_on
from .._hub.sentence import SentenceModel
from .._hub.tokenizer import SHORTEST, Tokenizer
from .._tasks import TASK_NAMES, task_named
from .._tasks._task import Task, Tokens
from .served import ServedBert


class ModelFiles:
    """A model's files, fetched when they are first needed, and all from one commit of the Hub's."""

    def __init__(self, name_or_folder: PathLike) -> None:
        self._name = name_or_folder

    @functools.cached_property
    def folder(self) -> Path:
        """It may lack the weights."""
        return model_folder(self._name, weights=False)

    @functools.cached_property
    def with_weights(self) -> Path:
        return model_folder(self._name, revision=self.folder.name)


class Loaded(NamedTuple):
    bert: ServedBert
    task: Task
    sentence: SentenceModel  # only for the head "embed"
    tokenizing: threading.Lock  # a tokenizer keeps the length that it cuts to, so calls take turns

    @property
    def tokenizer(self) -> Tokenizer:
        return self.task.tokens.tokenizer

    def tokens(self, max_length: int | None) -> Tokens:
        config, length = self.bert.config, self.task.tokens.max_length
        if max_length is not None:
            length = as_integer("--max-length", max_length, SHORTEST, config.max_length)
        return Tokens(self.tokenizer, length, config)


def task_of(files: ModelFiles) -> str:
    """Several tasks may share a head. Where no run tells which, it is the one that is named after it."""
    head, recorded = _head_of(files), trained_on(files.folder).task
    return recorded if recorded in TASK_NAMES and task_named(recorded).head == head else head


def _head_of(files: ModelFiles) -> str:
    stored = read_json(files.folder / CONFIG)
    family = family_of(config_from_json(stored, {}).model_type)
    head = stored_head(stored, family)
    # Some embedding models still name the class that they were pretrained in.
    if head == "mlm" and not has_head(files.with_weights, family, "masked_lm"):
        return "embed"
    return head or "embed"


def load(files: ModelFiles, task_name: str, backend: str | Backend | None, dtype: object) -> Loaded:
    kind, folder = task_named(task_name), files.folder
    config, text = BertConfig.from_pretrained(folder), kind.text_settings(folder)
    longer = family_of(config.model_type).lengthened(config, text.max_length)
    with explaining_memory("the model", "choose a smaller model or another --backend"):
        bert = ServedBert.from_pretrained(
            files.with_weights, kind.head, backend=backend, dtype=dtype, **longer
        )
    config, sentence = bert.config, bert._sentence or SentenceModel()
    tokenizer = Tokenizer.load(folder, text.tokenizer_settings)
    if text.lower_case:
        tokenizer.lower_case()
    length = min(text.max_length or tokenizer.max_length(config.max_length), config.max_length)
    task = kind(Tokens(tokenizer, length, config), bert.label_names, folder)
    task.encode([Example(1, "text")])  # so that it reads now what it needs of the folder
    return Loaded(bert, task, sentence, threading.Lock())
