"""Launches linear_mma.cu."""

import functools
from typing import NamedTuple

from ..._dtypes import as_dtype
from ..._records import Extent
from ..._rounding import ceil_div
from ..block import Block
from ..common.multiplier import has_async_copies, matrix_bytes, multiplier_constants
from ..compiler import variant
from ..device import AMPERE, HOPPER, Properties
from ..kernel import ELEMENTS, Entry
from ..products import Operands, Product
from .activation import ACTIVATIONS, bias_partial


class Tile(NamedTuple):
    rows: int
    columns: int

    def __str__(self) -> str:
        return f"mma:{self.rows}x{self.columns}"


TILES = Tile(128, 128), Tile(128, 256)

_TILE_K, _WARP_SIDE = 32, 64
_MOST_STAGES = 5


def supports(properties: Properties, product: Product) -> bool:
    """Without an activation there is nothing to gain over cuBLASLt. Rows must be multiples of 16 bytes."""
    known = product.activation is not None and not product.gated and product.dtype != "float32"
    return properties.family != HOPPER and known and product.columns % 8 == product.inner % 8 == 0


def tiles(properties: Properties) -> tuple[Tile, ...]:
    """Turing's copies wait in registers, and the threads of a narrow tile have too few for their share."""
    return TILES if properties.family == AMPERE else TILES[1:]


def default_tile(properties: Properties, product: Product) -> Tile | None:
    """None where cuBLASLt and a pass of its own may be faster, which only the tuner can tell.

    The slope's pass moves four arrays, so fusing it pays even against a cuBLASLt that has wgmma.
    """
    tile = TILES[0]
    fills = _blocks(product, tile) >= 2 * properties.multiprocessors
    return tile if product.kind == "grad_input" and properties.family == AMPERE and fills else None


def _blocks(product: Product, tile: Tile) -> int:
    return ceil_div(product.rows, tile.rows) * ceil_div(product.columns, tile.columns)


def scratch_size(extent: Extent) -> int:
    return 4 * max(3 * extent.hidden, extent.inner) * ceil_div(extent.tokens, _WARP_SIDE)


@functools.cache
def _entry(properties: Properties, product: Product, tile: Tile) -> Entry:
    backward, dtype = product.kind == "grad_input", as_dtype(product.dtype)
    threads = 32 * tile.rows * tile.columns // _WARP_SIDE**2
    weight = (_TILE_K, tile.columns) if backward else (tile.columns, _TILE_K)
    stage = matrix_bytes(tile.rows, _TILE_K, dtype) + matrix_bytes(*weight, dtype)
    blocks = 256 // threads  # each thread needs all the registers that it can have
    fitting = properties.shared_bytes(blocks) // stage if has_async_copies(properties, dtype) else 2
    stages = max(2, min(fitting, _MOST_STAGES))
    source = variant(
        "linear_mma",
        ELEMENT=ELEMENTS[dtype],
        ACTIVATION=ACTIVATIONS[product.activation],
        BACKWARD=backward,
        SECOND_OUTPUT=product.second_output,
        TILE_M=tile.rows,
        TILE_N=tile.columns,
        TILE_K=_TILE_K,
        STAGES=stages,
        BLOCKS=blocks,
        **multiplier_constants(properties, dtype, stages * stage),
    )
    return Entry(source, threads, shared=stages * stage)


def linear_mma(block: Block, product: Product, tile: Tile, x: Operands) -> None:
    partial = None
    if product.kind == "grad_input":
        rows = ceil_div(product.rows, _WARP_SIDE)
        partial = bias_partial(block, rows, product.columns, x.dbias, x.accumulate)
    entry = _entry(block.properties, product._replace(rows=0, columns=0, inner=0), tile)
    blocks = _blocks(product, tile)
    arrays = x.a, x.b, x.bias, x.preactivation, x.rebuilt, x.out, partial
    block.launch(entry, blocks, *arrays, product.rows, product.columns, product.inner, flops=product.flops)
