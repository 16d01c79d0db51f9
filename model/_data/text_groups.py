"""Rows of several texts that each become a sequence, and batches of them in which no text stands twice."""

import bisect
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._core.ranges import Integers, tokens_of
from .._hub.tokenizer import Encoded
from .batches import ORDER, UNSCORED, Batch, Batches, Room


class Texts:
    """Sequences without labels."""

    def __init__(self, encoded: Encoded, prompt_lengths: Integers) -> None:
        self.ids, self.lengths, self._prompt_lengths = encoded.ids, encoded.lengths, prompt_lengths
        self._ends = np.cumsum(encoded.lengths)

    def __len__(self) -> int:
        return len(self.lengths)

    def batch(self, rows: Integers, seed: Sequence[int]) -> Batch:
        lengths = self.lengths[rows]
        ids = self.ids[tokens_of(self._ends[rows], lengths)]
        return Batch(ids, None, lengths, np.full(len(rows), UNSCORED), False, self._prompt_lengths[rows])

    def room(self, sequences: int) -> Room:
        longest = np.sort(self.lengths)[-sequences:]
        return Room(len(longest), int(longest[-1]), len(longest), int(longest.sum()))


class TextGroups:
    """Each row has a pair of `texts`, and either a score or any number of negatives.

    `members` has the texts' numbers, row after row, and `sizes` how many each row has. Texts that count as
    the same share their number in `names`.
    """

    def __init__(
        self, texts: Texts, names: Integers, members: Integers, sizes: Integers, scores: NDArray[Any] | None
    ) -> None:
        self.texts, self.ids, self.names, self.labels = texts, texts.ids, names, scores
        self.members, self._sizes, self._ends = members, sizes, np.cumsum(sizes)
        self.pairs = members[(self._ends - sizes)[:, None] + np.arange(2)]

    def __len__(self) -> int:
        return len(self._sizes)

    @property
    def passages(self) -> Integers:
        """Every row's texts but its first."""
        return np.delete(self.members, self._ends - self._sizes)

    def distinct(self, texts: Integers) -> Integers:
        return texts[np.unique(self.names[texts], return_index=True)[1]]

    def layout(self, rows: Integers) -> tuple[Integers, NDArray[Any]]:
        """A batch's texts and its labels, as `Bert` takes them.

        Each row's texts stay together, so that equal runs of sequences have about as many tokens.
        """
        if self.labels is not None:
            return self.pairs[rows].ravel(), self.labels[rows]
        sizes = self._sizes[rows]
        places = tokens_of(self._ends[rows], sizes)
        texts, roles = self.members[places], places - np.repeat(self._ends[rows] - sizes, sizes)
        if len(negatives := np.flatnonzero(roles > 1)):  # one that the batch already has is left out
            kept, names = roles < 2, self.names[texts]
            firsts = negatives[np.unique(names[negatives], return_index=True)[1]]
            kept[firsts] = ~np.isin(names[firsts], names[kept])
            texts, roles = texts[kept], roles[kept]
        return texts, np.where(roles == 0, np.arange(1, len(texts) + 1), UNSCORED)

    def batch(self, rows: Integers, seed: Sequence[int]) -> Batch:
        texts, labels = self.layout(rows)
        return self.texts.batch(texts, seed)._replace(labels=labels)

    def room(self, sequences: int) -> Room:
        """For so many rows, or any as many of their texts."""
        count = int(np.sort(self._sizes)[-sequences:].sum())
        longest = np.sort(self.texts.lengths[self.members])[-count:]
        return Room(count, int(longest[-1]), count, int(longest.sum()))

    def dealt(self, order: Iterable[int], batch_size: int) -> list[list[int]]:
        """Batches of rows. Without scores, a row goes after those that hold either text of its pair."""
        if self.labels is not None:
            rows = list(order)
            return [rows[start : start + batch_size] for start in range(0, len(rows), batch_size)]
        anchors, positives = self.names[self.pairs].T.tolist()
        free_from, first_open = [0] * len(self.names), 0
        batches: list[list[int]] = []
        for row in order:
            anchor, positive = anchors[row], positives[row]
            place = max(first_open, free_from[anchor], free_from[positive])
            while place < len(batches) and len(batches[place]) == batch_size:
                first_open += place == first_open
                place += 1
            if place == len(batches):
                batches.append([])
            batches[place].append(row)
            free_from[anchor] = free_from[positive] = place + 1
        _close_up(batches, batch_size, lambda row: (anchors[row], positives[row]))
        return batches


def _close_up(batches: list[list[int]], batch_size: int, texts_of: Callable[[int], tuple[int, int]]) -> None:
    """Empty the last batches into the first short one, for as long as that can be done.

    A row that may not stand there takes the place of one that may, in an earlier batch.
    """

    @functools.cache
    def texts_in(batch: int) -> set[int]:
        return {text for row in batches[batch] for text in texts_of(row)}

    def fits(row: int, batch: int) -> bool:
        return texts_in(batch).isdisjoint(texts_of(row))

    def put(row: int, batch: int) -> None:
        texts_in(batch).update(texts_of(row))
        batches[batch].append(row)

    for short in range(len(batches)):
        while short < len(batches) - 1 and len(batches[short]) < batch_size:
            if not fits(row := batches[-1][-1], short):
                hosts = (batch for batch in range(short) if fits(row, batch))
                trades = ((host, other) for host in hosts for other in batches[host] if fits(other, short))
                if (trade := next(trades, None)) is None:
                    return
                host, other = trade
                texts_in(host).difference_update(texts_of(other))
                batches[host].remove(other)
                put(row, host)
                row = other
            put(row, short)
            batches[-1].pop()
            if not batches[-1]:
                batches.pop()


class DistinctBatches(Batches):
    """A text that very many rows share leaves short batches at the end, so epochs may differ in length."""

    def __init__(self, data: TextGroups, batch_size: int, seed: int) -> None:
        super().__init__(data, batch_size, seed)
        self._groups, self._starts = data, [0]  # the first step of each epoch, as far as they are known
        self._rows: list[list[int]] = []
        self.per_epoch = len(self._of_epoch(0))

    def _of_epoch(self, epoch: int) -> list[list[int]]:
        if epoch != self._epoch:
            order = np.random.default_rng([self._seed, ORDER, epoch]).permutation(len(self.data))
            self._epoch, self._rows = epoch, self._groups.dealt(order.tolist(), self._batch_size)
        return self._rows

    def _count(self, epochs: float, steps: float) -> None:
        while len(self._starts) <= epochs and self._starts[-1] < steps:
            self._starts.append(self._starts[-1] + len(self._of_epoch(len(self._starts) - 1)))

    def steps(self, epochs: float, most: float) -> int:
        if epochs == math.inf:
            return int(most)
        self._count(epochs, most)
        return int(min(self._starts[min(int(epochs), len(self._starts) - 1)], most))

    def epochs(self, steps: int) -> float:
        self._count(math.inf, steps)
        return float(np.interp(steps, self._starts, range(len(self._starts))))

    def at(self, step: int) -> Batch:
        self._count(math.inf, step + 1)
        epoch = bisect.bisect(self._starts, step) - 1
        return self.data.batch(np.array(self._of_epoch(epoch)[step - self._starts[epoch]]), ())
