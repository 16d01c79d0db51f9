"""Losses: outputs and targets to a value and the outputs' gradient. They do not know their head."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from rawkernels._backend import Backend
from rawkernels._checks import check_shape, host_integers, locate
from rawkernels._dtypes import FLOATS, DType, wide
from rawkernels._records import Array, CellLoss

from .._core.planner import Buffer
from .batch import UNSCORED, Integers, Shape, check_range
from .frame import HostInputs, Input


class Targets(NamedTuple):
    values: NDArray[Any]  # along the first axis, one for each row of the outputs
    scored: Integers  # the rows that count
    terms: float  # what their sum is divided by, for the mean


class Loss(Protocol):
    @property
    def gathers(self) -> bool:
        """Whether it needs the outputs of all of a batch's parts at once. If not, it sums over the parts."""

    def read(self, backend: Backend, labels: object, leading_shape: tuple[int, ...]) -> Targets:
        """Check what the user gave."""

    def sides(self, values: NDArray[Any]) -> tuple[int, ...]:
        """`Shape.sides` for these targets."""

    def inputs(self, shape: Shape, dtype: DType) -> list[Input]: ...

    def buffers(self, backend: Backend, shape: Shape, width: int, dtype: DType) -> list[Buffer]:
        """For outputs of `width` columns, with any padding."""

    def write(self, inputs: HostInputs, values: NDArray[Any]) -> None:
        """The rows after `values` count for nothing."""

    def queue(
        self, backend: Backend, b: Mapping[str, Array], outputs: Array, loss_scale: Array | None
    ) -> None:
        """Write the buffer `loss`. With a `loss_scale`, replace the outputs by their scaled gradient."""


class _Summed:
    """The sum of a term for each row, times a weight. It needs no memory but the head's scratch."""

    gathers = False

    def sides(self, values: NDArray[Any]) -> tuple[int, ...]:
        return ()

    def buffers(self, backend: Backend, shape: Shape, width: int, dtype: DType) -> list[Buffer]:
        return []


def _weights_input(weights: NDArray[Any] | None, dtype: DType) -> list[Input]:
    return [] if weights is None else [Input("class_weights", weights.shape, wide(dtype))]


@dataclass(frozen=True, eq=False)
class CrossEntropy(_Summed):
    classes: int
    class_weights: NDArray[Any] | None = None  # the mean is then a weighted one, as in PyTorch

    def read(self, backend: Backend, labels: object, leading_shape: tuple[int, ...]) -> Targets:
        if self.classes == 1:
            raise ValueError(
                "labels: got some for a model with one class, expected two or more to choose from,"
                " or head='regress' or 'rerank'"
            )
        given = host_integers(backend, "labels", labels)
        check_shape("labels", given, leading_shape)
        given = given.reshape(-1)
        scored = np.flatnonzero(given != UNSCORED)
        check_range("labels", given[scored], self.classes, f", or {UNSCORED} for no score")
        weights = self.class_weights
        return Targets(given, scored, len(scored) if weights is None else float(weights[given[scored]].sum()))

    def inputs(self, shape: Shape, dtype: DType) -> list[Input]:
        return [Input("labels", (shape.rows,)), *_weights_input(self.class_weights, dtype)]

    def write(self, inputs: HostInputs, values: NDArray[Any]) -> None:
        labels = inputs["labels"]
        labels[: len(values)], labels[len(values) :] = values, -1
        if self.class_weights is not None:
            inputs["class_weights"][:] = self.class_weights

    def queue(
        self, backend: Backend, b: Mapping[str, Array], outputs: Array, loss_scale: Array | None
    ) -> None:
        gradient = None if loss_scale is None else outputs
        results = b["loss"], gradient, loss_scale
        with backend.operations(b["head.scratch"]) as ops:
            ops.cross_entropy(
                outputs, b["labels"], self.classes, b["loss_weight"], *results, b.get("class_weights")
            )


@dataclass(frozen=True, eq=False)
class Cells(_Summed):
    """A term for each output, against a number: a share from 0 to 1, or for squared error any."""

    kind: CellLoss
    classes: int
    class_weights: NDArray[Any] | None = None  # of each class's positives, in binary cross-entropy

    def read(self, backend: Backend, labels: object, leading_shape: tuple[int, ...]) -> Targets:
        array, on_device = locate(backend, "labels", labels)
        if array.dtype not in FLOATS and array.dtype.kind not in "biu":
            raise TypeError(f"labels: got dtype {array.dtype}, expected numbers")
        flat = self.classes == 1 and array.ndim <= len(leading_shape)
        check_shape("labels", array, leading_shape if flat else (*leading_shape, self.classes))
        values = np.array(backend.to_numpy(array) if on_device else array, np.float64).reshape(
            -1, self.classes
        )
        if self.kind == "squared_error":
            wrong, expected = ~(np.abs(values) <= np.finfo(np.float32).max), "finite numbers"
        else:
            unscored = values == UNSCORED
            wrong = ~(unscored | ((values >= 0) & (values <= 1)))
            values[unscored], expected = np.nan, f"values from 0 to 1, or {UNSCORED} for no score"
        if wrong.any():
            raise ValueError(f"labels: got {values[wrong][0]}, expected {expected}")
        counted = ~np.isnan(values)
        return Targets(values, np.flatnonzero(counted.any(axis=1)), int(counted.sum()))

    def inputs(self, shape: Shape, dtype: DType) -> list[Input]:
        return [
            Input("targets", (shape.rows, self.classes), wide(dtype)),
            *_weights_input(self.class_weights, dtype),
        ]

    def write(self, inputs: HostInputs, values: NDArray[Any]) -> None:
        targets = inputs["targets"]
        targets[: len(values)], targets[len(values) :] = values, np.nan
        if self.class_weights is not None:
            inputs["class_weights"][:] = self.class_weights

    def queue(
        self, backend: Backend, b: Mapping[str, Array], outputs: Array, loss_scale: Array | None
    ) -> None:
        gradient = None if loss_scale is None else outputs
        results = b["loss"], gradient, loss_scale
        with backend.operations(b["head.scratch"]) as ops:
            ops.cell_loss(
                outputs, b["targets"], self.kind, b["loss_weight"], *results, b.get("class_weights")
            )
