"""How a head gets its rows from the last layer's hidden states."""

from typing import NamedTuple, Protocol

import numpy as np

from rawkernels._operations import Operations
from rawkernels._records import Array

from .batch import Batch, Integers, Rows, Shape
from .frame import Frame, HostInputs, Input


class Readout(Protocol):
    @property
    def per_token(self) -> bool:
        """Whether there is a row for each place of `input_ids`, and not one for each sequence."""

    def tokens(self, batch: Batch) -> Integers:
        """`Rows.tokens` for all rows."""

    def inputs(self, shape: Shape) -> list[Input]: ...

    def write(self, inputs: HostInputs, batch: Batch, rows: Rows) -> None: ...

    def forward(self, ops: Operations, frame: Frame, y: Array, out: Array) -> None: ...

    def backward(self, ops: Operations, frame: Frame, dout: Array, dy: Array) -> None: ...


class Pick(NamedTuple):
    """Each row is one token's: every token's, or each sequence's first."""

    per_token: bool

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

    def forward(self, ops: Operations, frame: Frame, y: Array, out: Array) -> None:
        ops.take_rows(y, frame.buffers["token_of_row"][: out.shape[0]], out)

    def backward(self, ops: Operations, frame: Frame, dout: Array, dy: Array) -> None:
        ops.take_rows(dout, frame.buffers["row_of_token"], dy)


EACH_TOKEN, FIRST_TOKEN = Pick(per_token=True), Pick(per_token=False)
