"""What attention learns of positions, where the embeddings do not carry it all.

Each kind gives the layers a field of `Tokens`. Its weights count as the embeddings', since all layers share
them: their gradient is complete only after the first layer's backward pass.
"""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from rawkernels._backend import Backend
from rawkernels._dtypes import FLOAT32, DType, wide
from rawkernels._operations import Operations
from rawkernels._records import Array, Extent, Rotary

from .._core.layout import Shapes
from .._core.planner import BYTE, Buffer
from .._layers.block import norm_shapes
from .._layers.context import DistanceBias, RelativeTable, Tokens
from .._layers.stack import EMBED, EMBED_BACKWARD
from .batch import Batch, Integers, Shape
from .frame import Frame, HostInputs, Input

TABLE, _NORM = "embeddings.relative", "embeddings.relative_norm_"


class Positions:
    """As it stands, it tells attention nothing."""

    @property
    def shapes(self) -> Shapes:
        return {}

    def inputs(self, shape: Shape) -> list[Input]:
        return []

    def write(self, inputs: HostInputs, batch: Batch) -> None:
        pass

    def buffers(self, backend: Backend, shape: Shape, dtype: DType, trained: bool) -> list[Buffer]:
        return []

    def share(self, tokens: Tokens, buffers: Mapping[str, Array]) -> Tokens:
        return tokens

    def forward(self, frame: Frame) -> None:
        pass

    def backward(self, frame: Frame, accumulate: bool) -> None:
        pass


def frequencies(theta: float, head_size: int) -> NDArray[np.float32]:
    """Rounded where Transformers rounds them, since a late position multiplies any difference."""
    exponents = np.arange(0, head_size, 2, dtype=np.float32) / np.float32(head_size)
    return np.reciprocal((np.float64(np.float32(theta)) ** exponents.astype(np.float64)).astype(np.float32))


@dataclasses.dataclass(frozen=True)
class Rotations(Positions):
    thetas: tuple[float, ...]
    head_size: int

    def inputs(self, shape: Shape) -> list[Input]:
        each = (Input(f"frequencies.{theta}", (self.head_size // 2,), FLOAT32) for theta in set(self.thetas))
        return [Input("positions", (shape.tokens,)), *each]

    def write(self, inputs: HostInputs, batch: Batch) -> None:
        inputs["positions"][: len(batch.ids)] = batch.positions
        for theta in self.thetas:
            inputs[f"frequencies.{theta}"][:] = frequencies(theta, self.head_size)

    def share(self, tokens: Tokens, buffers: Mapping[str, Array]) -> Tokens:
        positions = buffers["positions"]
        return tokens._replace(
            rotary={t: Rotary(positions, buffers[f"frequencies.{t}"]) for t in self.thetas}
        )


@dataclasses.dataclass(frozen=True)
class _Bucketed(Positions, ABC):
    """A learned table, in which far distances share a row."""

    rows: int
    columns: int

    @abstractmethod
    def row_of(self, distances: Integers) -> Integers:
        """For each of a query's position less a key's."""

    def inputs(self, shape: Shape) -> list[Input]:
        return [Input(name, (2 * shape.max_length,)) for name in ("row_of_distance", "distance_order")]

    def write(self, inputs: HostInputs, batch: Batch) -> None:
        rows = inputs["row_of_distance"]
        rows[:] = self.row_of(np.arange(len(rows)) - len(rows) // 2)
        inputs["distance_order"][:] = rows.argsort(kind="stable")

    def _scratch(self, backend: Backend, rows: int, dtype: DType) -> Buffer:
        size = backend.scratch_size(Extent(rows, 1, 1, self.columns, 1, 1, dtype))
        return Buffer("relative.scratch", (size,), BYTE, EMBED_BACKWARD, EMBED_BACKWARD)

    def _add_to_table(
        self, ops: Operations, frame: Frame, gradient: Array, rows: Array, order: Array, accumulate: bool
    ) -> None:
        if (dtable := frame.tensors.grads.get(TABLE)) is not None:
            if not accumulate:
                ops.zero(dtable)
            ops.embed_grad_tables(gradient, rows.reshape(1, -1), order.reshape(1, -1), [dtable])


@dataclasses.dataclass(frozen=True)
class BucketBias(_Bucketed):
    """MPNet's: a bias for each head, in 16 buckets to either side."""

    def row_of(self, distances: Integers) -> Integers:
        starts = [*range(1, 9), 12, 16, 23, 32, 46, 64, 91]
        return 16 * (distances < 0) + np.searchsorted(starts, np.abs(distances), side="right")

    @property
    def shapes(self) -> Shapes:
        return {TABLE: (self.rows, self.columns)}

    def buffers(self, backend: Backend, shape: Shape, dtype: DType, trained: bool) -> list[Buffer]:
        by_distance = 2 * shape.max_length, self.columns
        buffers = [Buffer("relative.bias", by_distance, dtype, EMBED, EMBED_BACKWARD)]
        if shape.for_backward:
            buffers.append(Buffer("relative.d_bias", by_distance, wide(dtype), EMBED, EMBED_BACKWARD))
        return buffers + [self._scratch(backend, by_distance[0], wide(dtype))] * trained

    def share(self, tokens: Tokens, buffers: Mapping[str, Array]) -> Tokens:
        bias = DistanceBias(buffers["relative.bias"], buffers.get("relative.d_bias"))
        return tokens._replace(distance_bias=bias)

    def forward(self, frame: Frame) -> None:
        b = frame.buffers
        with frame.params.backend.operations() as ops:
            ops.take_rows(frame.tensors.weights[TABLE], b["row_of_distance"], b["relative.bias"])
            if "relative.d_bias" in b:
                ops.zero(b["relative.d_bias"])

    def backward(self, frame: Frame, accumulate: bool) -> None:
        b = frame.buffers
        with frame.params.backend.operations(b["relative.scratch"]) as ops:
            rows = b["row_of_distance"], b["distance_order"]
            self._add_to_table(ops, frame, b["relative.d_bias"], *rows, accumulate)


@dataclasses.dataclass(frozen=True)
class NormedTable(_Bucketed):
    """DeBERTa's: a row for each of the nearest distances, and then buckets that grow up to `reach`."""

    eps: float
    reach: int | None  # None for no buckets

    def row_of(self, distances: Integers) -> Integers:
        half, near = self.rows // 2, self.rows // 4
        if self.reach is not None:
            # In float32, so that a distance at a bucket's edge falls as in Transformers.
            size = np.maximum(np.abs(distances), near).astype(np.float32)
            growth = np.log(size / near) / np.log(np.float32((self.reach - 1) / near))
            far = np.sign(distances) * (near + np.ceil(growth * (near - 1)).astype(int))
            distances = np.where(size > near, far, distances)
        rows: Integers = np.clip(distances + half, 0, self.rows - 1)
        return rows

    @property
    def shapes(self) -> Shapes:
        return {TABLE: (self.rows, self.columns), **norm_shapes(_NORM, self.columns, "layer")}

    def inputs(self, shape: Shape) -> list[Input]:
        return [*super().inputs(shape), Input("each_row", (self.rows,))]

    def write(self, inputs: HostInputs, batch: Batch) -> None:
        super().write(inputs, batch)
        inputs["each_row"][:] = np.arange(self.rows)

    def buffers(self, backend: Backend, shape: Shape, dtype: DType, trained: bool) -> list[Buffer]:
        table, whole, last = (self.rows, self.columns), (EMBED, EMBED_BACKWARD), (EMBED_BACKWARD,) * 2
        buffers = [Buffer("relative.normed", table, dtype, *whole)]
        if trained:
            buffers += [
                Buffer("relative.stats", (self.rows, 2), wide(dtype), *whole),
                Buffer("relative.sums", table, wide(dtype), *whole),
                Buffer("relative.d_normed", table, dtype, *last),
                Buffer("relative.d_table", table, dtype, *last),
                self._scratch(backend, self.rows, dtype),
            ]
        return buffers

    def share(self, tokens: Tokens, buffers: Mapping[str, Array]) -> Tokens:
        rows = buffers["row_of_distance"], buffers["distance_order"]
        table = RelativeTable(buffers["relative.normed"], *rows, buffers.get("relative.sums"))
        return tokens._replace(relative=table)

    def forward(self, frame: Frame) -> None:
        b, norm = frame.buffers, frame.tensors.layer_norm(_NORM, self.eps).norm
        table = frame.tensors.weights[TABLE]
        with frame.params.backend.operations() as ops:
            ops.add_norm(table, norm=norm, out=b["relative.normed"], stats=b.get("relative.stats"))
            if "relative.sums" in b:
                ops.zero(b["relative.sums"])

    def backward(self, frame: Frame, accumulate: bool) -> None:
        b, norm = frame.buffers, frame.tensors.layer_norm(_NORM, self.eps)
        d_normed, d_table, rows = b["relative.d_normed"], b["relative.d_table"], b["each_row"]
        with frame.params.backend.operations(b["relative.scratch"]) as ops:
            ops.copy(b["relative.sums"], d_normed)
            table = frame.tensors.weights[TABLE]
            norm.backward(ops, d_normed, table, b["relative.stats"], dtotal=d_table, accumulate=accumulate)
            self._add_to_table(ops, frame, d_table, rows, rows, accumulate)
