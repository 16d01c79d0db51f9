"""One step of a run: this rank's share of a batch, in parts, and then the update."""

from typing import Any

from rawkernels._records import Array

from .._api.train_step import TrainStep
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

    def __call__(self, batch: Batch) -> list[Array]:
        """The losses whose sum, over all ranks, is the batch's mean loss. The host does not wait for them."""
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

    def _weight_of_mean(self, batch: Batch) -> float:
        loss = self._bert._network.loss
        assert loss is not None
        return 1 / (loss.read(self._bert.backend, batch.labels, batch.labels.shape[:1]).terms or 1)
