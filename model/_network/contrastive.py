"""Losses that compare a batch's vectors with each other by cosine. They need all of them at once.

The rows are sorted to two sides, each filled up with zeros to one of a few sizes:

    first, second = outputs[row_of_place];  loss = Σ prefixes compare(SCALE · unit(first), unit(second))
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from rawkernels._backend import Backend
from rawkernels._checks import check_shape, host_integers
from rawkernels._dtypes import DType, wide
from rawkernels._operations import Operations
from rawkernels._records import Array, Extent

from .._core.planner import BYTE, Buffer
from .batch import UNSCORED, Integers, Shape, bucket, check_range
from .frame import HostInputs, Input
from .losses import Cells, Targets

SCALE = 20.0

Buffers = Mapping[str, Array]


@dataclass(frozen=True)
class Contrastive(ABC):
    columns: int
    prefixes: tuple[int, ...] = ()  # shorter vectors, whose losses are added

    gathers: ClassVar[bool] = True

    @abstractmethod
    def read(self, backend: Backend, labels: object, leading_shape: tuple[int, ...]) -> Targets: ...

    @abstractmethod
    def _rows_of_sides(self, values: NDArray[Any]) -> tuple[Integers, Integers]:
        """Each row is on one side."""

    @abstractmethod
    def _target_inputs(self, first: int, second: int, dtype: DType) -> list[Input]: ...

    @abstractmethod
    def _write_targets(self, inputs: HostInputs, values: NDArray[Any]) -> None: ...

    @abstractmethod
    def _compare(
        self, ops: Operations, b: Buffers, units: Array, loss: Array, d_units: Array, loss_scale: Array | None
    ) -> None:
        """`units` has one side after the other. Without a `loss_scale`, `d_units` is left alone."""

    @property
    def _widths(self) -> tuple[int, ...]:
        return self.columns, *self.prefixes

    def sides(self, values: NDArray[Any]) -> tuple[int, ...]:
        return tuple(bucket(len(rows)) for rows in self._rows_of_sides(values))

    def inputs(self, shape: Shape, dtype: DType) -> list[Input]:
        first, second = shape.sides
        places = [Input("row_of_place", (first + second,)), Input("place_of_row", (shape.rows,))]
        return places + self._target_inputs(first, second, wide(dtype))

    def buffers(self, backend: Backend, shape: Shape, width: int, dtype: DType) -> list[Buffer]:
        (first, second), dtype = shape.sides, wide(dtype)
        extent = Extent(max(first, len(self._widths)), 1, 1, width, 1, second, dtype)
        buffers = [
            Buffer("loss.scratch", (backend.scratch_size(extent),), BYTE),
            Buffer("loss.terms", (len(self._widths), 1), dtype),
        ]
        widths = {"vectors": width} | {f"units{columns}": columns for columns in self._widths}
        for name, columns in widths.items():
            buffers += [Buffer(f"loss.{d}{name}", (first + second, columns), dtype) for d in ("", "d_")]
        return buffers

    def write(self, inputs: HostInputs, values: NDArray[Any]) -> None:
        row_of_place, place_of_row = inputs["row_of_place"], inputs["place_of_row"]
        row_of_place[:], place_of_row[:] = -1, -1
        for start, rows in zip((0, len(inputs["targets"])), self._rows_of_sides(values), strict=True):
            row_of_place[start : start + len(rows)] = rows
            place_of_row[rows] = np.arange(start, start + len(rows))
        self._write_targets(inputs, values)

    def queue(self, backend: Backend, b: Buffers, outputs: Array, loss_scale: Array | None) -> None:
        vectors, d_vectors, first = b["loss.vectors"], b["loss.d_vectors"], b["targets"].shape[0]
        sides = (slice(first), SCALE), (slice(first, None), 1.0)
        with backend.operations() as ops:
            ops.take_rows(outputs, b["row_of_place"], vectors)
        for i, columns in enumerate(self._widths):
            units, d_units = b[f"loss.units{columns}"], b[f"loss.d_units{columns}"]
            term = b["loss.terms"][i : i + 1].reshape(1) if self.prefixes else b["loss"]
            with backend.operations(b["loss.scratch"]) as ops:
                for side, scale in sides:
                    ops.l2_normalize(vectors[side], units[side], scale)
                self._compare(ops, b, units, term, d_units, loss_scale)
            if loss_scale is not None:
                with backend.operations() as ops:  # `d_units` is complete only after its block
                    for side, scale in sides:
                        ops.l2_normalize_backward(d_units[side], vectors[side], d_vectors[side], scale, i > 0)
        with backend.operations(b["loss.scratch"]) as ops:
            if self.prefixes:
                ops.column_sum(b["loss.terms"], b["loss"], False)
            if loss_scale is not None:
                ops.take_rows(d_vectors, b["place_of_row"], outputs)


class Ranking(Contrastive):
    """Multiple-negatives ranking: each anchor must pick its positive from all rows that are no anchors.

    An anchor's label is the row of its positive. The other rows have `UNSCORED`.
    """

    def read(self, backend: Backend, labels: object, leading_shape: tuple[int, ...]) -> Targets:
        given = host_integers(backend, "labels", labels)
        check_shape("labels", given, leading_shape)
        anchors = np.flatnonzero(given != UNSCORED)
        positives = given[anchors]
        check_range("labels", positives, len(given), f", or {UNSCORED} for a text that is no anchor")
        if (wrong := given[positives] != UNSCORED).any():
            raise ValueError(
                f"labels: got {positives[wrong][0]}, the row of an anchor, expected that of a positive,"
                f" whose own label is {UNSCORED}"
            )
        return Targets(given, anchors, len(anchors))

    def _rows_of_sides(self, values: NDArray[Any]) -> tuple[Integers, Integers]:
        return np.flatnonzero(values != UNSCORED), np.flatnonzero(values == UNSCORED)

    def _target_inputs(self, first: int, second: int, dtype: DType) -> list[Input]:
        return [Input("targets", (first,)), Input("candidate_bias", (second,), dtype)]

    def _write_targets(self, inputs: HostInputs, values: NDArray[Any]) -> None:
        targets, positives = inputs["targets"], values[values != UNSCORED]
        targets[: len(positives)] = inputs["place_of_row"][positives] - len(targets)
        targets[len(positives) :] = -1
        inputs["candidate_bias"][len(values) - len(positives) :] = -np.inf

    def buffers(self, backend: Backend, shape: Shape, width: int, dtype: DType) -> list[Buffer]:
        logits = Buffer("loss.logits", shape.sides, wide(dtype))
        return [*super().buffers(backend, shape, width, dtype), logits]

    def _compare(
        self, ops: Operations, b: Buffers, units: Array, loss: Array, d_units: Array, loss_scale: Array | None
    ) -> None:
        logits = b["loss.logits"]
        first, second = logits.shape
        anchors, candidates = units[:first], units[first:]
        ops.linear(anchors, candidates, b["candidate_bias"], logits)
        d_logits = None if loss_scale is None else logits
        ops.cross_entropy(logits, b["targets"], second, b["loss_weight"], loss, d_logits, loss_scale)
        if d_logits is not None:
            ops.linear_grad_weight(d_logits, anchors, d_units[first:], False)
            ops.linear_grad_input(d_logits, candidates, d_units[:first])


class Cosent(Contrastive):
    """CoSENT: a pair with a higher score must have the higher cosine. Rows 2i and 2i + 1 are pair i."""

    def read(self, backend: Backend, labels: object, leading_shape: tuple[int, ...]) -> Targets:
        pairs, odd = divmod(leading_shape[0], 2)
        if odd:
            raise ValueError(f"input_ids: got {leading_shape[0]} sequences, expected two for each score")
        scores, scored, _ = Cells("squared_error", 1).read(backend, labels, (pairs,))
        # Only their order counts, and ranks keep it in float32 whatever the scores' size.
        return Targets(np.unique(scores[:, 0], return_inverse=True)[1], scored, 1)

    def _rows_of_sides(self, values: NDArray[Any]) -> tuple[Integers, Integers]:
        firsts = 2 * np.arange(len(values))
        return firsts, firsts + 1

    def _target_inputs(self, first: int, second: int, dtype: DType) -> list[Input]:
        return [Input("targets", (first,), dtype)]

    def _write_targets(self, inputs: HostInputs, values: NDArray[Any]) -> None:
        inputs["targets"][: len(values)], inputs["targets"][len(values) :] = values, np.nan

    def _compare(
        self, ops: Operations, b: Buffers, units: Array, loss: Array, d_units: Array, loss_scale: Array | None
    ) -> None:
        first = b["targets"].shape[0]
        gradients = () if loss_scale is None else (d_units[:first], d_units[first:], loss_scale)
        ops.cosent(units[:first], units[first:], b["targets"], b["loss_weight"], loss, *gradients)
