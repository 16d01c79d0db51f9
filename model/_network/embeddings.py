"""From token ids to the first layer's input, and back to the tables.

normed = D(LN(words + positions + types))
x      = projection(normed) if the tables are not as wide as the layers, and otherwise normed
"""

from typing import NamedTuple

import numpy as np

from rawkernels._backend import Backend
from rawkernels._dtypes import DType, wide
from rawkernels._records import Extent

from .._core.layout import Shapes
from .._core.planner import BYTE, Buffer
from .._layers.stack import EMBED, EMBED_BACKWARD
from .batch import Batch, Shape
from .frame import Frame, HostInputs, Input

WORDS, POSITIONS, TYPES = TABLES = "embeddings.words", "embeddings.positions", "embeddings.types"
_NORM, _PROJECTION = "embeddings.norm_", "embeddings.projection_"
_DROPOUT_SITE = 0


class Embeddings(NamedTuple):
    words: int  # the tables' rows
    positions: int
    types: int  # 0 for no such table
    width: int
    hidden: int
    eps: float
    dropout: float
    pad: int | None
    positions_skip_padding: bool = False  # they count the other tokens, from `pad` + 1, and not columns

    @property
    def first_position(self) -> int:
        return (self.pad or 0) + 1 if self.positions_skip_padding else 0

    @property
    def max_length(self) -> int:
        return self.positions - self.first_position

    @property
    def tables_with_padding(self) -> tuple[str, ...]:
        """Their row `pad` starts as zeros and, as in Transformers, learns nothing as an input."""
        return () if self.pad is None else TABLES[: 1 + self.positions_skip_padding]

    @property
    def _projects(self) -> bool:
        return self.width != self.hidden

    @property
    def shapes(self) -> Shapes:
        rows = zip(TABLES, (self.words, self.positions, self.types), strict=True)
        shapes: dict[str, tuple[int, ...]] = {name: (count, self.width) for name, count in rows if count}
        shapes |= {f"{_NORM}w": (self.width,), f"{_NORM}b": (self.width,)}
        if self._projects:
            shapes |= {f"{_PROJECTION}w": (self.hidden, self.width), f"{_PROJECTION}b": (self.hidden,)}
        return shapes

    def inputs(self, shape: Shape, dtype: DType, trained: bool) -> list[Input]:
        inputs = [Input(name, (3, shape.tokens)) for name in ("ids", "grad_ids", "order")[: 1 + 2 * trained]]
        if not self.types:  # the operation adds three tables, so the third is a row of zeros
            inputs.append(Input("no_types", (1, self.width), dtype))
        return inputs

    def write(self, inputs: HostInputs, batch: Batch, frozen: frozenset[str]) -> None:
        ids, count = inputs["ids"], len(batch.ids)
        ids[0, :count], ids[1, :count] = batch.ids, batch.positions
        if batch.types is not None:
            ids[2, :count] = batch.types
        if "grad_ids" not in inputs:
            return
        grad_ids = inputs["grad_ids"]  # -1 where a token adds to no row
        grad_ids[:, :count], grad_ids[:, count:] = ids[:, :count], -1
        padded = grad_ids[: len(self.tables_with_padding)]
        padded[padded == self.pad] = -1
        for name, table_ids in zip(TABLES, grad_ids, strict=True):
            if name in frozen or (name == TYPES and not self.types):
                table_ids[:] = -1
        # NumPy sorts 16-bit keys by radix, ten times as fast.
        short = max(self.words, self.positions, self.types) < 2**16
        keys = (grad_ids + 1).astype(np.uint16) if short else grad_ids
        inputs["order"][:] = keys.argsort(kind="stable")

    def buffers(self, backend: Backend, shape: Shape, dtype: DType, trained: bool) -> list[Buffer]:
        """Beside the pass's own `x` and `dx`."""
        widest, rows = max(self.width, self.hidden), (shape.tokens, self.width)
        scratch = (backend.scratch_size(Extent(shape.tokens, 1, 1, widest, 1, widest, dtype)),)
        buffers = [Buffer("embeddings.scratch", scratch, BYTE, EMBED, EMBED)]
        if self._projects:
            buffers.append(
                Buffer("embeddings.normed", rows, dtype, EMBED, EMBED_BACKWARD if trained else EMBED)
            )
        if trained:
            gradients = ["embeddings.d_total", *(["embeddings.d_normed"] if self._projects else [])]
            buffers += [
                Buffer("embeddings.total", rows, dtype, EMBED, EMBED_BACKWARD),
                Buffer("embeddings.stats", (shape.tokens, 2), wide(dtype), EMBED, EMBED_BACKWARD),
                Buffer("embeddings.backward_scratch", scratch, BYTE, EMBED_BACKWARD, EMBED_BACKWARD),
                *(Buffer(name, rows, dtype, EMBED_BACKWARD, EMBED_BACKWARD) for name in gradients),
            ]
        return buffers

    def forward(self, frame: Frame) -> None:
        b, weights = frame.buffers, frame.tensors.weights
        normed = b["embeddings.normed" if self._projects else "x"]
        with frame.params.backend.operations(b["embeddings.scratch"]) as ops:
            ops.embed(
                b["ids"],
                (weights[WORDS], weights[POSITIONS], weights[TYPES] if self.types else b["no_types"]),
                frame.tensors.layer_norm(_NORM, self.eps).norm,
                frame.dropout(self.dropout, _DROPOUT_SITE),
                b.get("embeddings.total"),
                normed,
                b.get("embeddings.stats"),
            )
            if self._projects:
                frame.tensors.linear(_PROJECTION).forward(ops, normed, b["x"])

    def backward(self, frame: Frame, accumulate: bool, tied: bool) -> None:
        """A head that is `tied` to the words has already written its share of their gradient."""
        b, params = frame.buffers, frame.params
        with params.backend.operations(b["embeddings.backward_scratch"]) as ops:
            if not accumulate:  # the tables' gradients are only ever added to
                start, end = params.slots[POSITIONS if tied else WORDS], params.slots[f"{_NORM}w"]
                ops.zero(params.flat_grad[start.offset : end.offset])
            d_normed = b["dx"]
            if self._projects:
                d_normed = b["embeddings.d_normed"]
                projection = frame.tensors.linear(_PROJECTION)
                projection.backward(ops, b["embeddings.normed"], b["dx"], d_normed, accumulate)
            frame.tensors.layer_norm(_NORM, self.eps).backward(
                ops,
                d_normed,
                b["embeddings.total"],
                b["embeddings.stats"],
                dropout=frame.dropout(self.dropout, _DROPOUT_SITE),
                dropout_last=True,
                dtotal=b["embeddings.d_total"],
                accumulate=accumulate,
            )
            # `grad_ids` names no row of a table that is frozen or absent.
            tables = (
                params.grads[WORDS],
                params.grads[POSITIONS],
                params.grads[TYPES if self.types else POSITIONS],
            )
            ops.embed_grad_tables(b["embeddings.d_total"], b["grad_ids"], b["order"], tables)
