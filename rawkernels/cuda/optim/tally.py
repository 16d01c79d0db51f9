"""The sums of squares that weight gradients leave for `check_gradients`, which then passes over them."""

from collections.abc import Sequence

import numpy as np

from ..._dtypes import FLOAT32
from ..._records import Array
from .tensor_table import SUMS_PER_CHUNK, TensorTable

_MOST_GAPS = 255  # `struct Gaps` has room for one more


class Tally:
    """Its sums are the first `count` doubles of the table's `partial`."""

    def __init__(self, table: TensorTable, gradients: Sequence[Array]) -> None:
        self.table, self.count = table, 0
        self._allowed = {(array.data.ptr, array.size) for array in gradients if array.dtype == FLOAT32}
        self._tallied: list[range] = []

    def places(self, gradient: Array, count: int) -> int | None:
        """The address of `count` doubles that the caller must fill; None if the gradient is to be read."""
        key = gradient.data.ptr, gradient.size
        chunks = self.table.chunks_of_gradient.get(key, range(0))
        if (
            key not in self._allowed
            or count > SUMS_PER_CHUNK * len(chunks)
            or len(self._tallied) == _MOST_GAPS
        ):
            return None
        self._tallied.append(chunks)
        self.count += count
        return self.table.partial + 8 * (self.count - count)

    def rest(self) -> tuple[int, bytes]:
        """How many chunks are left to read, and the `struct Gaps` between them."""
        gaps, skipped = [(0, 0)], 0
        for chunks in sorted(self._tallied, key=lambda chunks: chunks.start):
            gaps.append((chunks.start - skipped, skipped + len(chunks)))
            skipped += len(chunks)
        gaps += [(self.table.chunks, 0)] * (_MOST_GAPS + 1 - len(gaps))
        return self.table.chunks - skipped, np.array(gaps, np.int32).tobytes()
