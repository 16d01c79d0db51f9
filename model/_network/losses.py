"""Losses: outputs and targets to a value and the outputs' gradient. They do not know their head."""

from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from rawkernels._backend import Backend
from rawkernels._checks import check_shape, host_integers
from rawkernels._dtypes import DType
from rawkernels._operations import Operations
from rawkernels._records import Array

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


class CrossEntropy(NamedTuple):
    classes: int

    def read(self, backend: Backend, labels: object, leading_shape: tuple[int, ...]) -> Targets:
        if self.classes == 1:
            raise ValueError(
                "labels: got some for a model with one class, expected two or more to choose from"
            )
        given = host_integers(backend, "labels", labels)
        check_shape("labels", given, leading_shape)
        given = given.reshape(-1)
        scored = np.flatnonzero(given != UNSCORED)
        check_range("labels", given[scored], self.classes, f", or {UNSCORED} for no score")
        return Targets(given, scored, len(scored))

    def inputs(self, rows: int, dtype: DType) -> list[Input]:
        return [Input("labels", (rows,))]

    def write(self, inputs: HostInputs, values: NDArray[Any]) -> None:
        labels = inputs["labels"]
        labels[: len(values)], labels[len(values) :] = values, -1

    def queue(self, ops: Operations, frame: Frame, outputs: Array, loss_scale: Array | None) -> None:
        b, gradient = frame.buffers, None if loss_scale is None else outputs
        ops.cross_entropy(
            outputs, b["labels"], self.classes, b["loss_weight"], b["loss"], gradient, loss_scale
        )
