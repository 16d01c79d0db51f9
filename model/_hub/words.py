"""BERT's tokenizer a word at a time, so that most words cost one look-up.

No stage of that tokenizer looks across a space or a punctuation mark, so a text's tokens are those of its
words, end to end. A word that is not found whole goes through `tokenizers` once, and is remembered.
Very long texts, and pairs that must be cut, go through it whole.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from tokenizers import models, normalizers, pre_tokenizers

from .._core.ranges import Integers, tokens_of
from .truncation import Encoded, Text, Truncation
from .whole_words import MISSING, WholeWords

_MOST_KEPT = 1 << 25  # bytes, after which the words are forgotten
_ENTRY = 150  # bytes that Python spends on a word, beside its text
_CHARACTERS_AT_ONCE = 1 << 22
_WORDS_FOR_A_CORE = 64


class _Frame(NamedTuple):
    """A sequence in which one token stands for each text."""

    ids: NDArray[np.int32]
    types: NDArray[np.int32]
    is_text: NDArray[np.bool_]

    @classmethod
    def of(cls, sample: Any) -> Self:
        ids, types, added = np.array([sample.ids, sample.type_ids, sample.special_tokens_mask], np.int32)
        return cls(ids, types, added == 0)

    def around(self, tokens: Integers, lengths: Integers, cut: int) -> Encoded:
        """`lengths` has a row for each sequence: the tokens of its text, or of its two texts."""
        counts = np.ones((len(lengths), len(self.ids)), np.int32)
        counts[:, self.is_text] = lengths

        def spread(values: NDArray[Any]) -> NDArray[Any]:
            return np.tile(values, len(lengths)).repeat(counts.reshape(-1))

        ids = spread(self.ids)
        ids[spread(self.is_text)] = tokens
        return Encoded(ids, spread(self.types), counts.sum(axis=1, dtype=np.int32), cut)


class Words:
    def __init__(
        self, pipeline: Any, vocabulary: Mapping[str, int], added: list[str], single: _Frame, pair: _Frame
    ) -> None:
        self._pipeline, self._vocabulary, self._added = pipeline, vocabulary, added
        self._single, self._pair = single, pair
        self.forget()

    @classmethod
    def of(cls, pipeline: Any, vocabulary: Mapping[str, int]) -> Self | None:
        """None for a pipeline of another kind, or one with an added token that may reach past a word."""
        if not (
            isinstance(pipeline.model, models.WordPiece)
            and isinstance(pipeline.normalizer, normalizers.BertNormalizer)
            and isinstance(pipeline.pre_tokenizer, pre_tokenizers.BertPreTokenizer)
            and pipeline.model.token_to_id(pipeline.model.unk_token) is not None
        ):
            return None
        added = [token.content for token in pipeline.get_added_tokens_decoder().values()]
        added += [pipeline.normalizer.normalize_str(text) for text in added]
        if any(text.split() != [text] for text in added):  # it has white space, or is normalized away
            return None
        pipeline.no_truncation()
        single, pair = pipeline.encode("a"), pipeline.encode("a", "a")
        order = [text for sample in (single, pair) for text in sample.sequence_ids if text is not None]
        frames = _Frame.of(single), _Frame.of(pair)
        return cls(pipeline, vocabulary, added, *frames) if order == [0, 0, 1] else None

    @functools.cached_property
    def _whole_words(self) -> WholeWords:
        return WholeWords(self._pipeline, self._vocabulary, self._added)

    def forget(self) -> None:
        # Word n has the tokens from edge n to the next. Looking a new word up gives it the next number.
        self._numbers: defaultdict[bytes, int] = defaultdict(itertools.count().__next__)
        self._edges: Integers = np.zeros(1, np.int64)
        self._tokens: Integers = np.zeros(0, np.int32)
        self._word_bytes = 0

    def encode(self, examples: Sequence[Text], truncation: Truncation) -> Encoded:
        """What `truncation.encode` gives."""
        firsts, seconds = [each.text for each in examples], [each.pair for each in examples]
        singles = seconds.count(None)
        if len(examples) < 2 or 0 < singles < len(examples):  # for one, the arrays cost more than they save
            return truncation.encode(examples)
        frame, width = (self._single, 1) if singles else (self._pair, 2)
        texts: list[Any] = firsts if singles else [*itertools.chain(*zip(firsts, seconds, strict=True))]
        sizes = np.fromiter(map(len, texts), np.int64, len(texts))
        if sizes.sum() > _CHARACTERS_AT_ONCE:
            half = len(examples) // 2
            return _joined(self.encode(examples[:half], truncation), self.encode(examples[half:], truncation))

        is_long = sizes > truncation.window
        for place in is_long.nonzero()[0]:
            texts[place] = ""
        tokens, lengths = self._tokenized(texts)
        room = max(truncation.max_length - len(frame.ids) + width, 0)
        is_cut = lengths.reshape(-1, width).sum(axis=1) > room
        if not singles:
            is_long, is_cut = is_long.reshape(-1, 2).any(axis=1) | is_cut, is_cut[:0]
        if is_cut.any():
            kept = np.minimum(lengths, room)
            ends = lengths.cumsum() - (lengths - kept if truncation.side == "right" else 0)
            tokens, lengths = tokens[tokens_of(ends, kept)], kept
        encoded = frame.around(tokens, lengths.reshape(-1, width), int(is_cut.sum()))
        if not is_long.any():
            return encoded
        return _replaced(encoded, is_long, truncation.encode([*itertools.compress(examples, is_long)]))

    def _tokenized(self, texts: list[str]) -> tuple[Integers, Integers]:
        """Their tokens end to end, and how many each has."""
        data, starts, ends, ids, edges = self._whole_words.split(texts)
        (missing,) = (ids == MISSING).nonzero()
        spans = zip(starts[missing].tolist(), ends[missing].tolist(), strict=True)
        sizes = np.ones(len(ids), np.intp)
        pieces, sizes[missing] = self._remembered([data[start:end] for start, end in spans])
        tokens = ids.repeat(sizes)
        tokens[tokens == MISSING] = pieces
        return tokens, np.diff(np.append(0, sizes.cumsum())[edges])

    def _remembered(self, words: list[bytes]) -> tuple[Integers, Integers]:
        """The same for words."""
        is_full = self._word_bytes + self._tokens.nbytes > _MOST_KEPT
        if is_full or self._count_new():  # the second, if the last call failed
            self.forget()
        numbers = np.fromiter(map(self._numbers.__getitem__, words), np.intp, len(words))
        if new := self._count_new():
            unknown = [*itertools.islice(reversed(self._numbers), new)][::-1]
            self._learn([word.decode() for word in unknown])
            self._word_bytes += sum(map(len, unknown)) + _ENTRY * new
        ends = self._edges[numbers + 1]
        sizes = ends - self._edges[numbers]
        return self._tokens[tokens_of(ends, sizes)], sizes

    def _count_new(self) -> int:
        """The words that have a number and no tokens yet."""
        return len(self._numbers) + 1 - len(self._edges)

    def _learn(self, words: list[str]) -> None:
        """A plain word goes straight to the model, which takes a fifth of the whole pipeline's time."""
        is_plain, tokenize = self._whole_words.is_plain, self._pipeline.model.tokenize
        spelled = str.lower if self._pipeline.normalizer.lowercase else str
        others = iter(self._through_pipeline([word for word in words if not is_plain(word)]))
        found = [
            [each.id for each in tokenize(spelled(word))] if is_plain(word) else next(others)
            for word in words
        ]
        ends = np.cumsum([*map(len, found)]) + len(self._tokens)
        self._tokens = np.concatenate([self._tokens, np.fromiter(itertools.chain(*found), np.int32)])
        self._edges = np.concatenate([self._edges, ends])

    def _through_pipeline(self, words: list[str]) -> list[list[int]]:
        """Each word's tokens, on all cores."""
        groups = [words[i : i + _WORDS_FOR_A_CORE] for i in range(0, len(words), _WORDS_FOR_A_CORE)]
        self._pipeline.no_truncation()
        encodings = self._pipeline.encode_batch(groups, is_pretokenized=True, add_special_tokens=False)
        found: list[list[int]] = [[] for _ in words]
        for group, encoding in enumerate(encodings):
            for word, token in zip(encoding.word_ids, encoding.ids, strict=True):
                found[group * _WORDS_FOR_A_CORE + word].append(token)
        return found


def _joined(first: Encoded, second: Encoded) -> Encoded:
    ids, types, lengths = map(np.concatenate, zip(first[:3], second[:3], strict=True))
    return Encoded(ids, types, lengths, first.cut + second.cut)


def _replaced(encoded: Encoded, chosen: NDArray[np.bool_], others: Encoded) -> Encoded:
    """With the `others` in place of the `chosen` sequences."""
    lengths = encoded.lengths.copy()
    lengths[chosen] = others.lengths
    stays, is_other = ~chosen.repeat(encoded.lengths), chosen.repeat(lengths)
    ids, types = np.empty((2, len(is_other)), np.int32)
    ids[is_other], ids[~is_other] = others.ids, encoded.ids[stays]
    types[is_other], types[~is_other] = others.types, encoded.types[stays]
    return Encoded(ids, types, lengths, encoded.cut + others.cut)
