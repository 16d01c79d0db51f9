"""A head: hidden states to outputs, and back. It does not know its loss.

Its readout writes `head.0`, and step i writes `head.<i>`. The outputs' gradient takes their place.
"""

import itertools
from typing import NamedTuple

from rawkernels._backend import Backend
from rawkernels._dtypes import DType
from rawkernels._operations import Operations
from rawkernels._records import Array, Extent

from .._core.layout import Shapes
from .._core.planner import BYTE, Buffer
from .._layers.stack import HEAD
from .batch import Batch, Shape
from .frame import Frame
from .readouts import Readout
from .steps import Scores, Step


class Head(NamedTuple):
    hidden: int
    readout: Readout
    steps: tuple[Step, ...] = ()
    idle: tuple[Step, ...] = ()  # never run: their weights are only kept, to be saved again
    token_steps: tuple[Step, ...] = ()  # before the readout. They always run, and keep the width
    kept: int | None = None  # only so many of the last step's columns are outputs

    @property
    def widths(self) -> list[int]:
        """Of each step's input, and of the output."""
        first = self.readout.output_width(self.hidden)
        return list(itertools.accumulate(self.steps, lambda n, step: step.output_width(n), initial=first))

    def _types(self, dtype: DType) -> list[DType]:
        first = self.readout.output_type(dtype)
        return list(itertools.accumulate(self.steps, lambda t, step: step.output_type(t), initial=first))

    @property
    def scores(self) -> Scores | None:
        return self.steps[-1] if self.steps and isinstance(self.steps[-1], Scores) else None

    @property
    def columns(self) -> int:
        """Of the outputs, without padding."""
        whole = self.scores.count if self.scores else self.widths[-1]
        return min(whole, self.kept or whole)

    @property
    def idle_shapes(self) -> Shapes:
        return {name: shape for step in self.idle for name, shape in step.shapes(self.hidden).items()}

    @property
    def shapes(self) -> Shapes:
        own = [step.shapes(self.hidden) for step in self.token_steps]
        own += [step.shapes(width) for step, width in zip(self.steps, self.widths, strict=False)]
        return {name: shape for shapes in (*own, self.idle_shapes) for name, shape in shapes.items()}

    def leading_shape(self, batch: Batch) -> tuple[int, ...]:
        """Of the outputs that a user sees, before their columns."""
        return batch.given_shape if self.readout.per_token else (batch.sequences,)

    def buffers(self, backend: Backend, shape: Shape, dtype: DType) -> list[Buffer]:
        widths, types, rows = self.widths, self._types(dtype), shape.rows
        most_rows = max(rows, shape.tokens) if self.token_steps else rows
        extent = Extent(most_rows, 1, 1, max(widths[:-1], default=self.hidden), 1, widths[-1], dtype)
        buffers = [Buffer("head.scratch", (backend.scratch_size(extent),), BYTE)]
        buffers += [Buffer(f"head.{i}", (rows, width), types[i]) for i, width in enumerate(widths)]
        buffers += [buffer for step in self.steps for buffer in step.buffers(rows, dtype)]
        buffers += self.readout.buffers(shape, self.hidden, dtype)
        for i, step in enumerate(self.token_steps, 1):
            names = [f"head.tokens{i}", *[f"head.d_tokens{i}"] * shape.for_backward]
            buffers += [Buffer(name, (shape.tokens, self.hidden), dtype) for name in names]
            buffers += step.buffers(shape.tokens, dtype)
        if shape.for_backward:
            buffers += [Buffer("head.d_tokens0", (shape.tokens, self.hidden), dtype)] * bool(self.token_steps)
            buffers += [Buffer(f"head.d{i}", (rows, width), types[i]) for i, width in enumerate(widths[:-1])]
        return [buffer._replace(first=HEAD, last=HEAD) for buffer in buffers]

    def _path(self, frame: Frame) -> list[int]:
        """The numbers of the buffers that the rows go through. A dropout that is off is passed over."""
        return [0, *(i for i, step in enumerate(self.steps, 1) if step.runs(frame))]

    def outputs(self, frame: Frame) -> Array:
        """[rows, columns and their padding]"""
        return frame.buffers[f"head.{self._path(frame)[-1]}"]

    def forward(self, ops: Operations, frame: Frame, y: Array) -> None:
        b = frame.buffers
        for i, step in enumerate(self.token_steps, 1):
            step.forward(ops, frame, y, b[f"head.tokens{i}"])
            y = b[f"head.tokens{i}"]
        self.readout.forward(ops, frame, y, b["head.0"])
        for source, target in itertools.pairwise(self._path(frame)):
            self.steps[target - 1].forward(ops, frame, b[f"head.{source}"], b[f"head.{target}"])

    def backward(self, ops: Operations, frame: Frame, dy: Array | None, accumulate: bool) -> None:
        """From the gradient in `outputs` to the weights', and to the hidden states' `dy` if it is wanted."""
        b, gradient = frame.buffers, self.outputs(frame)
        for source, target in reversed(list(itertools.pairwise(self._path(frame)))):
            x, dx = b[f"head.{source}"], b[f"head.d{source}"]
            self.steps[target - 1].backward(ops, frame, x, gradient, dx, accumulate)
            gradient = dx
        numbers = range(1, len(self.token_steps) + 1)
        xs = [b["y"], *(b[f"head.tokens{i}"] for i in numbers)]
        dxs = [b.get("head.d_tokens0") if dy is None else dy, *(b[f"head.d_tokens{i}"] for i in numbers)]
        if dxs[-1] is not None:
            self.readout.backward(ops, frame, gradient, dxs[-1])
        for i in reversed(numbers):
            self.token_steps[i - 1].backward(ops, frame, xs[i - 1], dxs[i], dxs[i - 1], accumulate)
