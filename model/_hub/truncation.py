"""The tokens of texts that are cut to a length, at a cost that follows what is kept.

The ids are those of tokenizing the whole text and then cutting it. A pipeline splits a text into words and
tokenizes each alone, so a window on the kept end gives the same tokens but for the words near its edge.
"""

import re
from array import array
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from .._core.messages import InputError

WIDEST = 1_000_000  # characters of one text that are tokenized at most, in a few hundred megabytes

_CHARACTERS_AT_ONCE = 1 << 20
_EDGE_WORDS = 3  # that a cut can change: its own, and the white space that an added token takes before it
# A run of digits, spaces or one character may be grouped from its start, so no window starts within one.
_SPACE = re.compile(r"(?<=\S) (?=\S)")
_RUN_START = re.compile(r"(?<=(.))(?!\1|(?<=\d)\d|(?<=\s)\s)(?=.)", re.DOTALL)


class Text(Protocol):
    @property
    def line(self) -> int: ...
    @property
    def text(self) -> str: ...
    @property
    def pair(self) -> str | None: ...


class Encoded(NamedTuple):
    """Sequences end to end, with no padding."""

    ids: NDArray[np.int32]
    types: NDArray[np.int32]
    lengths: NDArray[np.int32]
    cut: int  # how many were shortened


class Truncation:
    def __init__(self, pipeline: Any, max_length: int, side: str, longest_token: int) -> None:
        """`longest_token` is the size in bytes of the longest added token, which an edge may split."""
        self._pipeline, self.max_length, self.side = pipeline, max_length, side
        self._margin = longest_token + 8  # in tokens
        self.window = min(8 * (max_length + self._margin) + 512, WIDEST)

    def encode(self, examples: Sequence[Text]) -> Encoded:
        ids, types, lengths, cut = array("i"), array("i"), array("i"), 0
        sets_types = self._pipeline.post_processor is not None  # also of a pair that was tokenized apart
        for each in self._encodings(examples):
            ids.fromlist(each.ids)
            types.fromlist(each.type_ids if sets_types else each.sequence_ids)
            lengths.append(len(each))
            cut += len(each) == self.max_length and bool(each.overflowing)
        return Encoded(np.array(ids, np.int32), np.array(types, np.int32), np.array(lengths, np.int32), cut)

    def _encodings(self, examples: Sequence[Text]) -> Iterator[Any]:
        group: list[Text] = []
        size = 0
        for example in examples:
            group.append(example)
            size += min(len(example.text) + len(example.pair or ""), 2 * self.window) + 64
            if size >= _CHARACTERS_AT_ONCE:
                yield from self._together(group)
                group, size = [], 0
        yield from self._together(group)

    def _together(self, examples: list[Text]) -> list[Any]:
        """On all cores, but for the few texts that need a wider window."""
        pipeline = self._pipeline
        long = {index: _texts(each) for index, each in enumerate(examples) if self._is_long(each)}
        pipeline.no_truncation()
        windows = [self._end_of(text, self.window) for texts in long.values() for text in texts]
        tried = iter(pipeline.encode_batch(windows, add_special_tokens=False) if long else ())
        parts = {i: self._shortened(examples[i], [next(tried) for _ in texts]) for i, texts in long.items()}
        pipeline.enable_truncation(self.max_length, direction=self.side)
        short = [
            e.text if e.pair is None else (e.text, e.pair) for i, e in enumerate(examples) if i not in long
        ]
        whole = iter(pipeline.encode_batch_fast(short))
        return [pipeline.post_process(*parts[i]) if i in long else next(whole) for i in range(len(examples))]

    def _is_long(self, example: Text) -> bool:
        # `tokenizers` keeps every combination of the pieces that it cuts off two texts, which for two
        # long ones takes gigabytes. So those too are shortened apart, and then joined.
        sizes = len(example.text), len(example.pair or "")
        return max(sizes) > self.window or min(sizes) > 8 * self.max_length

    def _shortened(self, example: Text, tried: list[Any]) -> list[Any]:
        """Each text's tokens, only so many that the pipeline cuts them as it would cut all."""
        texts, count = _texts(example), self.max_length + 1
        parts = [self._at_least(count, example, *each) for each in zip(texts, tried, strict=True)]
        counts = [count] * len(parts)
        has_odd_token = (self.max_length - self._pipeline.num_special_tokens_to_add(True)) % 2
        if len(parts) == 2 and min(map(len, parts)) >= count and has_odd_token:
            counts[0] += self._first_is_longer(example)  # the longer text gets it, so it must stay the longer
        for part, kept in zip(parts, counts, strict=True):
            part.truncate(kept + 1, direction=self.side)
            part.truncate(kept, direction=self.side)  # forgets the first's leftovers
        return parts

    def _first_is_longer(self, example: Text) -> bool:
        """In tokens. That takes all of one text, and as much of the other."""
        first, second = _texts(example)
        shorter, other = sorted((first, second), key=len)
        if len(shorter) > WIDEST:
            raise InputError(f"both texts on line {example.line} pass {WIDEST:,} characters; shorten one")
        count = len(self._pipeline.encode_batch_fast([shorter], add_special_tokens=False)[0])
        others = len(self._at_least(count + 1, example, other))
        return count > others if len(first) <= len(second) else others > count

    def _at_least(self, count: int, example: Text, text: str, tried: Any = None) -> Any:
        """An encoding whose `count` tokens at the kept end are the text's, or else all the text's."""
        width = self.window
        while tried is None or not (width >= len(text) or self._settles(tried, count)):
            if width >= WIDEST and tried is not None:
                raise InputError(
                    f"the text on line {example.line} has too few separate words in {WIDEST:,} characters "
                    "to be cut; shorten it"
                )
            width = min(max(8 * width, 8 * count), WIDEST)
            tried = self._pipeline.encode(self._end_of(text, width), add_special_tokens=False)
        return tried

    def _end_of(self, text: str, width: int) -> str:
        if width >= len(text) or self.side == "right":
            return text[:width]
        edge = len(text) - width
        start = _SPACE.search(text, edge, edge + 100) or _RUN_START.search(text, edge)
        return text[start.start() :] if start else ""

    def _settles(self, window: Any, count: int) -> bool:
        """Whether the `count` tokens at the kept end lie far enough from the window's edge."""
        if len(window) < count + self._margin:
            return False
        words = window.word_ids if self.side == "right" else window.word_ids[::-1]
        return bool(abs(words[-self._margin] - words[count - 1]) >= _EDGE_WORDS)


def _texts(example: Text) -> tuple[str, ...]:
    return (example.text,) if example.pair is None else (example.text, example.pair)
