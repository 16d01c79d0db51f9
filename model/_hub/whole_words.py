"""Splitting texts into words as BERT does, and finding those that are one token, in a few passes over arrays.

Only ASCII is understood here. Any other byte counts as a letter, so its word stays whole and is not found.
"""

import re
import string
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._core.ranges import Integers

MISSING = -1

_SPACE, _LETTER, _MARK = range(3)
_KEY = np.dtype("S16")  # a word's first bytes, with zeros after its end
_HALVES: np.dtype[Any] = np.dtype((np.uint64, 2))  # of a key
_MASKS = np.array([b"\xff" * size for size in range(_KEY.itemsize + 1)], _KEY)
_MIXERS = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F], np.uint64)
_SLOTS_FOR_A_WORD = 8


class Split(NamedTuple):
    """The words of some texts, in order."""

    data: bytes  # the texts in UTF-8
    starts: Integers  # of each word in the data
    ends: Integers
    ids: Integers  # each word's one token, or MISSING
    edges: Integers  # text n has the words from edge n to the next


class WholeWords:
    def __init__(self, pipeline: Any, vocabulary: Mapping[str, int], added: Sequence[str]) -> None:
        """`added` has the text of each added token, as it is written and normalized. None has white space."""
        spelling = bytes([255, *range(1, 256)])  # a zero byte would pass for the end of a key
        self._spelling = spelling.lower() if pipeline.normalizer.lowercase else spelling
        # Nothing may part an added token, nor hide the "_" that keeps a `single_word` one from matching.
        joining = {"_", *"".join(added)}
        spaces, marks = set(" \t\n\r"), set(string.punctuation) - joining
        self._kinds = bytes(
            _SPACE if each in spaces else _MARK if each in marks else _LETTER for each in map(chr, range(256))
        )
        # A word may hold an added token only if it has that token's first character.
        firsts = "".join(text[:1] for text in added)
        letters = set(string.ascii_letters + string.digits) - {*firsts.lower(), *firsts.upper()}
        #: Matches a word that no stage before the model changes, but for its case.
        self.is_plain = re.compile(f"[{''.join(letters)}]+" if letters else "(?!)").fullmatch
        longest = min(_KEY.itemsize - 1, pipeline.model.max_input_chars_per_word)
        words = [
            word
            for word in (*filter(self.is_plain, vocabulary), *marks & vocabulary.keys())
            if len(word) <= longest
        ]
        self._fill(np.array(words, _KEY), np.array([vocabulary[word] for word in words], np.int32))

    def _fill(self, keys: NDArray[np.bytes_], ids: Integers) -> None:
        """A hash table with one word to a slot. The lowest id, which is the commonest, wins it."""
        order = ids.argsort()
        self._bits = (_SLOTS_FOR_A_WORD * len(ids) + 1).bit_length()
        # The last entry is that of the empty slots.
        self._keys, self._ids = np.append(keys[order], b""), np.append(ids[order], np.int32(MISSING))
        self._entries = np.full(1 << self._bits, len(ids), np.int32)
        slots, winners = np.unique(self._slots(self._keys[:-1].view(_HALVES)), return_index=True)
        self._entries[slots] = winners

    def _slots(self, keys: NDArray[np.uint64]) -> Integers:
        mixed = keys[:, 0] * _MIXERS[0] + keys[:, 1] * _MIXERS[1]
        slots: Integers = (mixed >> np.uint64(64 - self._bits)).view(np.int64)
        return slots

    def split(self, texts: Sequence[str]) -> Split:
        parts = [text.encode() for text in texts]
        data = b" ".join([b"", *parts, b" " * _KEY.itemsize])
        kinds = np.frombuffer(data.translate(self._kinds), np.uint8)
        before, after = kinds[:-1], kinds[1:]
        is_border = (before != after) | (after == _MARK)
        starts = np.flatnonzero(is_border & (after != _SPACE)) + 1
        ends = np.flatnonzero(is_border & (before != _SPACE)) + 1
        ids = self._find(data.translate(self._spelling), starts, ends - starts)
        edges = starts.searchsorted(np.cumsum([0, *map(len, parts)]) + np.arange(len(parts) + 1))
        return Split(data, starts, ends, ids, edges)

    def _find(self, data: bytes, starts: Integers, sizes: Integers) -> Integers:
        at_each_byte = np.ndarray(len(data) - _KEY.itemsize, _KEY, data, strides=(1,))
        keys = at_each_byte[starts].view(_HALVES)
        keys &= _MASKS.take(sizes, mode="clip").view(_HALVES)
        entries = self._entries.take(self._slots(keys))
        differences = self._keys.take(entries).view(_HALVES) ^ keys
        return np.where(differences[:, 0] | differences[:, 1], np.int32(MISSING), self._ids.take(entries))
