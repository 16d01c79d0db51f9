"""Getting a batch onto the device and its loss back, with no allocation and no wait once warm."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from rawkernels._dtypes import wide
from rawkernels._records import Array

from .._core.limits import FOR_INFERENCE, FOR_TRAINING
from .._core.workspace import Workspace
from .batch import SHORT, Batch, Goal, Integers, Rows, Shape, bucket, shape_of
from .network import Network
from .passes import Pass, PassPlan
from .whole_batch import WholeBatch, WholeBatchPlan

_LOSSES_PER_SLAB = 2**16
_MOST_HEADROOM = 32 << 20
_FOR_A_WHOLE_BATCH = "That is for comparing all of a batch's vectors; lower the batch size"


class Bound(NamedTuple):
    """A pass, and the graphs that each `TrainStep` recorded on it. Both go when the workspace moves."""

    work: Pass
    graphs: WeakKeyDictionary[Any, dict[Hashable, Any]]


def _with_headroom(size: int) -> int:
    """So that a slightly larger batch does not move the workspace."""
    return size + min(size // 2, _MOST_HEADROOM)


class Runner:
    def __init__(self, network: Network) -> None:
        self.network, self.backend = network, network.params.backend
        self.workspace: Workspace[Bound] = Workspace(self.backend)
        self._whole_batches: Workspace[WholeBatch] = Workspace(self.backend)
        self._wide = wide(network.params.dtype)
        self._new_slab()

    def change(self, network: Network) -> None:
        """To the same network with other weights frozen, which needs new plans and graphs."""
        self.network = network
        self.workspace.forget()

    def _new_slab(self) -> None:
        self._losses, self._losses_used = self.backend.empty(_LOSSES_PER_SLAB, self._wide), 0

    def _shape(
        self, goal: Goal, tokens: int, sequences: int, longest: int, rows: int, training: bool
    ) -> Shape:
        """FP8 is for training. Evaluation computes as the saved model will, and leaves the scales alone."""
        shape = shape_of(goal, tokens, sequences, longest, rows)
        if self.network.params.fp8_scales is not None and (training or shape.for_backward):
            # Attention's small tiles cannot write it.
            return shape_of(goal, tokens, sequences, max(longest, SHORT + 1), rows)._replace(fp8=True)
        return shape

    def size_for(
        self, goal: Goal, tokens: int, sequences: int, longest: int, rows: int, training: bool = False
    ) -> int:
        """Bytes for a batch of these sizes, whether or not it needs filling up."""
        counts = tokens, max(tokens - 1, 0)
        shapes = {self._shape(goal, count, sequences, longest, rows, training) for count in counts}
        if self.network.loss is not None and self.network.loss.gathers:
            shapes = {shape._replace(sides=(shape.rows, shape.rows)) for shape in shapes}
        return _with_headroom(max(PassPlan(self.network, shape).memory.size for shape in shapes))

    def reserve(self, size: int, for_backward: bool) -> None:
        self.workspace.reserve(size, FOR_TRAINING if for_backward else FOR_INFERENCE)

    def _bind(self, shape: Shape) -> Bound:
        plan = PassPlan(self.network, shape)
        if plan.memory.size > self.workspace.size:
            self.reserve(_with_headroom(plan.memory.size), shape.for_backward)
        return self.workspace.bind(
            shape, plan.memory, lambda views: Bound(Pass(plan, views), WeakKeyDictionary())
        )

    def load(
        self, goal: Goal, batch: Batch, rows: Rows, key: NDArray[np.uint32], training: bool = False
    ) -> Bound:
        """The pass that suits the batch, with its inputs and weights in place."""
        shape = self._shape(goal, len(batch.ids), batch.sequences, batch.longest, len(rows.tokens), training)
        if self.network.loss is not None and rows.targets is not None:
            shape = shape._replace(sides=self.network.loss.sides(rows.targets))
        bound = self.workspace.get(shape) or self._bind(shape)
        bound.work.upload(batch, rows, key)
        self.network.params.refresh()
        if shape.fp8:
            self.network.params.begin_fp8_pass(bound.work.round_weights)
        return bound

    def load_whole(self, rows: Rows) -> WholeBatch:
        """Room for the outputs of a batch that runs in parts, with its targets in place."""
        assert self.network.loss is not None and rows.targets is not None
        shape = Shape("gradients", 0, 0, 0, bucket(len(rows.tokens)), self.network.loss.sides(rows.targets))
        if (whole := self._whole_batches.get(shape)) is None:
            plan = WholeBatchPlan(self.network, shape)
            if plan.memory.size > self._whole_batches.size:
                self._whole_batches.reserve(_with_headroom(plan.memory.size), _FOR_A_WHOLE_BATCH)
            whole = self._whole_batches.bind(shape, plan.memory, lambda views: WholeBatch(plan, views))
        whole.upload(rows.targets, rows.weight)
        return whole

    def compile_ahead(self, goal: Goal, lengths: Integers, rows: int) -> bool:
        """For such a batch, if it fits the workspace. Returns whether any kernel is being compiled now."""
        shape = self._shape(goal, int(lengths.sum()), len(lengths), int(lengths.max(initial=0)), rows, False)
        plan = PassPlan(self.network, shape)
        if plan.memory.size > self.workspace.size:
            return False
        work, dropping = Pass(plan, plan.memory.bind(self.backend, self.workspace.memory)), shape.for_backward

        def whole() -> None:
            work.forward(dropping)
            for stage in work.backward_stages(dropping, accumulate=False) if shape.for_backward else ():
                stage.run()

        return self.backend.compile_ahead(whole)

    def keep_loss(self, buffers: Mapping[str, Array]) -> Array:
        """A copy of the buffer `loss` in a place that is never used again. Its slab lives while it does."""
        if self._losses_used == _LOSSES_PER_SLAB:
            self._new_slab()
        slot = self._losses[self._losses_used : self._losses_used + 1]
        self._losses_used += 1
        with self.backend.operations() as ops:
            ops.copy(buffers["loss"], slot)
        return slot.reshape(())

    def read_losses(self, losses: Sequence[Array]) -> list[float]:
        """Those that `keep_loss` gave. Any in the newest slab come in one copy."""
        slab = self.backend.to_numpy(self._losses[: self._losses_used])
        start = self.backend.address(self._losses)
        places = ((self.backend.address(loss) - start) // slab.itemsize for loss in losses)
        return [
            float(slab[place] if 0 <= place < len(slab) else loss)
            for place, loss in zip(places, losses, strict=True)
        ]
