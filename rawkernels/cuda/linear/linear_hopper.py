"""Chooses among the tiles of Hopper's products, and launches linear_hopper.cu."""

import functools

from ..._records import Extent
from ..._rounding import ceil_div
from ..block import Block
from ..common.dropout import dropout_fields
from ..device import HOPPER, Properties
from ..kernel import Entry
from ..products import Operands, Product
from . import linear_gated_hopper, linear_rotary_hopper
from .activation import ACTIVATIONS, bias_partial
from .linear_pipeline import Tile, entry, launch, matrix_map, pairs

TILES = Tile(128, 192), Tile(128, 128), Tile(64, 192), Tile(64, 128), Tile(64, 64)

#: In FP8, wgmma adds with fewer bits than float32 has, and only cuBLASLt moves its sums to float32 on the
#: way. Up to these inner sizes that costs about as much accuracy as rounding the result does, or less.
_LONGEST_FP8_SUM = {"bfloat16": 4096, "float16": 1024}

_PASS_AS_INNER = 250  # a pass over a result takes as long as this much of its inner loop
_SMALL_FLOPS = 2e9


def tiles(properties: Properties, product: Product) -> list[Tile]:
    """Those that can compute it. The copy engine needs rows that are multiples of 16 bytes."""
    known = product.kind != "grad_weight" and product.dtype != "float32"
    if properties.family != HOPPER or not known or product.columns % 8 or product.inner % 8:
        return []
    if product.fp8 and product.inner > _LONGEST_FP8_SUM[product.dtype]:
        return []
    if product.gated:
        return [tile for tile in TILES if linear_gated_hopper.fits(product, tile)]
    if product.rotary:
        return [tile for tile in TILES if linear_rotary_hopper.fits(product, tile)]
    return list(TILES)


def _cycles(properties: Properties, product: Product, tile: Tile) -> float:
    """An estimate for the products alone. Small tiles wait for their loads."""
    rounds = ceil_div(pairs(product, tile), properties.multiprocessors // 2)
    return rounds * product.inner * max(tile.rows * tile.columns / 2048, (tile.rows + tile.columns / 2) / 21)


def _has_slopes(product: Product) -> bool:
    return product.kind == "grad_input" and product.activation is not None


def default_tile(properties: Properties, product: Product) -> Tile | None:
    """The tile with the fewest estimated cycles; None where cuBLASLt should be as fast or faster."""
    # Slopes want the widest tile's registers.
    usable = [tile for tile in tiles(properties, product) if tile != TILES[0] or not _has_slopes(product)]
    if not usable:
        return None
    if product.fp8:  # it takes as long as a 16-bit product of the same bytes
        product = product._replace(inner=product.inner // 2)
    # The last epilogue has no product to hide behind.
    tile = min(usable, key=lambda t: _cycles(properties, product, t) + t.rows * t.columns / 4)
    if product.activation or product.rotary:  # cuBLASLt would need another pass over the result
        return tile
    # A small one runs beside a weight gradient, and cuBLASLt's kernels would wait for each other's room.
    if product.kind == "grad_input" and product.flops < _SMALL_FLOPS and not product.fp8:
        return tile
    # Its bias and its addend cost cuBLASLt a tenth, and it is as good as ours once the inner loop is long.
    adds = product.bias or product.add
    if not adds and product.inner > 1024:
        return None
    full_rate, needed = product.flops / 4096 / properties.multiprocessors, 0.92 if adds else 0.95
    if product.residual and not product.norm:  # cuBLASLt would need a pass that we do not
        needed /= 1 + _PASS_AS_INNER / product.inner
    many = pairs(product, tile) > properties.multiprocessors // 2
    return tile if many and full_rate >= needed * _cycles(properties, product, tile) else None


def partial_rows(rows: int, tile_rows: int) -> int:
    return 8 * ceil_div(rows, 2 * tile_rows)


def scratch_size(extent: Extent) -> int:
    width = max(3 * extent.hidden, extent.inner)
    return 4 * width * max(partial_rows(extent.tokens, tile.rows) for tile in TILES)


@functools.cache
def _entry(product: Product, tile: Tile) -> Entry:
    subtiles = 1 + product.second_output + 2 * (product.add or _has_slopes(product))
    constants = {
        "ACTIVATION": ACTIVATIONS[product.activation],
        "ADD": product.add,
        "DROPOUT": product.dropout,
    }
    return entry("linear_hopper", product, tile, 64 * subtiles, **constants)


def linear_hopper(block: Block, product: Product, tile: Tile, x: Operands) -> None:
    maps = map(matrix_map, (x.second_input(product.kind), x.out, x.second_output(product.kind)))
    partial = None
    if _has_slopes(product):
        rows = partial_rows(product.rows, tile.rows)
        partial = bias_partial(block, rows, product.columns, x.dbias, x.accumulate)
    kernel, results = _entry(product.unsized, tile), (*maps, partial, *dropout_fields(x.dropout))
    launch(block, kernel, product, tile, x, *results, sums=partial is not None)
