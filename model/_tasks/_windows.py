"""Texts of any length as overlapping sequences, in which each word has one place."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._core.messages import InputError
from .._hub.tokenizer import Encoded, Tokenizer

NO_TOKEN = -1
_LONGEST_WORD = 1000  # characters that are tokenized, since only a word's first token is scored


class Windows(NamedTuple):
    encoded: Encoded
    # For the words of all texts, end to end: the place of each one's first token in `encoded.ids`,
    # or NO_TOKEN for one that the tokenizer drops, such as a zero-width space.
    places: NDArray[np.int64]


def windows(texts: Sequence[Sequence[str]], tokenizer: Tokenizer, max_length: int) -> Windows:
    """Each word is tokenized alone, as Transformers does with `is_split_into_words`."""
    before, after = tokenizer.frame()
    room = max_length - len(before) - len(after)
    if room < 1:
        raise InputError(f"--max-length: got {max_length}, which leaves no room for a word")
    distinct = list(dict.fromkeys(itertools.chain.from_iterable(texts)))
    pieces = tokenizer.plain_ids([word[:_LONGEST_WORD] for word in distinct])
    tokens_of = dict(zip(distinct, pieces, strict=True))

    ids: list[int] = []
    lengths: list[int] = []
    places: list[int] = []
    for words in texts:
        tokens: list[int] = []
        firsts = []
        for word in words:
            firsts.append(len(tokens) if tokens_of[word] else NO_TOKEN)
            tokens += tokens_of[word]
        place_of: list[int] = []  # each token
        for start, scored_until in _spread(len(tokens), room):
            shift = len(ids) + len(before) - start
            place_of += range(len(place_of) + shift, scored_until + shift)
            sequence = [*before, *tokens[start : start + room], *after] or [0]  # the model takes no empty one
            ids += sequence
            lengths.append(len(sequence))
        places += (NO_TOKEN if first == NO_TOKEN else place_of[first] for first in firsts)
    encoded = Encoded(np.array(ids, np.int32), np.zeros(len(ids), np.int32), np.array(lengths, np.int32), 0)
    return Windows(encoded, np.array(places, np.int64))


def _spread(count: int, room: int) -> list[tuple[int, int]]:
    """Each window's first token, and the token from which the next window is scored instead.

    Neighbours overlap by at least a quarter, and each scores the half where it has more context.
    """
    starts = [*range(0, count - room, room - room // 4), max(count - room, 0)]
    middles = [(start + room + following) // 2 for start, following in itertools.pairwise(starts)]
    return list(zip(starts, [*middles, count], strict=True))
