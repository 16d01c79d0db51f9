"""A tag for each word, learnt on the word's first token, and the entities that the tags mark."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from .._api.bert import Bert
from .._core.messages import InputError
from .._data.batches import UNSCORED, LabelledTokens
from .._data.columns import TEXTS, Example
from .._data.tag_marks import tag_parts
from .._data.tagged import MAX_TAGGED, TOO_LONG, Span, Tagged, read_tagged, tagged_examples, word_spans
from .._hub.tokenizer import Encoded
from . import _metrics as metrics
from ._entities import Entity, Scheme
from ._evaluator import Evaluator
from ._labels import trained_for, weighted_cross_entropy
from ._settings import Settings
from ._table_task import TableTask
from ._task import Data, Evaluation, Report, Request
from ._windows import NO_TOKEN, Windows, windows


class _TaggedWindows(LabelledTokens):
    has_token: NDArray[np.bool_]  # for each word


class _EncodedWords(Encoded):
    """It carries from `encode` to `answers` where the words are."""

    spans: list[list[Span]]  # in each text
    places: NDArray[np.int64]  # among the tokens


class Tag(TableTask):
    head = "tag"
    metrics = "entity_f1", "entity_precision", "entity_recall", "accuracy"
    options = "class_weights", "keep_labels"
    fields = ("entities",)
    asks = TEXTS._replace(spaces=True)  # so that offsets fit the input
    cuts = False

    read_split = staticmethod(read_tagged)
    read = staticmethod(tagged_examples)

    @classmethod
    def prepare(cls, request: Request) -> tuple[Self, Data]:
        is_tagger = request.folder and trained_for(request.folder) == cls.head
        if request.tokenizer and not is_tagger:  # whose head must get the tokens that it learnt from
            request.tokenizer.add_prefix_space()
        return super().prepare(request)

    def labels_of(self, example: Tagged) -> Sequence[str]:
        """It may lack a tag such as I-LOC, if it has another of that kind."""
        if not (others := [tag for tag in example.tags if tag not in self.labels]):
            return ()
        parts = tag_parts([*self.labels, *others])
        kinds = {parts[name].kind for name in self.labels}
        return [tag for tag in others if parts[tag].kind not in kinds]

    def dataset(self, examples: Sequence[Tagged]) -> _TaggedWindows:
        encoded, places = self._windows([(example.text, example.spans) for example in examples])
        has_token = places != NO_TOKEN
        targets = np.full(len(encoded.ids), UNSCORED, np.int32)
        targets[places[has_token]] = self._tag_numbers(examples)[has_token]
        data = _TaggedWindows(encoded, targets)
        data.has_token = has_token
        return data

    def start(self, bert: Bert, data: Data, settings: Settings) -> None:
        super().start(bert, data, settings)
        if settings.class_weights is not None:
            bert._use_loss(weighted_cross_entropy(settings.class_weights, self.labels, data.train.labels))

    def judge(self, evaluator: Evaluator, evaluation: Evaluation) -> Report:
        """A word with no token counts as a part of its entity, but not in the loss or the accuracy."""
        data, examples = evaluation
        logits, all_due = evaluator.outputs(data), self._tag_numbers(examples)
        due, given = all_due[data.has_token], logits.argmax(axis=1)
        tags, scored = self._tags(examples), due < len(self.labels)
        scheme = Scheme(tags)
        sizes = [len(example.tags) for example in examples]
        due_entities = set(_entities(scheme, sizes, np.ones_like(data.has_token), all_due))
        given_entities = set(_entities(scheme, sizes, data.has_token, given))

        groups = due_entities & given_entities, given_entities, due_entities
        tallies = [Counter(entity.kind for _, entity in group) for group in groups]
        kinds = [kind for kind in scheme.kinds if any(kind in tally for tally in tallies)]
        counts = metrics.Counts(*(np.array([tally[kind] for kind in kinds], int) for tally in tallies))
        scores = {
            "loss": metrics.cross_entropy(logits[scored], due[scored]) if scored.any() else 0.0,
            "entity_f1": counts.total.f1,
            "entity_precision": counts.total.precision,
            "entity_recall": counts.total.recall,
            "accuracy": np.mean(given == due),
        }
        wrong = ((tags[due[i]], tags[given[i]]) for i in np.flatnonzero(given != due))
        return Report(scores, counts.by_label(kinds), metrics.confusions(wrong))

    def encode(self, examples: Sequence[Example]) -> Encoded:
        spans = [_words_of(example) for example in examples]
        cut = self._windows([(example.text, own) for example, own in zip(examples, spans, strict=True)])
        encoded = _EncodedWords(*cut.encoded)
        encoded.spans, encoded.places = spans, cut.places
        return encoded

    def answers(
        self, examples: Sequence[Example], encoded: Encoded, outputs: NDArray[Any], top_k: int | None
    ) -> list[dict[str, Any]]:
        """An entity's probability is the mean over its words of their tags'."""
        assert isinstance(encoded, _EncodedWords)
        has_token = encoded.places != NO_TOKEN
        logits = outputs[encoded.places[has_token]]
        chances = np.zeros(len(has_token))
        chances[has_token] = np.exp(metrics.log_softmax(logits).max(axis=1))
        spans = list(itertools.chain.from_iterable(encoded.spans))
        sizes = list(map(len, encoded.spans))

        answers: list[dict[str, Any]] = [{"entities": []} for _ in examples]
        for text, entity in _entities(Scheme(self.labels), sizes, has_token, logits.argmax(axis=1)):
            start, end = spans[entity.first][0], spans[entity.last][1]
            words = slice(entity.first, entity.last + 1)
            answers[text]["entities"].append(
                {
                    "label": entity.kind,
                    "start": start,
                    "end": end,
                    "text": examples[text].text[start:end],
                    "probability": float(chances[words].sum() / np.count_nonzero(has_token[words])),
                }
            )
        return answers

    def _windows(self, texts: Sequence[tuple[str, Sequence[Span]]]) -> Windows:
        """Where a tokenizer tells a word from one with a space before it, the word keeps its text's."""
        tokenizer = self.tokens.tokenizer
        bare, spaced = tokenizer.plain_ids(["a", " a"])
        lead = "" if bare == spaced else " "
        words = [
            [(lead if text[start - 1 : start].isspace() else "") + text[start:end] for start, end in spans]
            for text, spans in texts
        ]
        return windows(words, tokenizer, self.tokens.max_length)

    def _tags(self, examples: Sequence[Tagged]) -> list[str]:
        """The model's, and then those that it lacks, which count as wrong but not in the loss."""
        return [
            *self.labels,
            *sorted({tag for each in examples for tag in each.tags}.difference(self.labels)),
        ]

    def _tag_numbers(self, examples: Sequence[Tagged]) -> NDArray[np.int32]:
        numbers = {name: number for number, name in enumerate(self._tags(examples))}
        return np.array([numbers[tag] for example in examples for tag in example.tags], np.int32)


def _words_of(example: Example) -> list[Span]:
    if example.pair is not None:
        raise InputError(f"line {example.line} has a pair of texts, expected one to tag; see --text-column")
    if len(example.text) > MAX_TAGGED:
        raise InputError(f"line {example.line}: {TOO_LONG}")
    return word_spans(example.text)


def _entities(
    scheme: Scheme, sizes: Sequence[int], has_tag: NDArray[np.bool_], tags: NDArray[Any]
) -> Iterator[tuple[int, Entity]]:
    """Each with its text's number. The texts have `sizes` words, which are numbered through all of them."""
    positions = np.flatnonzero(has_tag)
    tagged = list(zip(positions.tolist(), tags.tolist(), strict=True))
    ends = positions.searchsorted(np.cumsum(sizes)).tolist()
    for text, (start, end) in enumerate(itertools.pairwise([0, *ends])):
        for entity in scheme.entities(tagged[start:end]):
            yield text, entity


TASK = Tag
