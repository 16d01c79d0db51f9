"""A table's FP8 copies, as weight_codes.cuh takes them."""

from collections.abc import Mapping

import numpy as np

from ..._backend import Backend
from ..._fp8 import Fp8
from ..._rounding import ceil_div

_TILE_ROWS, _TILE_COLUMNS = 32, 128
BLOCKS_AGAIN = 4  # for each copy in the second launch

_FP8 = [(name, "u8") for name in ("codes", "transposed", "scale", "real_rows", "maxima")] + [("count", "i4")]
_SIZES = [(name, "i4") for name in ("rows", "columns", "blocks")]
FP8_MATRIX = np.dtype([("values", "u8"), ("out", np.dtype(_FP8, align=True)), *_SIZES], align=True)


def tiles(copy: Fp8) -> int:
    return ceil_div(copy.shape[0], _TILE_ROWS) * ceil_div(copy.shape[1], _TILE_COLUMNS)


class WeightCodes:
    """A `struct Fp8Matrix` on the device for each of `count` tensors, and room for their maxima."""

    def __init__(self, backend: Backend, count: int, copies: Mapping[int, Fp8]) -> None:
        matrices = np.zeros(count, FP8_MATRIX)
        maxima_size = 4 * sum(tiles(copy) + 1 for copy in copies.values())
        self._memory = backend.empty(matrices.nbytes + maxima_size, np.uint8)
        self.address, self.dtype = backend.address(self._memory), next(iter(copies.values())).dtype
        self.size = 2 * sum(copy.size for copy in copies.values())
        maxima = self.address + matrices.nbytes
        for row, copy in copies.items():
            values, *forms = map(backend.address, (copy.values, copy.codes, copy.transposed, copy.scale))
            matrices[row] = values, (*forms, 0, maxima, tiles(copy)), *copy.shape, BLOCKS_AGAIN
            maxima += 4 * (tiles(copy) + 1)
        backend.upload(matrices.view(np.uint8), self._memory[: matrices.nbytes])
