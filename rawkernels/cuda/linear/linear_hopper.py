"""Launches linear_hopper.cu."""

import functools
from typing import NamedTuple

from ..._dtypes import as_dtype
from ..._records import Array, Extent
from ..._rounding import ceil_div
from ..block import Block
from ..common.dropout import dropout_fields
from ..common.tensor_map import HOPPER_SHARED_BYTES, tensor_map
from ..compiler import variant
from ..device import HOPPER, Properties
from ..kernel import ELEMENTS, Entry
from ..products import Operands, Product
from .activation import ACTIVATIONS


class Tile(NamedTuple):
    rows: int
    columns: int

    def __str__(self) -> str:
        return f"hopper:{self.rows}x{self.columns}"


TILES = Tile(128, 192), Tile(128, 128), Tile(64, 192), Tile(64, 128), Tile(64, 64)

_TILE_K = 64
_SUBTILE_BYTES, _BARRIER_BYTES = 2048, 1024
_PASS_AS_INNER = 250  # a pass over a result takes as long as this much of its inner loop


def supports(properties: Properties, product: Product) -> bool:
    """The copy engine needs rows that are multiples of 16 bytes."""
    known = product.kind != "grad_weight" and product.dtype != "float32"
    return properties.family == HOPPER and known and product.columns % 8 == product.inner % 8 == 0


def _pairs(product: Product, tile: Tile) -> int:
    return ceil_div(product.rows, 2 * tile.rows) * ceil_div(product.columns, tile.columns)


def _cycles(properties: Properties, product: Product, tile: Tile) -> float:
    """An estimate for the products alone. Small tiles wait for their loads."""
    rounds = ceil_div(_pairs(product, tile), properties.multiprocessors // 2)
    return rounds * product.inner * max(tile.rows * tile.columns / 2048, (tile.rows + tile.columns / 2) / 21)


def default_tile(properties: Properties, product: Product) -> Tile | None:
    """The tile with the fewest estimated cycles; None where cuBLASLt should be as fast or faster."""
    slopes = product.kind == "grad_input" and product.activation  # they want the widest tile's registers
    # The last epilogue has no product to hide behind.
    tile = min(
        TILES[1:] if slopes else TILES, key=lambda t: _cycles(properties, product, t) + t.rows * t.columns / 4
    )
    if product.activation:  # cuBLASLt would need another pass over the result
        return tile
    # Its bias and its addend cost cuBLASLt a tenth, and it is as good as ours once the inner loop is long.
    adds = product.bias or product.add
    if not adds and product.inner > 1024:
        return None
    full_rate, needed = product.flops / 4096 / properties.multiprocessors, 0.92 if adds else 0.95
    if product.residual and not product.norm:  # cuBLASLt would need a pass that we do not
        needed /= 1 + _PASS_AS_INNER / product.inner
    many = _pairs(product, tile) > properties.multiprocessors // 2
    return tile if many and full_rate >= needed * _cycles(properties, product, tile) else None


def _partial_rows(rows: int, tile_rows: int) -> int:
    return 8 * ceil_div(rows, 2 * tile_rows)


def scratch_size(extent: Extent) -> int:
    width = max(3 * extent.hidden, extent.inner)
    return 4 * width * max(_partial_rows(extent.tokens, tile.rows) for tile in TILES)


@functools.cache
def _entry(product: Product, tile: Tile) -> Entry:
    reads = product.add or (product.kind == "grad_input" and product.activation is not None)
    subtiles = 1 + product.second_output + 2 * reads
    free = HOPPER_SHARED_BYTES - 8 * subtiles * _SUBTILE_BYTES - _BARRIER_BYTES
    source = variant(
        "linear_hopper",
        ELEMENT=ELEMENTS[as_dtype(product.dtype)],
        ACTIVATION=ACTIVATIONS[product.activation],
        BACKWARD=product.kind == "grad_input",
        ADD=product.add,
        DROPOUT=product.dropout,
        SECOND_OUTPUT=product.second_output,
        TILE_M=tile.rows,
        TILE_N=tile.columns,
        STAGES=min(free // (2 * _TILE_K * (tile.rows + tile.columns)), 12),
        SHARED_BYTES=HOPPER_SHARED_BYTES,
    )
    return Entry(source, 384, shared=HOPPER_SHARED_BYTES)


def _map(matrix: Array | None, box_rows: int) -> bytes:
    if matrix is None:
        return b""
    rows, columns = matrix.shape
    return tensor_map(matrix.data.ptr, (columns, rows), (2 * columns,), (64, box_rows))


def linear_hopper(block: Block, product: Product, tile: Tile, x: Operands) -> None:
    weight_rows = (tile.columns if product.kind == "forward" else _TILE_K) // 2
    maps = (
        _map(x.a, tile.rows),
        _map(x.b, weight_rows),
        _map(x.second_input(product.kind), 16),
        _map(x.out, 16),
        _map(x.second_output(product.kind), 16),
    )
    partial = None
    if x.dbias is not None:
        partial = block.partial_sums(_partial_rows(product.rows, tile.rows), x.dbias, x.accumulate)
    blocks = 2 * min(_pairs(product, tile), block.properties.multiprocessors // 2)
    sizes = product.rows, product.columns, product.inner
    arguments = *maps, x.bias, partial, *sizes, *dropout_fields(x.dropout)
    entry = _entry(product._replace(rows=0, columns=0, inner=0, norm=False), tile)
    moved = x.a, x.b, x.out, x.add, x.preactivation, x.rebuilt
    block.launch(entry, blocks, *arguments, flops=product.flops, moved=moved, writes_no_sums=partial is None)
