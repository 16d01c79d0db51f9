"""The operator's small inputs, which forward copies into one stretch of memory for both passes."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rawkernels._backend import Backend
from rawkernels._checks import ARRAY_ALIGNMENT
from rawkernels._records import Array
from rawkernels._rounding import round_up

from .._layers.block import Block
from .._layers.fp8 import scales_shape

_TYPES = {"key": np.uint32, "frequencies": np.float32, "scales": np.float32}  # the others are int32


class Extras(NamedTuple):
    """As for `_passes.forward`."""

    offsets: Tensor | None
    key: Tensor | None
    positions: Tensor | None = None
    frequencies: Tensor | None = None


class Header:
    """Where each of them lies, counted in values of four bytes."""

    def __init__(self, block: Block, layers: int, tokens: int, sequences: int, max_length: int) -> None:
        self._max_length, self._table_rows = max_length, block.attention.relative_rows
        self.counts = {"key": 2, "offsets": sequences + 1}
        if block.attention.theta is not None:
            self.counts |= {"positions": tokens, "frequencies": block.head_size // 2}
        elif self._table_rows:
            self.counts |= {"positions": 2 * max_length, "order": 2 * max_length}
        if block.fp8:
            self.counts["scales"] = math.prod(scales_shape(layers))
        self._starts, end = {}, 0
        for name, count in self.counts.items():
            self._starts[name] = round_up(end, ARRAY_ALIGNMENT // 4)
            end = self._starts[name] + count
        self.size = 4 * end

    def write(self, memory: Tensor, extras: Extras) -> None:
        """At the end of `memory`, which holds bytes."""
        values = memory[-self.size :].view(torch.int32)

        def part(name: str) -> Tensor:
            return values.narrow(0, self._starts[name], self.counts[name])

        offsets, key, positions, frequencies = extras
        if key is not None:
            part("key").copy_(key)
        if offsets is None:
            torch.arange(0, self.counts["offsets"] * self._max_length, self._max_length, out=part("offsets"))
        else:
            part("offsets").copy_(offsets)
        if frequencies is not None:
            part("frequencies").view(torch.float32).copy_(frequencies)
        if positions is not None:
            part("positions").copy_(positions)
        if self._table_rows:
            part("order").copy_(part("positions").clamp_(0, self._table_rows - 1).argsort(stable=True))

    def scales(self, memory: Tensor) -> Tensor:
        """Where forward leaves its FP8 scales."""
        return (
            memory[-self.size :].view(torch.float32).narrow(0, self._starts["scales"], self.counts["scales"])
        )

    def bind(self, backend: Backend, address: int) -> dict[str, Array]:
        return {
            name: backend.wrap(
                address + 4 * start, (self.counts[name],), np.dtype(_TYPES.get(name, "i4")), None
            )
            for name, start in self._starts.items()
        }
