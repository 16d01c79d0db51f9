"""A `Bert` that only computes forward."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from numpy.typing import NDArray

from rawkernels._dtypes import wide
from rawkernels._rounding import round_up

from .._api.bert import Bert
from .._core.guards import exclusive
from .._core.parameters import Weights
from .._network.batch import Batch, Goal, Integers, Rows, Shape
from .._network.passes import Pass
from .._network.runner import Runner

_MOST_RECORDED_TOKENS = 8192  # in larger batches launches cost little, and a shape seldom comes again
#: Hidden values in a batch: enough to repay a GPU's launches, and few enough to stay near a CPU's caches.
_GPU_BATCH, _CPU_BATCH = 3 << 23, 1 << 21
_FEW_TOKENS = 64  # up to here, reading the weights takes much of a CPU's time
_LEAST_TOKENS, _MOST_TOKENS = 1 << 8, 1 << 16

T = TypeVar("T")


class _CpuRunner(Runner):
    """Fills batches up by less, since a CPU pays in full for each token and little for a new shape."""

    def _shape(
        self, goal: Goal, tokens: int, sequences: int, longest: int, rows: int, training: bool
    ) -> Shape:
        shape = super()._shape(goal, tokens, sequences, longest, rows, training)
        if tokens <= _FEW_TOKENS:
            return shape
        return shape._replace(tokens=round_up(tokens, max(8, (1 << tokens.bit_length()) // 256)))


class ServedBert(Bert):
    """It holds each weight once, in the type that it computes in, and replays small batches as graphs."""

    _PARAMETERS = Weights
    _has_run = False

    @property
    def _is_on_cpu(self) -> bool:
        return self.backend.name == "numpy" or "cpu" in self.backend.spec

    def _connect(self) -> None:
        super()._connect()
        if self._is_on_cpu:
            self._runner = _CpuRunner(self._network)

    @functools.cached_property
    def batch_tokens(self) -> int:
        return min((_CPU_BATCH if self._is_on_cpu else _GPU_BATCH) // self.config.hidden_size, _MOST_TOKENS)

    def within_memory(self, work: Callable[[int], T]) -> T:
        """Call `work` with the tokens in a batch, halving them while memory runs out.

        Only a size that worked is kept, so a text that can never fit does not slow later calls.
        """
        tokens = self.batch_tokens
        while True:
            try:
                result = work(tokens)
            except MemoryError:
                tokens //= 2
                if tokens < _LEAST_TOKENS:
                    raise
            else:
                self.batch_tokens = min(self.batch_tokens, tokens)
                return result

    @property
    def per_token(self) -> bool:
        return self._network.architecture.head.readout.per_token

    def _run(self, goal: Goal, batch: Batch, rows: Rows, dropping: bool) -> Pass:
        work, graphs = self._load(goal, batch, rows, dropping)
        recordings = graphs.setdefault(self, {})
        if dropping in recordings:
            recordings[dropping]()
            return work
        if not self._has_run:
            self._has_run = True
            self.backend.compile_ahead(functools.partial(work.forward, dropping))
        work.forward(dropping)
        if work.shape.tokens <= _MOST_RECORDED_TOKENS:  # captured only if the shape does come again
            recordings[dropping] = self.backend.record(functools.partial(work.forward, dropping))
        return work

    @exclusive
    def queue(
        self, ids: Integers, types: Integers | None, lengths: Integers, prompt_length: int | None
    ) -> Callable[[], NDArray[Any]]:
        """Start on a batch. The function waits for its `logits`, and gives them on the host."""
        head, batch = self._network.architecture.head, self._pack(ids, None, types, lengths, prompt_length)
        rows = Rows(head.readout.tokens(batch))
        download = self.backend.download(
            self._run("outputs", batch, rows, False).outputs(False)[: len(rows.tokens)]
        )
        return lambda: download()[:, : head.columns].astype(wide(self.dtype), copy=False)
