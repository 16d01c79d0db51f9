"""Batches of packed tokens. Each is a function of the seed and its step, so a run resumes anywhere."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from rawkernels._rounding import ceil_div

from .._core.ranges import Integers, tokens_of
from .._hub.tokenizer import Encoded, Tokenizer

UNSCORED = -100

# Streams of random numbers drawn from one seed.
SPLIT, ORDER, _MASKS, _EVALUATION = range(1, 5)


class Batch(NamedTuple):
    ids: Integers  # [tokens]
    types: Integers | None  # [tokens]
    lengths: Integers  # [sequences]
    labels: NDArray[Any]  # along the first axis, one a sequence or one a token
    by_token: bool = False
    prompt_lengths: Integers | None = None  # [sequences]

    @property
    def scored(self) -> int:
        return int(np.count_nonzero(self.labels != UNSCORED))

    def part(self, index: int, parts: int) -> "Batch":
        """One of `parts` runs of sequences, as equal as they can be. It may be empty."""
        if parts == 1:
            return self
        count = len(self.lengths)
        rows = slice(count * index // parts, count * (index + 1) // parts)
        tokens = slice(int(self.lengths[: rows.start].sum()), int(self.lengths[: rows.stop].sum()))
        return Batch(
            self.ids[tokens],
            None if self.types is None else self.types[tokens],
            self.lengths[rows],
            self.labels[tokens if self.by_token else rows],
            self.by_token,
            None if self.prompt_lengths is None else self.prompt_lengths[rows],
        )


def joined(batches: Sequence[Batch]) -> Batch:
    """Of one data set, end to end."""
    fields = zip(*batches, strict=True)
    return Batch._make(
        np.concatenate(each) if isinstance(each[0], np.ndarray) else each[0] for each in fields
    )


class Room(NamedTuple):
    """Bounds on a batch, as `Bert.reserve` takes them."""

    batch_size: int
    seq_length: int
    scored: int
    tokens: int


class Dataset(Protocol):
    def __len__(self) -> int: ...

    def batch(self, rows: Integers, seed: Sequence[int]) -> Batch: ...

    def room(self, sequences: int) -> Room: ...


class LabelledDataset(Dataset, Protocol):
    ids: NDArray[Any]  # all its tokens

    @property
    def labels(self) -> NDArray[Any] | None: ...


class LabelledTexts:
    """`labels` has the targets of each sequence: a class, a number or a row of them."""

    def __init__(self, encoded: Encoded, labels: NDArray[Any], with_types: bool) -> None:
        self._encoded, self.ids, self.labels = encoded, encoded.ids, labels
        self._types = encoded.types if with_types and encoded.types.any() else None
        self._ends = np.cumsum(encoded.lengths)

    def __len__(self) -> int:
        return len(self.labels)

    def batch(self, rows: Integers, seed: Sequence[int]) -> Batch:
        lengths = self._encoded.lengths[rows]
        tokens = tokens_of(self._ends[rows], lengths)
        types = None if self._types is None else self._types[tokens]
        return Batch(self._encoded.ids[tokens], types, lengths, self.labels[rows])

    def room(self, sequences: int) -> Room:
        longest = np.sort(self._encoded.lengths)[-sequences:]
        return Room(len(longest), int(longest[-1]), len(longest), int(longest.sum()))


class LabelledTokens:
    """`labels` has a class for each token, or UNSCORED."""

    def __init__(self, encoded: Encoded, labels: Integers) -> None:
        self.ids, self.labels, self._lengths = encoded.ids, labels, encoded.lengths
        self._ends = np.cumsum(encoded.lengths)

    def __len__(self) -> int:
        return len(self._lengths)

    def batch(self, rows: Integers, seed: Sequence[int]) -> Batch:
        lengths = self._lengths[rows]
        tokens = tokens_of(self._ends[rows], lengths)
        return Batch(self.ids[tokens], None, lengths, self.labels[tokens], by_token=True)

    def room(self, sequences: int) -> Room:
        longest = np.sort(self._lengths)[-sequences:]
        scored = np.add.reduceat(self.labels != UNSCORED, self._ends - self._lengths, dtype=np.int64)
        most_scored = max(int(np.sort(scored)[-sequences:].sum()), 1)
        return Room(len(longest), int(longest[-1]), most_scored, int(longest.sum()))


class MaskedText:
    """Stretches of a token stream, each bracketed into a sequence of `length` and masked as BERT was.

    `stretches` picks some by number; without it all are used. Only the stream's last one is shorter.
    """

    def __init__(
        self,
        stream: NDArray[Any],
        tokenizer: Tokenizer,
        length: int,
        rate: float,
        stretches: Integers | None = None,
    ) -> None:
        self._stream, self._length, self._rate = np.asarray(stream), length, rate
        # The stream ends with a closing token, which the last sequence gets anyway.
        self._size = len(stream) - 1
        self._stretches = np.arange(ceil_div(self._size, length - 2)) if stretches is None else stretches
        self._opening, self._closing = tokenizer.brackets()
        self._mask = tokenizer.mask_id()
        self._special = np.zeros(tokenizer.size, bool)
        self._special[[*tokenizer.special_ids, self._opening, self._closing]] = True
        self._ordinary = np.flatnonzero(~self._special).astype(np.int32)

    def __len__(self) -> int:
        return len(self._stretches)

    def batch(self, rows: Integers, seed: Sequence[int]) -> Batch:
        inner = self._length - 2
        starts = self._stretches[rows] * inner
        lengths = (np.minimum(inner, self._size - starts) + 2).astype(np.int32)
        ids = np.full((len(rows), self._length), self._closing, np.int32)
        ids[:, 0] = self._opening
        for row, start, length in zip(ids, starts.tolist(), lengths.tolist(), strict=True):
            row[1 : length - 1] = self._stream[start : start + length - 2]
        labels = self._hide(ids, lengths, np.random.default_rng(seed))
        real = np.arange(self._length) < lengths[:, None]
        return Batch(ids[real], None, lengths, labels[real], by_token=True)

    def room(self, sequences: int) -> Room:
        sequences = min(sequences, len(self))
        scored = int(self._quota(self._length))
        return Room(sequences, self._length, sequences * scored, sequences * self._length)

    def _quota(self, lengths: Any) -> Any:
        return np.maximum(1, np.rint(self._rate * (lengths - 2))).astype(np.int64)

    def _hide(self, ids: Integers, lengths: Integers, rng: np.random.Generator) -> Integers:
        """Choose tokens to predict; mask 80% of them, swap 10% and leave 10%. Returns the labels."""
        # A fixed count for each length gives full batches one shape, and so one graph.
        special = self._special[ids]
        draws = rng.random(ids.shape) + special
        limits = np.sort(draws, axis=1)[np.arange(len(ids)), self._quota(lengths) - 1]
        chosen = (draws <= limits[:, None]) & ~special
        labels = np.where(chosen, ids, np.int32(UNSCORED))
        words = ids[chosen]
        fate, others = rng.random(len(words)), rng.choice(self._ordinary, len(words))
        ids[chosen] = np.where(fate < 0.8, self._mask, np.where(fate < 0.9, others, words))
        return labels


class Batches:
    """Every example once an epoch, in a new order each time. An epoch's last batch may be short."""

    def __init__(self, data: Dataset, batch_size: int, seed: int) -> None:
        self.data, self._batch_size, self._seed = data, batch_size, seed
        self.per_epoch = ceil_div(len(data), batch_size)
        self._epoch, self._order = -1, np.arange(0)

    def steps(self, epochs: float, most: float) -> int:
        """In so many epochs, but at `most` that many. One of the two may be infinite."""
        return int(min(epochs * self.per_epoch, most))

    def epochs(self, steps: int) -> float:
        return steps / self.per_epoch

    def at(self, step: int) -> Batch:
        epoch, index = divmod(step, self.per_epoch)
        if epoch != self._epoch:
            self._order = np.random.default_rng([self._seed, ORDER, epoch]).permutation(len(self.data))
            self._epoch = epoch
        rows = self._order[index * self._batch_size : (index + 1) * self._batch_size]
        return self.data.batch(rows, (self._seed, _MASKS, step))


def in_order(data: Dataset, batch_size: int) -> Iterator[Batch]:
    """Batches to evaluate on. Their masks are the same every time, whatever the run's seed."""
    for start in range(0, len(data), batch_size):
        yield data.batch(np.arange(start, min(start + batch_size, len(data))), (0, _EVALUATION, start))
