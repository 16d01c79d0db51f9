"""A whole model's description, as a family gives it: its parts, their tensors and starting values."""

import zlib
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rawkernels._rounding import round_up

from .._core.layout import Shapes
from .._layers.block import Block
from .._layers.stack import layer_prefixes, stack_shapes
from .embeddings import WORDS, Embeddings
from .head import Head
from .steps import CLASS_ALIGNMENT, Scores

_GAINS = "norm_w", "attn_nw"


@dataclass(frozen=True)
class Architecture:
    embeddings: Embeddings
    blocks: tuple[Block, ...]
    head: Head
    deviation: float  # of the matrices' starting values

    @cached_property
    def most_heads(self) -> int:
        return max(block.attention.heads for block in self.blocks)

    @cached_property
    def shapes(self) -> Shapes:
        """Of the embeddings, the layers and the head, in that order."""
        layers = stack_shapes(self.blocks, layer_prefixes(len(self.blocks)))
        return {**self.embeddings.shapes, **layers, **self.head.shapes}

    @property
    def padded_rows(self) -> dict[str, int]:
        names = {WORDS, Scores.WEIGHT, Scores.BIAS} & self.shapes.keys()
        return {name: round_up(self.shapes[name][0], CLASS_ALIGNMENT) for name in names}

    def starting_weights(self, names: Collection[str], seed: int) -> Iterator[tuple[str, NDArray[Any]]]:
        """Transformers' initialisation. A tensor's values depend only on the seed and its name."""

        def draw(name: str) -> NDArray[Any]:
            shape = self.shapes[name]
            if len(shape) == 1:
                return np.full(shape, name.endswith(_GAINS), np.float32)
            random = np.random.default_rng([seed, zlib.crc32(name.encode())])
            values = random.standard_normal(shape, np.float32)
            values *= self.deviation
            if name in self.embeddings.tables_with_padding:
                values[self.embeddings.pad] = 0
            return values

        with ThreadPoolExecutor() as pool:
            yield from zip(names, pool.map(draw, names), strict=True)
