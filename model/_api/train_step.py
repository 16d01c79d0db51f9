"""A whole training step as one upload and one graph."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, Protocol

import numpy as np

from rawkernels._checks import as_flag, as_integer, check_hook
from rawkernels._records import Array

from .._core.guards import Turns, exclusive
from .._core.limits import MAX_SEQUENCES
from .._network.batch import Batch, Goal, Rows
from .._network.passes import Pass
from .._network.runner import Bound
from .._optim.optimizers import Optimizer
from .._optim.settings import Settings
from .bert import Bert

Work = Callable[[], None]


class GradientSum(Protocol):
    def reduce(self, values: Array) -> None:
        """Start to sum finished `values` over the ranks, in place."""

    def wait(self) -> None:
        """Order later work after the sums."""


class Ranks(NamedTuple):
    """They all get the same batch, and each runs its share of the sequences."""

    rank: int
    size: int
    summing: GradientSum


class _Recording(NamedTuple):
    settings: Settings | None  # the optimizer's when it was made; None without an update
    calls: list[Callable[[], object]]  # graphs, and the hooks between them


def _run_all(works: Sequence[Work], around: Callable[[], AbstractContextManager[object]]) -> None:
    with around():
        for work in works:
            work()


class TrainStep:
    """`forward`, `backward` and `optimizer.step`, with the same bits, recorded once for each shape.

    Batches are rounded up to a few shapes. A warm step allocates nothing and waits for nothing.

    For data parallelism, `on_gradients` gets each slice of the flat gradient once the work that
    finishes it is queued, and `before_update` is called last. Both run on the host in each updating
    step, which is then cut into one graph for each slice.
    """

    _ranks: Ranks | None = None  # for a loss that gathers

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
        prompt_lengths: object = None,
        parts: int = 1,
    ) -> Array:
        """The loss, as in `Bert.forward`. Without `update`, the next call adds to these gradients.

        With the "embed" head, `parts` runs the batch in so many pieces to save memory. All its vectors
        are still compared with each other.
        """
        bert = self._bert
        batch = bert._pack(input_ids, attention_mask, token_type_ids, lengths, prompt_lengths)
        rows = bert._network.scored_rows(batch, labels, loss_weight)
        bert._network.check_trains("TrainStep")
        update, parts = as_flag("update", update), as_integer("parts", parts, 1, MAX_SEQUENCES)
        if parts > 1 and bert.head != "embed":
            raise ValueError(f"parts: got {parts} for head={bert.head!r}, expected 1; see update=False")
        settings = self._optimizer.prepare() if update else None
        if parts > 1 or self._ranks:
            return self._in_parts(batch, rows, parts, settings)
        bound = bert._load("gradients", batch, rows, bert.training)
        self._finish(bound, settings)
        return bert._runner.keep_loss(bound.work.buffers)

    def _in_parts(self, batch: Batch, rows: Rows, parts: int, settings: Settings | None) -> Array:
        """Every part forward for its vectors, the loss on them all, and then each part backward.

        A part runs forward again for that, with the same dropout. Only the first need not, since it is the
        last to give its vectors.
        """
        bert, (rank, ranks, summing) = self._bert, self._ranks or (0, 1, None)
        ends = [batch.sequences * (rank * parts + i) // (ranks * parts) for i in range(parts + 1)]
        whole, first_pass, dropping = bert._runner.load_whole(rows), bert.passes, bert.training

        def forward(i: int, goal: Goal) -> Bound:
            part = batch.part(ends[i], ends[i + 1])
            bert.passes = first_pass + i * dropping
            bound = bert._load(goal, part, Rows(np.arange(part.sequences)), dropping)
            graphs = bound.graphs.setdefault(self, {})
            if dropping not in graphs:
                graphs[dropping] = bert.backend.record(functools.partial(bound.work.forward, dropping))
                self.graphs += 1
            graphs[dropping]()
            return bound

        with bert.backend.operations() as ops:
            ops.zero(whole.outputs)
        for i in reversed(range(parts)):
            bound = forward(i, "outputs" if i else "own_loss")
            if count := ends[i + 1] - ends[i]:
                with bert.backend.operations() as ops:
                    ops.copy(bound.work.outputs(dropping)[:count], whole.outputs[ends[i] : ends[i + 1]])
        if summing:  # the other ranks' rows are zero here
            summing.reduce(whole.outputs)
            summing.wait()
        whole.score()
        for i in range(parts):
            if i:
                self._accumulating_for = None  # if a part does not fit, the next call starts afresh
                bound = forward(i, "own_loss")
                self._accumulating_for = self._optimizer.steps
            outputs = bound.work.outputs(dropping)
            with bert.backend.operations() as ops:
                ops.zero(outputs)
                if count := ends[i + 1] - ends[i]:
                    ops.copy(whole.outputs[ends[i] : ends[i + 1]], outputs[:count])
            self._finish(bound, settings if i == parts - 1 else None)
        return bert._runner.keep_loss(whole.buffers)

    def _finish(self, bound: Bound, settings: Settings | None) -> None:
        """Replay what is left of a pass, and with `settings` the update."""
        optimizer, dropping, update = self._optimizer, self._bert.training, settings is not None
        accumulate = self._accumulating_for == optimizer.steps
        recordings, kind = bound.graphs.setdefault(self, {}), (dropping, accumulate, update)
        recording = recordings.get(kind)
        if recording is None or recording.settings != settings:
            recording = recordings[kind] = self._record(bound.work, dropping, accumulate, settings)
        self._accumulating_for = None  # if a hook raises, the sum is lost and the next call starts afresh
        for call in recording.calls:
            call()
        optimizer.steps += update
        self._accumulating_for = None if update else optimizer.steps

    def _record(self, work: Pass, dropping: bool, accumulate: bool, settings: Settings | None) -> _Recording:
        calls: list[Callable[[], object]] = []
        # A pass without a loss of its own has been forward already.
        waiting: list[Work] = [functools.partial(work.forward, dropping)] if work.shape.scores else []

        # A hook may change the gradients between their products and their norm.
        around: Callable[[], AbstractContextManager[object]] = nullcontext
        if settings and settings.measure and not (self._on_gradients or self._before_update):
            around = functools.partial(self._optimizer._tallying, work.network.written_once)

        def cut(*hooks: Callable[[], object]) -> None:
            if waiting:
                calls.append(self._bert.backend.record(functools.partial(_run_all, tuple(waiting), around)))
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
