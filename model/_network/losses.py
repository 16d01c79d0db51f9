"""Losses: outputs and targets to a value and the outputs' gradient. They do not know their head."""

from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from rawkernels._backend import Backend
from rawkernels._checks import check_shape, host_integers, locate
from rawkernels._dtypes import FLOATS, DType, wide
from rawkernels._operations import Operations
from rawkernels._records import Array, CellLoss

from .batch import UNSCORED, Integers, check_range
from .frame import Frame, HostInputs, Input


class Targets(NamedTuple):
    values: NDArray[Any]  # along the first axis, one for each row of the outputs
    scored: Integers  # the rows that count
    terms: float  # what their sum is divided by, for the mean


class Loss(Protocol):
    """The sum of a term for each row, times a weight. So a batch's loss is the sum of its parts'."""

    def read(self, backend: Backend, labels: object, leading_shape: tuple[int, ...]) -> Targets:
        """Check what the user gave."""

    def inputs(self, rows: int, dtype: DType) -> list[Input]: ...

    def write(self, inputs: HostInputs, values: NDArray[Any]) -> None:
        """The rows after `values` count for nothing."""

    def queue(self, ops: Operations, frame: Frame, outputs: Array, loss_scale: Array | None) -> None:
        """Write the buffer `loss`. With a `loss_scale`, replace the outputs by their scaled gradient."""


def _weights_input(weights: NDArray[Any] | None, dtype: DType) -> list[Input]:
    return [] if weights is None else [Input("class_weights", weights.shape, wide(dtype))]


class CrossEntropy(NamedTuple):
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

    def inputs(self, rows: int, dtype: DType) -> list[Input]:
        return [Input("labels", (rows,)), *_weights_input(self.class_weights, dtype)]

    def write(self, inputs: HostInputs, values: NDArray[Any]) -> None:
        labels = inputs["labels"]
        labels[: len(values)], labels[len(values) :] = values, -1
        if self.class_weights is not None:
            inputs["class_weights"][:] = self.class_weights

    def queue(self, ops: Operations, frame: Frame, outputs: Array, loss_scale: Array | None) -> None:
        b, gradient = frame.buffers, None if loss_scale is None else outputs
        results = b["loss"], gradient, loss_scale
        ops.cross_entropy(
            outputs, b["labels"], self.classes, b["loss_weight"], *results, b.get("class_weights")
        )


class Cells(NamedTuple):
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

    def inputs(self, rows: int, dtype: DType) -> list[Input]:
        return [
            Input("targets", (rows, self.classes), wide(dtype)),
            *_weights_input(self.class_weights, dtype),
        ]

    def write(self, inputs: HostInputs, values: NDArray[Any]) -> None:
        targets = inputs["targets"]
        targets[: len(values)], targets[len(values) :] = values, np.nan
        if self.class_weights is not None:
            inputs["class_weights"][:] = self.class_weights

    def queue(self, ops: Operations, frame: Frame, outputs: Array, loss_scale: Array | None) -> None:
        b, gradient = frame.buffers, None if loss_scale is None else outputs
        results = b["loss"], gradient, loss_scale
        ops.cell_loss(outputs, b["targets"], self.kind, b["loss_weight"], *results, b.get("class_weights"))
