"""A whole model's description, as a family gives it: its parts, their tensors and starting values."""

import zlib
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rawkernels._records import Feature
from rawkernels._rounding import round_up

from .._core.layout import Shapes
from .._layers.block import Block
from .._layers.stack import layer_prefixes, stack_shapes
from .embeddings import WORDS, Embeddings
from .final_norm import FinalNorm
from .head import Head
from .positions import Positions
from .steps import CLASS_ALIGNMENT, Scores

_GAINS = "norm_w", "attn_nw"


@dataclass(frozen=True)
class Architecture:
    embeddings: Embeddings
    blocks: tuple[Block, ...]
    head: Head
    deviation: float  # of the matrices' starting values
    positions: Positions = field(default_factory=Positions)
    final_norm: FinalNorm | None = None
    other_deviations: Mapping[str, float] = field(default_factory=dict)  # by a name's last part
    cutoff: float | None = None  # starting values are drawn again until they are within so many deviations

    @cached_property
    def features(self) -> frozenset[Feature]:
        """What it needs of a back end."""
        steps = (*self.head.token_steps, *self.head.steps)
        return frozenset().union(
            *(block.features for block in self.blocks), *(step.features for step in steps)
        )

    @cached_property
    def counts_distances(self) -> bool:
        """Whether attention takes tokens that are packed side by side to be neighbours."""
        layers = (block.attention for block in self.blocks)
        return any(each.window is not None or each.distance_bias or each.relative_rows for each in layers)

    @cached_property
    def most_heads(self) -> int:
        return max(block.attention.heads for block in self.blocks)

    @cached_property
    def shapes(self) -> Shapes:
        """Of the embeddings, the layers, their norm and the head, in that order."""
        layers = stack_shapes(self.blocks, layer_prefixes(len(self.blocks)))
        final = self.final_norm.shapes if self.final_norm else {}
        return {**self.embeddings.shapes, **self.positions.shapes, **layers, **final, **self.head.shapes}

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
            while self.cutoff and (far := np.abs(values) > self.cutoff).any():
                values[far] = random.standard_normal(np.count_nonzero(far), np.float32)
            values *= self.other_deviations.get(name.rpartition(".")[2], self.deviation)
            if name in self.embeddings.tables_with_padding:
                values[self.embeddings.pad] = 0
            return values

        with ThreadPoolExecutor() as pool:
            yield from zip(names, pool.map(draw, names), strict=True)
