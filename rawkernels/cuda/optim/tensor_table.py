"""The device's form of a list of tensors, as tensor_table.cuh walks it."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._backend import Backend
from ..._dtypes import FLOATS
from ..._fp8 import Fp8
from ..._rounding import round_up
from ..compiler import variant
from ..kernel import Entry
from .weight_codes import WeightCodes, tiles

_THREADS, _CHUNK, _MIXED = 256, 4096, -1
SUMS_PER_CHUNK = 2  # doubles, in `partial`
_ITEM_SIZES = np.array([dtype.itemsize for dtype in FLOATS])
_TYPES = ("grad_type", "param_type", "moment_type", "working_type")


@functools.cache
def _entry(source: str, name: str, types: tuple[int, ...], **more: object) -> Entry:
    constants = {key.upper(): code for key, code in zip(_TYPES, types, strict=True)}
    return Entry(variant(source, **constants, **more), _THREADS, name)


def _common_type(codes: NDArray[Any]) -> int:
    return int(codes[0]) if len(codes) and (codes == codes[0]).all() else _MIXED


class TensorTable:
    def __init__(self, backend: Backend, rows: NDArray[Any], copies: Mapping[int, Fp8]) -> None:
        chunks = -(-rows["size"] // _CHUNK)
        for row, copy in copies.items():
            chunks[row] = tiles(copy)
        self.copies = WeightCodes(backend, len(rows), copies) if copies else None
        self.count, self.chunks = len(rows), int(chunks.sum())
        self.has_counters = bool(rows["step"].any())
        self._rows = rows.copy()
        self._types = tuple(_common_type(rows[key]) for key in _TYPES)

        self._first_chunk = first_chunk = np.concatenate([[0], chunks.cumsum()]).astype(np.int32)
        chunk_row = np.repeat(np.arange(self.count, dtype=np.int32), chunks)
        host = np.concatenate([part.view(np.uint8) for part in (self._rows, first_chunk, chunk_row)])
        partial = round_up(host.size, 8)
        self._memory = backend.empty(partial + 8 * SUMS_PER_CHUNK * self.chunks, np.uint8)
        backend.upload(host, self._memory[: host.size])
        offsets = 0, rows.nbytes, rows.nbytes + first_chunk.nbytes, partial
        self.fields = (*(backend.address(self._memory) + offset for offset in offsets), self.count)
        self.partial = backend.address(self._memory) + partial

    def entry(self, source: str, name: str) -> Entry:
        return _entry(source, name, self._types)

    def update_entry(self, source: str, name: str, **constants: object) -> Entry:
        """For a source on weight_codes.cuh."""
        return _entry(source, name, self._types, CODES=self.copies is not None, **constants)

    @functools.cached_property
    def chunks_of_gradient(self) -> dict[tuple[int, int], range]:
        """By its address and size."""
        gradients = zip(self._rows["grad"].tolist(), self._rows["size"].tolist(), strict=True)
        return dict(zip(gradients, map(range, self._first_chunk, self._first_chunk[1:]), strict=True))

    @functools.cached_property
    def sizes(self) -> dict[str, int]:
        """The bytes in each kind of tensor, for profiles."""
        rows = self._rows
        kinds = {"grad": "grad_type", "param": "param_type", "m": "moment_type", "working": "working_type"}
        return {
            k: int((rows["size"] * _ITEM_SIZES[rows[code]])[rows[k] != 0].sum()) for k, code in kinds.items()
        }
