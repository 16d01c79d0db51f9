"""Running a model over a data set without training. Each rank takes a share of every batch."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._api.bert import Bert
from .._core.progress import progress_bar
from .._data.batches import UNSCORED, Batch, Dataset, in_order, joined

#: The tokens that a shorter sequence counts for in a group, since each sequence takes memory too.
LEAST_TOKENS = 4


class Share(NamedTuple):
    """A rank's share of each batch, which it runs in `parts` one after another."""

    parts: int = 1
    rank: int = 0
    ranks: int = 1
    gather: Callable[[Any], list[Any]] = lambda value: [value]  # every rank's value

    def of(self, batch: Batch) -> list[Batch]:
        return [batch.part(self.rank * self.parts + i, self.ranks * self.parts) for i in range(self.parts)]


class Evaluator:
    """Every rank gets the whole result. The model must be in evaluation mode."""

    def __init__(
        self, bert: Bert, batch_size: int, share: Share | None = None, tokens: int = 0, progress: bool = False
    ) -> None:
        """Where the result does not depend on the batches, they run together up to so many `tokens`."""
        self._tokens, self._progress = tokens, progress
        self._bert, self.batch_size, self._share = bert, batch_size, share or Share()

    def _own_parts(self, data: Dataset) -> Iterator[tuple[int, Batch]]:
        for number, batch in enumerate(in_order(data, self.batch_size)):
            yield from ((number, part) for part in self._share.of(batch) if len(part.lengths))

    def groups(self, data: Dataset) -> Iterator[tuple[Batch, list[int]]]:
        """This rank's parts, joined up to the most tokens. With each, the batch of every row of outputs."""
        group: list[Batch] = []
        numbers: list[int] = []
        tokens = 0
        for number, part in self._own_parts(data):
            size = max(len(part.ids), LEAST_TOKENS * len(part.lengths))
            if group and tokens + size > self._tokens:
                yield joined(group), numbers
                group, numbers, tokens = [], [], 0
            group.append(part)
            numbers += [number] * (part.scored if part.by_token else len(part.lengths))
            tokens += size
        if group:
            yield joined(group), numbers

    def outputs(self, data: Dataset) -> NDArray[Any]:
        """The head's, in order: for each sequence, or for each token that has a label."""
        bert, own = self._bert, []
        with progress_bar(self._progress, len(data), "sequences") as advance:
            for group, numbers in self.groups(data):
                with np.errstate(all="ignore"):  # the caller reports what is not finite
                    logits = bert.logits(
                        group.ids,
                        lengths=group.lengths,
                        token_type_ids=group.types,
                        prompt_lengths=group.prompt_lengths,
                    )
                rows = bert.backend.to_numpy(logits)
                own.append((numbers, rows[group.labels != UNSCORED] if group.by_token else rows))
                advance(len(group.lengths))
        everyones = [block for blocks in self._share.gather(own) for block in blocks]
        batch_numbers, outputs = map(np.concatenate, zip(*everyones, strict=True))
        ordered: NDArray[Any] = outputs[batch_numbers.argsort(kind="stable")]
        return ordered

    def mean_loss(self, data: Dataset) -> float:
        """Over the tokens that have a label, for a head whose outputs are too wide to fetch."""
        total, scored = 0.0, 0
        with progress_bar(self._progress, len(data), "sequences") as advance:
            for _, part in self._own_parts(data):
                if part.scored:
                    loss = self._bert.evaluate(
                        part.ids, None, part.labels, lengths=part.lengths, loss_weight=1.0
                    )
                    total, scored = total + float(loss), scored + part.scored
                advance(len(part.lengths))
        total, scored = np.sum(self._share.gather((total, scored)), axis=0)
        return float(total / max(scored, 1))
