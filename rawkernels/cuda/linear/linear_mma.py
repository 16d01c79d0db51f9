"""Launches the products on linear_mma.cuh."""

import functools
from typing import Any, NamedTuple

from ..._dtypes import FLOAT32, DType, as_dtype
from ..._records import Extent
from ..._rounding import ceil_div
from ..block import Block
from ..common.multiplier import has_async_copies, matrix_bytes, multiplier_constants, multiplier_for
from ..compiler import variant
from ..device import AMPERE, HOPPER, TURING, Properties
from ..kernel import ELEMENTS, Entry
from ..products import Operands, Product
from .activation import ACTIVATIONS, bias_partial


class Tile(NamedTuple):
    rows: int
    columns: int

    def __str__(self) -> str:
        return f"mma:{self.rows}x{self.columns}"


TILES = Tile(128, 128), Tile(128, 256)

_STEP_BYTES, _WARP_COLUMNS = 64, 64  # the first of each row
_MOST_STAGES = 5


def _has_epilogue(product: Product) -> bool:
    """Without one there is nothing to gain over cuBLASLt."""
    if product.rotary:
        return product.rotary in (16, 32, 64) and not product.norm
    halves = 2 if product.gated and product.kind == "forward" else 1
    return product.activation is not None and not product.dropout and product.columns % (8 * halves) == 0


def tiles(properties: Properties, product: Product) -> tuple[Tile, ...]:
    """Those that can compute it. Rows must be multiples of 16 bytes."""
    if not _has_epilogue(product) or product.fp8 or product.inner % 8:
        return ()
    if product.dtype == "float32":  # cuBLASLt has no split products, but multiply-adds and plain TF32
        splits = multiplier_for(properties, FLOAT32) == "SPLIT_TF32" and not properties.allow_tf32
        return TILES[:1] if splits else ()
    # Turing's copies wait in registers, and the threads of a narrow tile have too few for their share.
    return {AMPERE: TILES, TURING: TILES[1:], HOPPER: ()}[properties.family]


def default_tile(properties: Properties, product: Product) -> Tile | None:
    """None where cuBLASLt and a pass of its own may be faster, which only the tuner can tell.

    The slope's pass moves four arrays, so fusing it pays even against a cuBLASLt that has wgmma.
    """
    tile = TILES[0]
    pays = product.kind == "grad_input" or product.dtype == "float32"
    fills = _blocks(product, tile) >= 2 * properties.multiprocessors
    return tile if pays and fills and tile in tiles(properties, product) else None


def _warp_rows(dtype: DType) -> int:
    """Split operands leave registers for only half the sums."""
    return 128 // dtype.itemsize


def _blocks(product: Product, tile: Tile) -> int:
    return ceil_div(product.rows, tile.rows) * ceil_div(product.columns, tile.columns)


def scratch_size(extent: Extent) -> int:
    return 4 * max(3 * extent.hidden, extent.inner) * ceil_div(extent.tokens, _warp_rows(extent.dtype))


@functools.cache
def _entry(properties: Properties, product: Product, tile: Tile) -> Entry:
    backward, dtype = product.kind == "grad_input", as_dtype(product.dtype)
    threads = 32 * tile.rows * tile.columns // (_warp_rows(dtype) * _WARP_COLUMNS)
    inner = _STEP_BYTES // dtype.itemsize
    weight = (inner, tile.columns) if backward else (tile.columns, inner)
    stage = matrix_bytes(tile.rows, inner, dtype) + matrix_bytes(*weight, dtype)
    blocks = 256 // threads  # each thread needs all the registers that it can have
    fitting = properties.shared_bytes(blocks) // stage if has_async_copies(properties, dtype) else 2
    stages = max(2, min(fitting, _MOST_STAGES))
    activation = {"ACTIVATION": ACTIVATIONS[product.activation], "SECOND_OUTPUT": product.second_output}
    source = variant(
        "linear_rotary_mma" if product.rotary else "linear_gated_mma" if product.gated else "linear_mma",
        **({"HEAD": product.rotary} if product.rotary else activation),
        ELEMENT=ELEMENTS[dtype],
        BACKWARD=backward,
        PAIRED=product.gated and not backward,
        TILE_M=tile.rows,
        TILE_N=tile.columns,
        TILE_K=inner,
        WARP_M=_warp_rows(dtype),
        STAGES=stages,
        BLOCKS=blocks,
        **multiplier_constants(properties, dtype, stages * stage),
    )
    return Entry(source, threads, shared=stages * stage)


def _results(block: Block, product: Product, x: Operands) -> tuple[Any, ...]:
    """The fields of the source's `struct Results`."""
    if x.heads is not None and x.heads.rotary is not None:
        return x.out, *x.heads.rotary, (x.heads.heads + x.heads.kv_heads) * product.rotary
    if product.gated:
        return x.preactivation, x.rebuilt, x.out
    partial = None
    if product.kind == "grad_input":
        rows = ceil_div(product.rows, _warp_rows(x.out.dtype))
        partial = bias_partial(block, rows, product.columns, x.dbias, x.accumulate)
    return x.preactivation, x.rebuilt, x.out, partial


def linear_mma(block: Block, product: Product, tile: Tile, x: Operands) -> None:
    entry = _entry(block.properties, product.unsized, tile)
    arguments = x.a, x.b, x.bias, product.rows, product.columns, product.inner, *_results(block, product, x)
    block.launch(entry, _blocks(product, tile), *arguments, flops=product.flops)
