"""The steps that heads are made of. Each maps rows to rows, forward and backward.

A step with weights has a name, and they are `head.<name>_w` and `head.<name>_b`.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from rawkernels._dtypes import DType, wide
from rawkernels._operations import Operations
from rawkernels._records import Activation, Array, Feature
from rawkernels._rounding import round_up

from .._core.layout import Shapes
from .._core.planner import Buffer
from .._layers.block import NormKind, linear_shapes, norm_shapes
from .._layers.weights import LayerNorm, Linear
from .embeddings import WORDS
from .frame import Frame

CLASS_ALIGNMENT = 128  # kernels see the vocabulary and the labels padded to whole tiles


class Step(ABC):
    """`width` is the number of columns of its input."""

    @property
    def features(self) -> frozenset[Feature]:
        """What it needs of a back end."""
        return frozenset()

    def shapes(self, width: int) -> Shapes:
        return {}

    def output_width(self, width: int) -> int:
        return width

    def output_type(self, dtype: DType) -> DType:
        return dtype

    def buffers(self, rows: int, dtype: DType) -> list[Buffer]:
        """Beside its output and its input's gradient."""
        return []

    def runs(self, frame: Frame) -> bool:
        return True

    @abstractmethod
    def forward(self, ops: Operations, frame: Frame, x: Array, y: Array) -> None: ...

    @abstractmethod
    def backward(
        self, ops: Operations, frame: Frame, x: Array, dy: Array, dx: Array, accumulate: bool
    ) -> None:
        """It may overwrite `dy`."""


@dataclass(frozen=True)
class Drop(Step):
    probability: float
    site: int  # from 1, and another for each in a head

    def runs(self, frame: Frame) -> bool:
        return frame.dropout(self.probability, self.site) is not None

    def forward(self, ops: Operations, frame: Frame, x: Array, y: Array) -> None:
        ops.add_norm(x, dropout=frame.dropout(self.probability, self.site), total=y)

    def backward(
        self, ops: Operations, frame: Frame, x: Array, dy: Array, dx: Array, accumulate: bool
    ) -> None:
        ops.add_norm_backward(dy, dropout=frame.dropout(self.probability, self.site), dx=dx)


@dataclass(frozen=True)
class Dense(Step):
    size: int
    activation: Activation
    name: str = "dense"
    biased: bool = True

    @property
    def features(self) -> frozenset[Feature]:
        needs: dict[Feature, bool] = {"no_bias": not self.biased, "silu": self.activation == "silu"}
        return frozenset(filter(needs.get, needs))

    def shapes(self, width: int) -> Shapes:
        return linear_shapes(f"head.{self.name}_", width, self.size, self.biased)

    def output_width(self, width: int) -> int:
        return self.size

    def buffers(self, rows: int, dtype: DType) -> list[Buffer]:
        return [Buffer(f"head.{self.name}_preactivation", (rows, self.size), dtype)]

    def _parts(self, frame: Frame) -> tuple[Linear, Array]:
        return frame.tensors.linear(f"head.{self.name}_"), frame.buffers[f"head.{self.name}_preactivation"]

    def forward(self, ops: Operations, frame: Frame, x: Array, y: Array) -> None:
        linear, preactivation = self._parts(frame)
        linear.forward_activation(ops, x, self.activation, preactivation, y)

    def backward(
        self, ops: Operations, frame: Frame, x: Array, dy: Array, dx: Array, accumulate: bool
    ) -> None:
        linear, preactivation = self._parts(frame)
        ops.activation_backward(dy, preactivation, self.activation, dy, linear.dbias, accumulate)
        linear.grad_weight(ops, dy, x, accumulate)
        linear.grad_input(ops, dy, dx)


@dataclass(frozen=True)
class Projection(Step):
    """A linear layer with no activation."""

    size: int
    name: str
    biased: bool = True

    def shapes(self, width: int) -> Shapes:
        return linear_shapes(f"head.{self.name}_", width, self.size, self.biased)

    def output_width(self, width: int) -> int:
        return self.size

    def forward(self, ops: Operations, frame: Frame, x: Array, y: Array) -> None:
        frame.tensors.linear(f"head.{self.name}_").forward(ops, x, y)

    def backward(
        self, ops: Operations, frame: Frame, x: Array, dy: Array, dx: Array, accumulate: bool
    ) -> None:
        frame.tensors.linear(f"head.{self.name}_").backward(ops, x, dy, dx, accumulate)


@dataclass(frozen=True)
class Residual(Step):
    """branch(x) + x, where x goes through a projection called `name` if the widths differ."""

    branch: Step
    width: int
    name: str

    @property
    def features(self) -> frozenset[Feature]:
        return self.branch.features

    @property
    def _skip(self) -> Projection | None:
        size = self.output_width(self.width)
        return None if size == self.width else Projection(size, self.name, biased=False)

    def shapes(self, width: int) -> Shapes:
        return {**self.branch.shapes(width), **(self._skip.shapes(width) if self._skip else {})}

    def output_width(self, width: int) -> int:
        return self.branch.output_width(width)

    def buffers(self, rows: int, dtype: DType) -> list[Buffer]:
        return [
            *self.branch.buffers(rows, dtype),
            Buffer(f"head.{self.name}_y", (rows, self.output_width(self.width)), dtype),
            Buffer(f"head.{self.name}_dx", (rows, self.width), dtype),
        ]

    def forward(self, ops: Operations, frame: Frame, x: Array, y: Array) -> None:
        self.branch.forward(ops, frame, x, y)
        skipped = frame.buffers[f"head.{self.name}_y"] if self._skip else x
        if self._skip:
            self._skip.forward(ops, frame, x, skipped)
        ops.add_norm(y, residual=skipped, total=y)

    def backward(
        self, ops: Operations, frame: Frame, x: Array, dy: Array, dx: Array, accumulate: bool
    ) -> None:
        d_branch = frame.buffers[f"head.{self.name}_y"]
        ops.copy(dy, d_branch)  # which the branch may overwrite
        self.branch.backward(ops, frame, x, d_branch, dx, accumulate)
        d_skipped = frame.buffers[f"head.{self.name}_dx"] if self._skip else dy
        if self._skip:
            self._skip.backward(ops, frame, x, dy, d_skipped, accumulate)
        ops.add_norm(dx, residual=d_skipped, total=dx)


@dataclass(frozen=True)
class Widen(Step):
    """To float32. No step with weights may follow."""

    def output_type(self, dtype: DType) -> DType:
        return wide(dtype)

    def forward(self, ops: Operations, frame: Frame, x: Array, y: Array) -> None:
        ops.copy(x, y)

    def backward(
        self, ops: Operations, frame: Frame, x: Array, dy: Array, dx: Array, accumulate: bool
    ) -> None:
        ops.copy(dy, dx)


@dataclass(frozen=True)
class UnitLength(Step):
    def forward(self, ops: Operations, frame: Frame, x: Array, y: Array) -> None:
        ops.l2_normalize(x, y)

    def backward(
        self, ops: Operations, frame: Frame, x: Array, dy: Array, dx: Array, accumulate: bool
    ) -> None:
        ops.l2_normalize_backward(dy, x, dx)


@dataclass(frozen=True)
class Normalize(Step):
    eps: float
    name: str = "norm"
    kind: NormKind = "layer"  # as in the layers, which ask the back end for it

    def _norm(self, frame: Frame) -> LayerNorm:
        return frame.tensors.layer_norm(f"head.{self.name}_", self.eps, self.kind)

    def shapes(self, width: int) -> Shapes:
        return norm_shapes(f"head.{self.name}_", width, self.kind)

    def buffers(self, rows: int, dtype: DType) -> list[Buffer]:
        return [Buffer(f"head.{self.name}_stats", (rows, 2), wide(dtype))]

    def forward(self, ops: Operations, frame: Frame, x: Array, y: Array) -> None:
        norm = self._norm(frame).norm
        ops.add_norm(x, norm=norm, out=y, stats=frame.buffers[f"head.{self.name}_stats"])

    def backward(
        self, ops: Operations, frame: Frame, x: Array, dy: Array, dx: Array, accumulate: bool
    ) -> None:
        norm = self._norm(frame)
        norm.backward(ops, dy, x, frame.buffers[f"head.{self.name}_stats"], dtotal=dx, accumulate=accumulate)


@dataclass(frozen=True)
class Scores(Step):
    """A head's last step: a score for each of `count` classes, and then padding. Its name is "out"."""

    count: int
    tied: bool = False  # its weight is the table of words
    biased: bool = True

    WEIGHT, BIAS = "head.out_w", "head.out_b"

    def shapes(self, width: int) -> Shapes:
        own = linear_shapes("head.out_", width, self.count, self.biased)
        return {name: shape for name, shape in own.items() if not (self.tied and name == self.WEIGHT)}

    def output_width(self, width: int) -> int:
        return round_up(self.count, CLASS_ALIGNMENT)

    def _linear(self, frame: Frame) -> Linear:
        (weights, grads), weight = frame.tensors, WORDS if self.tied else self.WEIGHT
        return Linear(weights[weight], weights.get(self.BIAS), grads.get(weight), grads.get(self.BIAS))

    def forward(self, ops: Operations, frame: Frame, x: Array, y: Array) -> None:
        self._linear(frame).forward(ops, x, y)

    def backward(
        self, ops: Operations, frame: Frame, x: Array, dy: Array, dx: Array, accumulate: bool
    ) -> None:
        self._linear(frame).backward(ops, x, dy, dx, accumulate)
