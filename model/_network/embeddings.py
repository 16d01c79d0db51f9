"""From token ids to the first layer's input, and back to the tables.

normed = D(LN(words + positions + types)), of the tables that there are; with no norm, only the words
x      = projection(normed) if the tables are not as wide as the layers, and otherwise normed
"""

from typing import NamedTuple

import numpy as np

from rawkernels._backend import Backend
from rawkernels._dtypes import DType, wide
from rawkernels._operations import Operations
from rawkernels._records import Array, Extent

from .._core.layout import Shapes
from .._core.planner import BYTE, Buffer
from .._layers.block import NormKind, linear_shapes, norm_shapes
from .._layers.stack import EMBED, EMBED_BACKWARD
from .batch import Batch, Shape
from .frame import Frame, HostInputs, Input

WORDS, POSITIONS, TYPES = TABLES = "embeddings.words", "embeddings.positions", "embeddings.types"
_NORM, _PROJECTION = "embeddings.norm_", "embeddings.projection_"
_DROPOUT_SITE = 0


class Embeddings(NamedTuple):
    words: int  # the tables' rows
    positions: int  # or without that table, the most tokens in a sequence
    types: int  # 0 for no such table
    width: int
    hidden: int
    eps: float
    dropout: float
    pad: int | None
    positions_skip_padding: bool = False  # they count the other tokens, from `pad` + 1, and not columns
    learns_positions: bool = True
    norm: NormKind | None = "layer"
    ignores_types: bool = False  # as its tokenizer gives them, though there is no table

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
    def _tables(self) -> dict[str, int]:
        """The rows of the first one, two or three of `TABLES`."""
        rows = zip(TABLES, (self.words, self.positions * self.learns_positions, self.types), strict=True)
        return {name: count for name, count in rows if count}

    @property
    def shapes(self) -> Shapes:
        return {
            **{name: (count, self.width) for name, count in self._tables.items()},
            **(norm_shapes(_NORM, self.width, self.norm) if self.norm else {}),
            **(linear_shapes(_PROJECTION, self.width, self.hidden, True) if self._projects else {}),
        }

    def inputs(self, shape: Shape, dtype: DType, trained: bool) -> list[Input]:
        inputs = [Input("ids", (3, shape.tokens))]
        if trained:
            inputs += [Input(name, (len(self._tables), shape.tokens)) for name in ("grad_ids", "order")]
        if not self.types:  # the operation adds three tables, so an absent one is a row of zeros
            inputs.append(Input("no_table", (1, self.width), dtype))
        return inputs

    def write(self, inputs: HostInputs, batch: Batch, frozen: frozenset[str]) -> None:
        ids, count = inputs["ids"], len(batch.ids)
        ids[0, :count] = batch.ids
        if self.learns_positions:
            ids[1, :count] = batch.positions
        if batch.types is not None:
            ids[2, :count] = batch.types
        if "grad_ids" not in inputs:
            return
        grad_ids = inputs["grad_ids"]  # -1 where a token adds to no row
        grad_ids[:, :count], grad_ids[:, count:] = ids[: len(grad_ids), :count], -1
        padded = grad_ids[: len(self.tables_with_padding)]
        padded[padded == self.pad] = -1
        for name, table_ids in zip(self._tables, grad_ids, strict=True):
            if name in frozen:
                table_ids[:] = -1
        # NumPy sorts 16-bit keys by radix, ten times as fast.
        short = max(self._tables.values()) < 2**16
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
            buffers.append(
                Buffer("embeddings.backward_scratch", scratch, BYTE, EMBED_BACKWARD, EMBED_BACKWARD)
            )
        if trained and self.norm:
            gradients = ["embeddings.d_total", *(["embeddings.d_normed"] if self._projects else [])]
            buffers += [
                Buffer("embeddings.total", rows, dtype, EMBED, EMBED_BACKWARD),
                Buffer("embeddings.stats", (shape.tokens, 2), wide(dtype), EMBED, EMBED_BACKWARD),
                *(Buffer(name, rows, dtype, EMBED_BACKWARD, EMBED_BACKWARD) for name in gradients),
            ]
        return buffers

    def forward(self, frame: Frame) -> None:
        b, weights = frame.buffers, frame.tensors.weights
        normed = b["embeddings.normed" if self._projects else "x"]
        with frame.params.backend.operations(b["embeddings.scratch"]) as ops:
            if not self.norm:
                ops.take_rows(weights[WORDS], b["ids"][:1].reshape(-1), b["x"])
                return
            positions, types = (weights.get(name, b.get("no_table")) for name in (POSITIONS, TYPES))
            ops.embed(
                b["ids"],
                (weights[WORDS], positions, types),
                frame.tensors.layer_norm(_NORM, self.eps, self.norm).norm,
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
            # The tables lie side by side, and their gradients are only ever added to.
            if not accumulate and (fresh := [params.slots[name] for name in self._tables][tied:]):
                ops.zero(params.flat_grad[fresh[0].offset : fresh[-1].offset + fresh[-1].size])
            d_total = self._through_norm(ops, frame, self.norm, accumulate) if self.norm else b["dx"]
            tables = [params.grads[name] for name in self._tables]  # `grad_ids` names no row of a frozen one
            ops.embed_grad_tables(d_total, b["grad_ids"], b["order"], tables)

    def _through_norm(self, ops: Operations, frame: Frame, kind: NormKind, accumulate: bool) -> Array:
        """The gradient of the tables' sum."""
        b = frame.buffers
        d_normed = b["dx"]
        if self._projects:
            d_normed = b["embeddings.d_normed"]
            projection = frame.tensors.linear(_PROJECTION)
            projection.backward(ops, b["embeddings.normed"], b["dx"], d_normed, accumulate)
        frame.tensors.layer_norm(_NORM, self.eps, kind).backward(
            ops,
            d_normed,
            b["embeddings.total"],
            b["embeddings.stats"],
            dropout=frame.dropout(self.dropout, _DROPOUT_SITE),
            dropout_last=True,
            dtotal=b["embeddings.d_total"],
            accumulate=accumulate,
        )
        return b["embeddings.d_total"]
