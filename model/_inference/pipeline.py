"""A model that is loaded once, and then predicts, embeds, ranks and evaluates."""

import copy
import dataclasses
import functools
import math
import sys
import threading
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from rawkernels._backend import Backend
from rawkernels._checks import as_choice, as_flag, as_integer, as_number

from .._core.messages import InputError, counted, explaining_memory, log
from .._data.cells import encodable
from .._data.columns import NO_SUCH_COLUMN, Example, Reading
from .._data.files import PathLike
from .._data.retrieval import PASSAGES
from .._data.tables import Source
from .._hub.run_record import TrainedOn, trained_on
from .._hub.sentence import Floats, SentenceModel
from .._hub.tokenizer import Encoded
from .._tasks import task_named
from .._tasks._evaluator import Evaluator
from .._tasks._settings import Settings, flag
from .._tasks._task import Evaluation, Report, Task
from .loading import Loaded, ModelFiles, load, task_of
from .outputs import output_file, write_vectors
from .predictions import Ranked, fields_of, prediction_of
from .stream import Result, Stream, not_finite
from .texts import LABEL_KEYWORDS, TEXT_KEYWORDS, Feed, Lines, Texts, feed_of, reading_of


class Answers(NamedTuple):
    """A call's answers, a chunk at a time."""

    chunks: Generator[tuple[Result, list[dict[str, Any]]], None, None]
    columns: list[str]  # for a table that has no rows
    has_labels: bool


class Pipeline:
    """The task is the one that the model's folder was trained for. Threads may share a pipeline.

    `texts` are strings, pairs of strings, a file's path or a table in memory. For a table, `reading` takes
    `text_column`, `pair_column`, `header` and `encoding`, as `train` does. Batches are sized by tokens, and
    `batch_size` caps their texts. With `progress`, a long job shows a bar if standard error is a terminal.
    """

    def __init__(
        self, name_or_folder: PathLike, backend: str | Backend | None = None, dtype: object = "float32"
    ) -> None:
        self._name, self._backend, self._dtype = name_or_folder, backend, dtype
        self._files = ModelFiles(name_or_folder)
        self._loaded: dict[str, Loaded] = {}
        self._loading = threading.Lock()
        self._load_first()

    def _load_first(self) -> None:
        self._model(self.task if self._kind.fields else "embed")
        _ = self._trained

    def __repr__(self) -> str:
        return f"Pipeline({str(self._name)!r}, task={self.task!r})"

    @functools.cached_property
    def task(self) -> str:
        """As `train` names it. A model without a head has "embed"."""
        return task_of(self._files)

    @functools.cached_property
    def _kind(self) -> type[Task]:
        return task_named(self.task)

    @functools.cached_property
    def _trained(self) -> TrainedOn:
        return trained_on(self._name)

    def _model(self, task: str) -> Loaded:
        with self._loading:
            if task not in self._loaded:
                self._loaded[task] = load(self._files, task, self._backend, self._dtype)
            return self._loaded[task]

    def _own_model(self) -> Loaded:
        model = self._model(self.task)
        if set(model.bert.initialized) - set(model.bert.frozen):  # an unused pooler may be missing
            raise InputError(f"{self._name} lacks its classifier's weights, so its answers would be random")
        if "score" in self._kind.fields and model.bert.num_labels > 1:
            raise InputError(f"{self._name}: num_labels: got {model.bert.num_labels}, expected one score")
        return model

    def _task_for(self, model: Loaded, max_length: int | None, threshold: float | None = None) -> Task:
        """Each call has its own, for its settings and its count of cut texts."""
        task = copy.copy(model.task)
        task.tokens = model.tokens(max_length)
        if threshold is not None:
            self._require_option(task, "threshold")
            task.threshold = as_number("--threshold", threshold, 0, 1)
        elif "threshold" in task.options and self._trained.threshold is not None:
            task.threshold = self._trained.threshold
        return task

    def _require_option(self, task: Task, name: str) -> None:
        if name not in task.options:
            raise InputError(f"{flag(name)}: got one, expected none for a model whose task is {self.task}")

    def predict(
        self,
        texts: Texts,
        *,
        batch_size: int | None = None,
        max_length: int | None = None,
        keep: str | Sequence[str] | None = None,
        top_k: int | None = None,
        threshold: float | None = None,
        progress: bool = True,
        **reading: str | None,
    ) -> Iterator[Any]:
        """A record for each text, as they are computed, with the fields of `rawkernels predict`.

        `keep` names columns of a table to copy. `top_k` gives `probabilities` the likeliest labels, and
        `threshold` is the probability from which a multi-label model gives one.
        """
        answers = self._answers(
            texts, batch_size, max_length, top_k, threshold, progress, keep=keep, **reading
        )
        return _predictions(answers)

    def _answers(
        self,
        texts: Texts | Lines,
        batch_size: int | None = None,
        max_length: int | None = None,
        top_k: int | None = None,
        threshold: float | None = None,
        progress: bool = True,
        **reading: Any,
    ) -> Answers:
        feed = feed_of(texts, reading, self._trained.columns, schema=self._kind.asks)
        if not self._kind.fields:
            advice = f"make one with `rawkernels train DATA --model {self._name}`, or use `embed`"
            raise InputError(f"{self._name} is no classifier; {advice}")
        model = self._own_model()
        task = self._task_for(model, max_length, threshold)
        fields = dict.fromkeys(task.fields)
        if top_k is not None:
            if "label" not in fields:
                raise InputError(f"--top-k: got {top_k}, expected none for a model whose task is {self.task}")
            top_k, fields["probabilities"] = as_integer("--top-k", top_k, 1), None
        pairs = task.needs_pairs or self._trained.pairs
        feed = feed._replace(examples=_noting_pairs(feed.examples, pairs))
        results = _run(model, task, feed, batch_size, progress)

        def chunks() -> Generator[tuple[Result, list[dict[str, Any]]], None, None]:
            with closing(results):
                for each in results:
                    yield each, task.answers(each.examples, each.encoded, each.outputs, top_k)

        sample = Example(0, "", "" if pairs else None, kept=dict.fromkeys(feed.kept, ""))
        columns = list(fields_of(sample, fields))
        return Answers(chunks(), columns, "label" in fields)

    def rank(
        self,
        query: str,
        passages: Texts,
        top_k: int | None = None,
        *,
        batch_size: int | None = None,
        max_length: int | None = None,
        progress: bool = True,
        **reading: str | None,
    ) -> list[Ranked]:
        """The `position`, `score` and `text` of the `top_k` passages that answer `query`, best first."""
        if not isinstance(query, str):
            raise TypeError(f"query: got {query!r:.80}, expected a string")
        top_k = None if top_k is None else as_integer("top_k", top_k, 0)
        feed = feed_of(passages, reading, streams=False, schema=PASSAGES)
        if "score" not in self._kind.fields:
            advice = "train one with --task rerank"
            raise InputError(f"{self._name} is no reranker, since its task is {self.task}; {advice}")
        model = self._own_model()
        task = self._task_for(model, max_length)
        feed = feed._replace(examples=(_with_query(query, passage) for passage in feed.examples))
        ranked: list[Ranked] = []
        logits: list[float] = []  # which still differ where scores are rounded to 1
        with closing(_run(model, task, feed, batch_size, progress)) as results:
            for examples, encoded, outputs in results:
                logits += outputs[:, 0].tolist()
                answers = task.answers(examples, encoded, outputs, None)
                for example, answer in zip(examples, answers, strict=True):
                    ranked.append(Ranked(len(ranked), answer["score"], str(example.pair)))
        return sorted(ranked, key=lambda each: -logits[each.position])[:top_k]

    def embed(
        self,
        texts: Texts,
        *,
        out: PathLike | None = None,
        overwrite: bool = False,
        batch_size: int | None = None,
        max_length: int | None = None,
        prompt: str | None = None,
        truncate_dim: int | None = None,
        progress: bool = True,
        **reading: str | None,
    ) -> Floats:
        """One float32 row for each text, pooled as the model's Sentence Transformers files say.

        `prompt` names one of the model's prompts, and `truncate_dim` keeps the first so many values.
        With `out` the rows stream into that .npy file, and the result is mapped from it.
        """
        feed = feed_of(texts, reading, as_vectors=True, streams=False)
        path = None if out is None else output_file(out, (".npy",), overwrite, texts)
        model = self._model("embed")
        sentence = model.sentence
        width = sentence.width(model.bert.config.hidden_size)
        if truncate_dim is not None:
            width = as_integer("--truncate-dim", truncate_dim, 1, width)
        start = _prompt_text(sentence, prompt)
        task = self._task_for(model, max_length)
        with model.tokenizing:
            skipped = (
                0 if sentence.include_prompt else model.tokenizer.prompt_length(start, task.tokens.max_length)
            )
        if start:
            feed = feed._replace(examples=(each._replace(text=start + each.text) for each in feed.examples))
        with closing(_run(model, task, feed, batch_size, progress, skipped or None)) as results:
            blocks = (_vectors(result, skipped, width) for result in results)
            if path:
                return write_vectors(blocks, width, path)
            return np.concatenate([np.empty((0, width), np.float32), *blocks])

    def evaluate(
        self,
        data: Source,
        *,
        batch_size: int | None = None,
        max_length: int | None = None,
        threshold: float | None = None,
        progress: bool = True,
        **reading: str | None,
    ) -> dict[str, Any]:
        """What a run writes to report.json: the task's metrics, and for labels `labels` and `confusions`.

        `reading` also takes `label_column` and `label_separator`. Those, `threshold` and `batch_size`, on
        which the losses of "embed" and "mlm" depend, are by default those of the run that made the model.
        """
        trained, progress = self._trained, as_flag("progress", progress)
        asked = reading_of(reading, (*TEXT_KEYWORDS, *LABEL_KEYWORDS), trained.columns)
        size = _checked_size(batch_size) or trained.batch_size or Settings.batch_size
        model = self._own_model()
        task = self._task_for(model, max_length, threshold)
        if asked.label_separator is not None:
            self._require_option(task, "label_separator")
        asked = dataclasses.replace(asked, label_separator=asked.label_separator or trained.label_separator)
        with model.tokenizing:
            evaluation = _evaluation(task, data, asked, trained.label)
        deque(_noting_pairs(iter(evaluation.examples), trained.pairs), maxlen=0)
        _warn_of_cuts(task)

        def judge(tokens: int) -> Report:
            return task.judge(Evaluator(model.bert, size, tokens=tokens, progress=progress), evaluation)

        explaining = explaining_memory(counted(size, "text"), "lower --batch-size or --max-length")
        with explaining, np.errstate(all="ignore"):
            report = judge(0) if batch_size else model.bert.within_memory(judge)
        if not all(map(math.isfinite, report.metrics.values())):
            raise not_finite("the result for some text", model.bert)
        return report.as_json()


class LazyPipeline(Pipeline):
    """For one call, which loads the head that it needs once its arguments have been checked."""

    def _load_first(self) -> None:
        pass


def _checked_size(batch_size: int | None) -> int | None:
    return None if batch_size is None else as_integer("--batch-size", batch_size, 1, 2**31)


def _run(
    model: Loaded, task: Task, feed: Feed, batch_size: int | None, progress: bool, skipped: int | None = None
) -> Generator[Result, None, None]:
    """Close it, or the traceback of an error in the caller keeps the tokenizer's thread and the bar."""

    def encode(examples: Sequence[Example]) -> Encoded:
        with model.tokenizing:
            return task.encode(examples)

    stream = Stream(model.bert, encode, _checked_size(batch_size), skipped)
    results = stream.results(
        feed, task.tokens.max_length if task.cuts else sys.maxsize, as_flag("progress", progress)
    )

    def then_warning() -> Generator[Result, None, None]:
        yield from results
        _warn_of_cuts(task)

    return then_warning()


def _predictions(answers: Answers) -> Iterator[Any]:
    with closing(answers.chunks):  # in Python 3.12.3, a closed generator would keep them and their thread
        for result, chunk in answers.chunks:
            for row, (example, answer) in enumerate(zip(result.examples, chunk, strict=True)):
                yield prediction_of(example, answer, result.outputs[row] if answers.has_labels else None)


def _vectors(result: Result, skipped: int, width: int) -> Floats:
    if skipped and result.encoded.lengths.min() <= skipped:
        line = result.examples[result.encoded.lengths.argmin()].line
        raise InputError(f"the text on line {line} has no token to pool, as include_prompt is false")
    return result.outputs[:, :width].astype(np.float32, copy=False)


def _warn_of_cuts(task: Task) -> None:
    if task.tokens.cut:
        log.warning(f"Cut {counted(task.tokens.cut, 'text')} to {task.tokens.max_length} tokens")


def _evaluation(task: Task, data: Source, reading: Reading, trained_label: str | None) -> Evaluation:
    """The column of labels that was named for training is read again, if the table has it."""
    if trained_label and reading.label is None:
        try:
            return task.evaluation(data, dataclasses.replace(reading, label=trained_label))
        except InputError as error:
            if NO_SUCH_COLUMN not in str(error):
                raise
    return task.evaluation(data, reading)


def _prompt_text(sentence: SentenceModel, name: str | None) -> str:
    if name is None:
        return sentence.default_prompt
    prompts = {"query": "", "document": "", **sentence.prompts}  # Sentence Transformers always has these two
    if not (text := prompts[as_choice("--prompt", name, tuple(prompts))]):
        log.warning(f"The model's folder has no text for the prompt {name!r}, so nothing is put first")
    return text


def _with_query(query: str, passage: Example) -> Example:
    if passage.pair is not None:
        raise InputError(f"passages: got a pair on line {passage.line}, expected one text; see text_column")
    return Example(passage.line, encodable(query), passage.text)


def _noting_pairs(examples: Iterator[Example], pairs: bool | None) -> Iterator[Example]:
    """Warns once of an example of the kind that the model was not trained on."""
    for example in examples:
        if pairs is not None and pairs != (example.pair is not None):
            trained, given = ("pairs", "a single text") if pairs else ("single texts", "a pair")
            log.warning(
                f"The model was trained on {trained}, but line {example.line} has {given}; "
                "see --text-column and --pair-column"
            )
            pairs = None
        yield example
