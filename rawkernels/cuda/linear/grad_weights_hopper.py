"""Shares a block's weight gradients out among the multiprocessors, and launches grad_weights_hopper.cu."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ..._dtypes import FLOATS, DType
from ..._rounding import ceil_div
from ..block import SHARED_WORKSPACE_SIZE, Block
from ..common.tensor_map import HOPPER_SHARED_BYTES
from ..compiler import variant
from ..device import HOPPER, Properties
from ..kernel import ELEMENTS, Entry
from ..products import Operands, Product
from .linear_pipeline import Tile, matrix_map

TILES = Tile(192, 192), Tile(128, 256)

#: cuBLASLt is faster for a head's one or two. A vocabulary has many tiles, and our stores overlap nothing.
FEWEST_GRADIENTS = 3

_TILE_K, _MOST_GRADIENTS, _MOST_SPLITS, _BAND = 64, 4, 16, 16
_LEAST_WORK = 2048 * 768**2  # tokens times the square of the model's width
_STORE_AS_TOKENS = 600  # storing a tile takes as long as multiplying this many tokens for it
_JOIN_CYCLES, _JOINED_PER_CYCLE = 5000, 600


class Plan(NamedTuple):
    """With the last four fields of `struct Group`."""

    tile: Tile
    steps: int
    whole: int
    cut: int
    splits: int

    @property
    def part_values(self) -> int:
        return self.cut * self.splits * 2 * self.tile.rows * self.tile.columns

    def cycles(self, clusters: int) -> float:
        """An estimate."""
        tokens = self.steps * _TILE_K
        whole = ceil_div(self.whole, clusters) * (tokens + _STORE_AS_TOKENS)
        parts = ceil_div(self.cut * self.splits, clusters) * (tokens / self.splits + _STORE_AS_TOKENS)
        join = _JOIN_CYCLES + self.part_values / _JOINED_PER_CYCLE if self.cut else 0
        return (whole + parts) * self.tile.rows * self.tile.columns / 2048 + join


def pays(product: Product) -> bool:
    """The answer is the same for all of a layer's. Smaller ones run well beside the rest of backward."""
    return product.inner * min(product.rows, product.columns) ** 2 >= _LEAST_WORK


def fits(properties: Properties, product: Product) -> bool:
    """The copy engine needs rows that are multiples of 16 bytes."""
    known = properties.family == HOPPER and product.dtype != "float32" and not product.fp8
    return known and pays(product) and not product.rows % 8 and not product.columns % 8


def _pairs(shape: tuple[int, int], tile: Tile) -> int:
    return ceil_div(shape[0], 2 * tile.rows) * ceil_div(shape[1], tile.columns)


def plans(shapes: Sequence[tuple[int, int]], tokens: int, clusters: int) -> Iterator[Plan]:
    steps = ceil_div(tokens, _TILE_K)
    for tile in TILES:
        pairs = sum(_pairs(shape, tile) for shape in shapes)
        yield Plan(tile, steps, pairs, 0, 1)
        if cut := pairs % clusters:
            for splits in range(2, min(_MOST_SPLITS, steps) + 1):
                plan = Plan(tile, steps, pairs - cut, cut, splits)
                if 4 * plan.part_values <= SHARED_WORKSPACE_SIZE:
                    yield plan


@functools.lru_cache(maxsize=1024)
def best_plan(shapes: tuple[tuple[int, int], ...], tokens: int, clusters: int) -> Plan:
    return min(plans(shapes, tokens, clusters), key=lambda plan: plan.cycles(clusters))


@functools.cache
def _entries(dtype: DType, tile: Tile) -> tuple[Entry, Entry]:
    kernel = variant(
        "grad_weights_hopper",
        ELEMENT=ELEMENTS[dtype],
        TILE_M=tile.rows,
        TILE_N=tile.columns,
        STAGES=(HOPPER_SHARED_BYTES - 1024) // (2 * _TILE_K * (tile.rows + tile.columns)),
        SHARED_BYTES=HOPPER_SHARED_BYTES,
    )
    multiply = Entry(kernel, 2 * tile.rows + 128, shared=HOPPER_SHARED_BYTES)
    return multiply, Entry(kernel, tile.columns, "join_parts")


def _fields(block: Block, tile: Tile, x: Operands) -> tuple[Any, ...]:
    """Those of `struct Gradient`."""
    maps = matrix_map(x.a, _TILE_K), matrix_map(x.b, _TILE_K // 2)
    tally, bands = block.device.tally, _pairs(x.out.shape, tile) * 2 * tile.rows // _BAND
    squares = tally and tally.places(x.out, bands)
    return *maps, x.out, squares, *x.out.shape, FLOATS.index(x.out.dtype), x.add is not None


def _launch(block: Block, group: Sequence[Operands]) -> None:
    tokens, dtype = group[0].a.shape[0], group[0].a.dtype
    shapes, clusters = tuple(x.out.shape for x in group), block.properties.multiprocessors // 2
    plan = best_plan(shapes, tokens, clusters)
    multiply, join = _entries(dtype, plan.tile)
    arguments = [field for x in group for field in _fields(block, plan.tile, x)]
    arguments += [b"", b"", None, None, 0, 0, 0, 0] * (_MOST_GRADIENTS - len(group))
    arguments += [block.shared_workspace() if plan.cut else None, *plan[1:]]
    if block.device.timeline:
        sizes = "+".join(f"{rows}x{columns}" for rows, columns in shapes)
        block.device.timeline.describe_next(f"grad_weight ({sizes})x{tokens} {dtype.name} [{plan.tile}]")
    blocks = 2 * min(plan.whole + plan.cut * plan.splits, clusters)
    flops = 2 * tokens * sum(x.out.size for x in group)
    moved = [array for x in group for array in (x.a, x.b, x.add)]
    block.launch(multiply, blocks, *arguments, flops=flops, moved=moved, writes_no_sums=True)
    if plan.cut:
        block.launch(join, (2 * plan.cut, plan.tile.rows // _BAND), *arguments, writes_no_sums=True)


def grad_weights_hopper(block: Block, gradients: Sequence[Operands]) -> None:
    groups: dict[tuple[int, DType], list[Operands]] = {}
    for x in gradients:
        groups.setdefault((x.a.shape[0], x.a.dtype), []).append(x)
    for alike in groups.values():
        for first in range(0, len(alike), _MOST_GRADIENTS):
            _launch(block, alike[first : first + _MOST_GRADIENTS])
