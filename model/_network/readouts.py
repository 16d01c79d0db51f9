"""How a head gets its rows from the last layer's hidden states."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from rawkernels._dtypes import DType, wide
from rawkernels._operations import Operations
from rawkernels._records import Array, PoolingMode, Spans

from .._core.planner import Buffer
from .batch import Batch, Integers, Rows, Shape
from .frame import INT32, Frame, HostInputs, Input


class Readout(Protocol):
    @property
    def per_token(self) -> bool:
        """Whether there is a row for each place of `input_ids`, and not one for each sequence."""

    def output_width(self, hidden: int) -> int: ...

    def output_type(self, dtype: DType) -> DType: ...

    def tokens(self, batch: Batch) -> Integers:
        """`Rows.tokens` for all rows."""

    def inputs(self, shape: Shape) -> list[Input]: ...

    def write(self, inputs: HostInputs, batch: Batch, rows: Rows) -> None: ...

    def buffers(self, shape: Shape, hidden: int, dtype: DType) -> list[Buffer]: ...

    def forward(self, ops: Operations, frame: Frame, y: Array, out: Array) -> None: ...

    def backward(self, ops: Operations, frame: Frame, dout: Array, dy: Array) -> None: ...


@dataclass(frozen=True)
class Pick:
    """Each row is one token's: every token's, or each sequence's first."""

    per_token: bool = False

    def output_width(self, hidden: int) -> int:
        return hidden

    def output_type(self, dtype: DType) -> DType:
        return dtype

    def tokens(self, batch: Batch) -> Integers:
        return batch.each_token() if self.per_token else batch.first_tokens()

    def inputs(self, shape: Shape) -> list[Input]:
        backward = [Input("row_of_token", (shape.tokens,))] if shape.for_backward else []
        return [Input("token_of_row", (shape.rows,)), *backward]

    def write(self, inputs: HostInputs, batch: Batch, rows: Rows) -> None:
        token_of_row, used = inputs["token_of_row"], len(rows.tokens)
        token_of_row[:used], token_of_row[used:] = rows.tokens, -1
        if (row_of_token := inputs.get("row_of_token")) is not None:
            present = np.flatnonzero(rows.tokens >= 0)
            row_of_token[:] = -1
            row_of_token[rows.tokens[present]] = present

    def buffers(self, shape: Shape, hidden: int, dtype: DType) -> list[Buffer]:
        return []

    def forward(self, ops: Operations, frame: Frame, y: Array, out: Array) -> None:
        ops.take_rows(y, frame.buffers["token_of_row"][: out.shape[0]], out)

    def backward(self, ops: Operations, frame: Frame, dout: Array, dy: Array) -> None:
        ops.take_rows(dout, frame.buffers["row_of_token"], dy)


@dataclass(frozen=True)
class LastToken(Pick):
    """Each sequence's last token that is not `pad`, or its first if all are."""

    pad: int | None = None

    def tokens(self, batch: Batch) -> Integers:
        real = np.concatenate([[-1], np.flatnonzero(batch.ids != (-1 if self.pad is None else self.pad))])
        first, last = batch.first_tokens(), real[real.searchsorted(batch.offsets[1:]) - 1]
        return np.where(first < 0, -1, np.maximum(first, last))


@dataclass(frozen=True)
class Pooled(Pick):
    """Of each sequence's tokens. Filler sequences are pooled too, and then the real ones are picked."""

    modes: tuple[PoolingMode, ...] = ("mean",)  # their vectors lie side by side
    skips_prompts: bool = False
    widens: bool = False  # to float32

    def output_width(self, hidden: int) -> int:
        return hidden * len(self.modes)

    def output_type(self, dtype: DType) -> DType:
        return wide(dtype) if self.widens else dtype

    def tokens(self, batch: Batch) -> Integers:
        return np.arange(batch.sequences)

    def inputs(self, shape: Shape) -> list[Input]:
        skipped = [Input("skipped", (shape.sequences,))] if self.skips_prompts else []
        return super().inputs(shape._replace(tokens=shape.sequences)) + skipped

    def write(self, inputs: HostInputs, batch: Batch, rows: Rows) -> None:
        super().write(inputs, batch, rows)
        if self.skips_prompts and batch.prompt_lengths is not None:
            inputs["skipped"][: batch.sequences] = batch.prompt_lengths

    def buffers(self, shape: Shape, hidden: int, dtype: DType) -> list[Buffer]:
        pooled = Buffer("head.pooled", (shape.sequences, self.output_width(hidden)), self.output_type(dtype))
        argmax = [Buffer("head.argmax", (shape.sequences, hidden), INT32)] if "max" in self.modes else []
        return [pooled, *argmax]

    def forward(self, ops: Operations, frame: Frame, y: Array, out: Array) -> None:
        b = frame.buffers
        spans = Spans(frame.tokens.offsets, b.get("skipped"))
        ops.pool(y, spans, self.modes, b["head.pooled"], b.get("head.argmax"))
        super().forward(ops, frame, b["head.pooled"], out)

    def backward(self, ops: Operations, frame: Frame, dout: Array, dy: Array) -> None:
        b = frame.buffers
        spans = Spans(frame.tokens.offsets, b.get("skipped"))
        super().backward(ops, frame, dout, b["head.pooled"])
        ops.pool_backward(b["head.pooled"], spans, self.modes, dy, b.get("head.argmax"))


EACH_TOKEN, FIRST_TOKEN, MEAN = Pick(per_token=True), Pick(), Pooled()
