"""A batch on the host, and the shape that it is rounded up to.

Rounding up adds sequences of token 0 that no loss looks at, so their gradient is exactly zero. The
shape depends on the batch alone, and so results do not depend on which batches came before.
"""

import functools
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from rawkernels._rounding import ceil_div, round_up

UNSCORED = -100
SHORT = 64  # a batch with no longer sequence gets attention's small tiles

Integers: TypeAlias = NDArray[Any]

#: How far a pass goes: to the hidden states, the head's outputs, the loss, or on to the gradients.
#: For "own_loss" it stops at the outputs, and backward starts from a gradient that the user gives.
Goal: TypeAlias = Literal["hidden", "outputs", "loss", "gradients", "own_loss"]


class Batch(NamedTuple):
    """The real tokens, one sequence after another."""

    ids: Integers
    positions: Integers
    types: Integers | None
    offsets: Integers
    longest: int
    given_shape: tuple[int, ...]  # of `input_ids`
    kept: Integers | None  # each token's place in the flattened `input_ids`; None if all were kept
    prompt_lengths: Integers | None = None  # how many of each sequence's first tokens are a prompt's

    @property
    def sequences(self) -> int:
        return len(self.offsets) - 1

    def each_token(self) -> Integers:
        """The token at each place of `input_ids`, and -1 at padding."""
        tokens = np.arange(len(self.ids))
        if self.kept is None:
            return tokens
        places = np.full(self.given_shape, -1).reshape(-1)
        places[self.kept] = tokens
        return places

    def first_tokens(self) -> Integers:
        """Of each sequence, and -1 for an empty one."""
        starts = self.offsets[:-1]
        return np.where(starts < self.offsets[1:], starts, -1)

    def part(self, start: int, stop: int) -> "Batch":
        """These sequences, as if they had been given packed."""
        offsets = self.offsets[start : stop + 1]
        tokens = slice(offsets[0], offsets[-1])
        ids, longest = self.ids[tokens], int(np.diff(offsets).max(initial=0))
        types = None if self.types is None else self.types[tokens]
        prompts = None if self.prompt_lengths is None else self.prompt_lengths[start:stop]
        return Batch(
            ids, self.positions[tokens], types, offsets - offsets[0], longest, ids.shape, None, prompts
        )


class Rows(NamedTuple):
    """What reaches the head, and what the loss compares it with."""

    tokens: Integers  # -1 stands for a row of zeros
    targets: NDArray[Any] | None = None  # one for each row
    weight: float = 0.0  # of the sum of the rows' losses


class Shape(NamedTuple):
    goal: Goal
    tokens: int
    sequences: int
    max_length: int
    rows: int
    sides: tuple[int, ...] = ()  # rows on each side of a loss that compares them with each other
    fp8: bool = False

    @property
    def scores(self) -> bool:
        return self.goal in ("loss", "gradients")

    @property
    def for_backward(self) -> bool:
        return self.goal in ("gradients", "own_loss")


def check_range(name: str, values: Integers, limit: int, note: str = "") -> None:
    if values.size and not (values.min() >= 0 and values.max() < limit):
        wrong = values[(values < 0) | (values >= limit)][0]
        raise ValueError(f"{name}: got {wrong}, expected values from 0 to {limit - 1}{note}")


def _granule(count: int) -> int:
    """Small batches are bound by launches and take coarse steps. Large ones waste under 1/16."""
    power = 1 << max(count.bit_length() - 1, 0)
    return max(8, min(power // 2, 128), power // 16)


@functools.lru_cache(4096)
def bucket(count: int) -> int:
    return round_up(max(count, 1), _granule(count))


def shape_of(goal: Goal, tokens: int, sequences: int, longest: int, rows: int) -> Shape:
    padded, max_length = bucket(tokens), SHORT if longest <= SHORT else bucket(round_up(longest, 128))
    if not padded == tokens == sequences * max_length:
        sequences = round_up(sequences + ceil_div(_granule(padded), max_length), 8)  # room for the filling
    return Shape(goal, padded, sequences, max_length, bucket(rows))
