"""A whole training step as one upload and one graph."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rawkernels._checks import as_flag, check_hook
from rawkernels._records import Array

from .._core.guards import Turns, exclusive
from .._network.passes import Pass
from .._optim.optimizers import Optimizer
from .._optim.settings import Settings
from .bert import Bert

Work = Callable[[], None]


class _Recording(NamedTuple):
    settings: Settings | None  # the optimizer's when it was made; None without an update
    calls: list[Callable[[], object]]  # graphs, and the hooks between them


def _run_all(works: Sequence[Work]) -> None:
    for work in works:
        work()


class TrainStep:
    """`forward`, `backward` and `optimizer.step`, with the same bits, recorded once for each shape.

    Batches are rounded up to a few shapes. A warm step allocates nothing and waits for nothing.

    For data parallelism, `on_gradients` gets each slice of the flat gradient once the work that
    finishes it is queued, and `before_update` is called last. Both run on the host in each updating
    step, which is then cut into one graph for each slice.
    """

    def __init__(
        self,
        bert: Bert,
        optimizer: Optimizer,
        on_gradients: Callable[[Array], object] | None = None,
        before_update: Callable[[], object] | None = None,
    ) -> None:
        if not isinstance(bert, Bert):
            raise TypeError(f"bert: got a {type(bert).__name__}, expected a Bert")
        if bert.head is None:
            raise ValueError("bert: got a model without a head, expected a head such as 'classify'")
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"optimizer: got a {type(optimizer).__name__}, expected our Adam or Lamb")
        if optimizer.params is not bert.params:
            raise ValueError("optimizer: got one for other parameters, expected one made from bert.params")
        check_hook("on_gradients", on_gradients)
        check_hook("before_update", before_update)
        self._bert, self._optimizer = bert, optimizer
        self._on_gradients, self._before_update = on_gradients, before_update
        self._accumulating_for: int | None = None  # the step whose gradients are partly summed
        self.graphs = 0  # how many times a step has been recorded

    def __repr__(self) -> str:
        return f"TrainStep({self._bert!r}, {self._optimizer!r}, graphs={self.graphs})"

    @property
    def _turns(self) -> Turns:
        return self._bert.params.turns

    @exclusive
    def __call__(
        self,
        input_ids: object,
        attention_mask: object = None,
        labels: object = None,
        *,
        token_type_ids: object = None,
        lengths: object = None,
        loss_weight: float | None = None,
        update: bool = True,
    ) -> Array:
        """The loss, as in `Bert.forward`. Without `update`, the next call adds to these gradients."""
        bert, optimizer, dropping = self._bert, self._optimizer, self._bert.training
        batch = bert._pack(input_ids, attention_mask, token_type_ids, lengths)
        rows = bert._network.scored_rows(batch, labels, loss_weight)
        bert._network.check_trains("TrainStep")
        update, accumulate = as_flag("update", update), self._accumulating_for == optimizer.steps
        settings = optimizer.prepare() if update else None
        bound = bert._load("gradients", batch, rows, dropping)

        recordings, kind = bound.graphs.setdefault(self, {}), (dropping, accumulate, update)
        recording = recordings.get(kind)
        if recording is None or recording.settings != settings:
            recording = recordings[kind] = self._record(bound.work, dropping, accumulate, settings)
        self._accumulating_for = None  # if a hook raises, the sum is lost and the next call starts afresh
        for call in recording.calls:
            call()
        optimizer.steps += update
        self._accumulating_for = None if update else optimizer.steps
        return bert._runner.keep_loss(bound.work)

    def _record(self, work: Pass, dropping: bool, accumulate: bool, settings: Settings | None) -> _Recording:
        calls: list[Callable[[], object]] = []
        waiting: list[Work] = [functools.partial(work.forward, dropping)]

        def cut(*hooks: Callable[[], object]) -> None:
            if waiting:
                calls.append(self._bert.backend.record(functools.partial(_run_all, tuple(waiting))))
            waiting.clear()
            calls.extend(hooks)

        for stage in work.backward_stages(dropping, accumulate):
            waiting.append(stage.run)
            if settings and self._on_gradients:
                cut(functools.partial(self._on_gradients, stage.gradients))
        if settings:
            if self._before_update:
                cut(self._before_update)
            waiting.append(functools.partial(self._optimizer.queue, settings))
        cut()
        self.graphs += 1
        return _Recording(settings, calls)
