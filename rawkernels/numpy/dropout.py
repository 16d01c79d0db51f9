"""The dropout bits. Every back end draws exactly these.

A decision compares a uniform number with the probability, and 32 are made at once, one in each bit of
a word: eight random words supply the numbers' top eight bits, and a ninth value, shared by the word,
settles the one comparison in 256 that is still tied. The share kept is therefore exact, and sharing
adds a covariance below 4e-6. The words are the state of Philox4x32 (key 0) after 7 and after 9 rounds,
started from (word, row, key[0] + site, key[1]).
"""

from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from .._records import Dropout
from .._rounding import ceil_div

Words: TypeAlias = NDArray[np.uint32]

_MULTIPLIERS = np.uint64(0xD2511F53), np.uint64(0xCD9E8D57)
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85


def _philox(state: list[Words], rounds: range) -> list[Words]:
    for i in rounds:
        first, second = state[0] * _MULTIPLIERS[0], state[2] * _MULTIPLIERS[1]
        key = [np.uint32(i * step % 2**32) for step in _KEY_STEPS]
        state = [
            (second >> 32).astype(np.uint32) ^ state[1] ^ key[0],
            second.astype(np.uint32),
            (first >> 32).astype(np.uint32) ^ state[3] ^ key[1],
            first.astype(np.uint32),
        ]
    return state


def keep_words(dropout: Dropout, row: Words, word: Words) -> Words:
    """32 decisions for each (row, word), which broadcast. A set bit keeps its value."""
    key = np.array([(int(dropout.key[0]) + dropout.site) % 2**32, dropout.key[1]], np.uint32)
    high = _philox([word, row, key[:1], key[1:]], range(7))
    low = _philox(high, range(7, 9))
    tie = (high[0] ^ low[3]) * np.uint32(_KEY_STEPS[0])
    drop = np.where(tie < (dropout.threshold << 8) % 2**32, np.uint32(2**32 - 1), np.uint32(0))
    for level, bits in enumerate(low + high):
        drop = drop | bits if dropout.threshold >> (24 + level) & 1 else drop & bits
    return ~drop


def _unpack(words: Words) -> NDArray[np.bool_]:
    return np.unpackbits(words.astype("<u4").view(np.uint8), axis=-1, bitorder="little").view(np.bool_)


def keep_rows(dropout: Dropout, rows: int, columns: int) -> NDArray[np.bool_]:
    """[rows, columns] for activations: column c is bit c % 32 of word c // 32."""
    row, word = np.arange(rows, dtype=np.uint32), np.arange(ceil_div(columns, 32), dtype=np.uint32)
    return _unpack(keep_words(dropout, row[:, None], word))[:, :columns]


def keep_scores(dropout: Dropout, heads: range, queries: range, length: int) -> NDArray[np.bool_]:
    """[heads, queries, length] for attention; `queries` are positions among all packed tokens.

    The order suits tensor cores, where a thread holds two of every eight keys: key 128a + 8b + 2c + d
    of a sequence is bit 16d + b of word 65536 · head + 4a + c.
    """
    blocks = ceil_div(length, 128)
    row = np.array(queries, np.uint32)[:, None]
    word = (np.array(heads, np.uint32) << 16)[:, None, None] + np.arange(4 * blocks, dtype=np.uint32)
    bits = _unpack(keep_words(dropout, row, word)).reshape(len(heads), len(queries), blocks, 8, 16)
    return bits.swapaxes(3, 4).reshape(len(heads), len(queries), 128 * blocks)[..., :length]
