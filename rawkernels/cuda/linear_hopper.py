"""Launches linear_hopper.cu."""

import functools

from .._dtypes import as_dtype
from .._records import Array, Extent
from .activation import ACTIVATIONS
from .block import Block
from .compiler import variant
from .device import HOPPER, Properties
from .kernel import ELEMENTS, Entry, ceil_div
from .products import Operands, Product
from .tensor_map import HOPPER_SHARED_BYTES, tensor_map

TILES = ((128, 192), (128, 128), (64, 256), (64, 192), (64, 128), (64, 64))

_TILE_K = 64
_EPILOGUE_BYTES = 65 << 10  # the patches and the barriers


def supports(properties: Properties, product: Product) -> bool:
    """The copy engine needs rows that are multiples of 16 bytes."""
    plain = product.kind != "grad_weight" and not product.add and product.dtype != "float32"
    return properties.family == HOPPER and plain and product.columns % 8 == product.inner % 8 == 0


def _pairs(product: Product, tile: tuple[int, int]) -> int:
    return ceil_div(product.rows, 2 * tile[0]) * ceil_div(product.columns, tile[1])


def default_tile(properties: Properties, product: Product) -> tuple[int, int]:
    """The one with the fewest estimated cycles: all of a block's products, and then its last epilogue."""

    def cycles(tile: tuple[int, int]) -> float:
        rows, columns = tile
        rounds = ceil_div(_pairs(product, tile), properties.multiprocessors // 2)
        multiply, load = rows * columns / 2048, (rows + columns / 2) / 18  # for each inner column
        return rounds * product.inner * max(multiply, load) + rows * columns / 6

    return min(TILES, key=cycles)


def _partial_rows(rows: int, tile_rows: int) -> int:
    return 8 * ceil_div(rows, 2 * tile_rows)


def scratch_size(extent: Extent) -> int:
    width = max(3 * extent.hidden, extent.inner)
    return 4 * width * max(_partial_rows(extent.tokens, rows) for rows, _ in TILES)


@functools.cache
def _entry(product: Product, tile: tuple[int, int]) -> Entry:
    source = variant(
        "linear_hopper",
        ELEMENT=ELEMENTS[as_dtype(product.dtype)],
        ACTIVATION=ACTIVATIONS[product.activation],
        BACKWARD=product.kind == "grad_input",
        EXTRA=product.extra,
        TILE_M=tile[0],
        TILE_N=tile[1],
        STAGES=min((HOPPER_SHARED_BYTES - _EPILOGUE_BYTES) // (2 * _TILE_K * sum(tile)), 8),
        SHARED_BYTES=HOPPER_SHARED_BYTES,
    )
    return Entry(source, 384, shared=HOPPER_SHARED_BYTES)


def _map(matrix: Array | None, box_rows: int) -> bytes:
    return b"" if matrix is None else tensor_map(matrix.data.ptr, matrix.shape[::-1], (64, box_rows))


def linear_hopper(block: Block, product: Product, tile: tuple[int, int], x: Operands) -> None:
    weight_rows = (tile[1] if product.kind == "forward" else _TILE_K) // 2
    maps = _map(x.a, tile[0]), _map(x.b, weight_rows), _map(x.pre, 16), _map(x.out, 16), _map(x.extra, 16)
    partial = None
    if x.dbias is not None:
        partial = block.partial_sums(_partial_rows(product.rows, tile[0]), x.dbias, x.accumulate)
    blocks = 2 * min(_pairs(product, tile), block.properties.multiprocessors // 2)
    arguments = *maps, x.bias, partial, product.rows, product.columns, product.inner
    entry = _entry(product._replace(rows=0, columns=0, inner=0), tile)
    block.launch(entry, blocks, *arguments, flops=product.flops, moved=x[:-1])
