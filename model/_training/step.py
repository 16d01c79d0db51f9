"""One step of a run: this rank's share of a batch, in parts, and then the update."""

from typing import Any

from rawkernels._records import Array

from .._api.train_step import Ranks, TrainStep
from .._data.batches import Batch
from .job import Job
from .team import Team


class Step:
    def __init__(self, job: Job, team: Team) -> None:
        self._bert, self._share = job.bert, job.share(team)
        summing = team.gradient_sum(job.bert.backend)
        hooks: dict[str, Any] = (
            {"on_gradients": summing.reduce, "before_update": summing.wait} if summing else {}
        )
        self._train = TrainStep(job.bert, job.optimizer, **hooks)
        loss = job.bert._network.loss
        assert loss is not None
        self._loss = loss
        if summing and loss.gathers:
            self._train._ranks = Ranks(team.rank, team.size, summing)

    def __call__(self, batch: Batch) -> list[Array]:
        """The losses whose sum, over all ranks, is the batch's mean loss. The host does not wait for them."""
        if self._loss.gathers:
            return self._whole(batch)
        parts = self._share.of(batch)
        weight = None if parts[0] is batch else self._weight_of_mean(batch)
        return [
            self._train(
                part.ids,
                None,
                part.labels,
                lengths=part.lengths,
                token_type_ids=part.types,
                loss_weight=weight,
                update=part is parts[-1],
            )
            for part in parts
        ]

    def read(self, steps: list[list[Array]]) -> list[float]:
        """This rank's share of the loss of each of several steps."""
        values = iter(self._bert._runner.read_losses([loss for parts in steps for loss in parts]))
        return [sum(next(values) for _ in parts) for parts in steps]

    def _whole(self, batch: Batch) -> list[Array]:
        """Every rank computes the same loss, so the leader's alone counts."""
        loss = self._train(
            batch.ids,
            None,
            batch.labels,
            lengths=batch.lengths,
            prompt_lengths=batch.prompt_lengths,
            parts=self._share.parts,
        )
        return [] if self._share.rank else [loss]

    def _weight_of_mean(self, batch: Batch) -> float:
        return 1 / (self._loss.read(self._bert.backend, batch.labels, batch.labels.shape[:1]).terms or 1)
