"""What the launchers of the products on linear_pipeline.cuh share."""

from typing import Any, NamedTuple

from ..._dtypes import as_dtype
from ..._records import Array
from ..._rounding import ceil_div
from ..block import Block
from ..common.tensor_map import HOPPER_SHARED_BYTES, tensor_map
from ..compiler import variant
from ..kernel import ELEMENTS, Entry
from ..products import Operands, Product

_TILE_K = 64
_BARRIER_BYTES = 1024
_OUTBOX_COLUMNS = 128  # over all of a warp's outgoing subtiles


class Tile(NamedTuple):
    rows: int
    columns: int

    def __str__(self) -> str:
        return f"hopper:{self.rows}x{self.columns}"


def pairs(product: Product, tile: Tile) -> int:
    """Of tiles: a cluster takes one pair at a time."""
    return ceil_div(product.rows, 2 * tile.rows) * ceil_div(product.columns, tile.columns)


def entry(source: str, product: Product, tile: Tile, staged_columns: int, **constants: object) -> Entry:
    """Each of eight warps stages 16 rows of `staged_columns`. The ring gets the rest of shared memory."""
    free = HOPPER_SHARED_BYTES - 8 * 16 * staged_columns * 2 - _BARRIER_BYTES
    kernel = variant(
        source,
        ELEMENT=ELEMENTS[as_dtype(product.dtype)],
        BACKWARD=product.kind == "grad_input",
        FP8=product.fp8,
        PAIRED=product.gated and product.kind == "forward",
        SECOND_OUTPUT=product.second_output,
        TILE_M=tile.rows,
        TILE_N=tile.columns,
        STAGES=min(free // (2 * _TILE_K * (tile.rows + tile.columns)), 12),
        SHARED_BYTES=HOPPER_SHARED_BYTES,
        **constants,
    )
    return Entry(kernel, 384, shared=HOPPER_SHARED_BYTES)


def outbox_entry(
    source: str, product: Product, tile: Tile, subtile: int, incoming: int = 0, **constants: object
) -> Entry:
    """For a source on linear_outbox.cuh, whose warps also have room for `incoming` subtiles."""
    outbox = {"SUBTILE": subtile, "OUTBOX": _OUTBOX_COLUMNS // subtile}
    return entry(source, product, tile, _OUTBOX_COLUMNS + incoming * subtile, **outbox, **constants)


def matrix_map(matrix: Array | None, box_rows: int = 16, box_bytes: int = 128) -> bytes:
    """Two codes count as one value."""
    if matrix is None:
        return b""
    rows, row_bytes = matrix.shape[0], matrix.shape[1] * matrix.itemsize
    return tensor_map(matrix.data.ptr, (row_bytes // 2, rows), (row_bytes,), (box_bytes // 2, box_rows))


def part_maps(matrix: Array | None, parts: int, subtile: int, box_rows: int = 16) -> list[bytes]:
    """For subtiles of each of the equal parts that lie side by side in `matrix`. Two codes count as one."""
    if matrix is None:
        return [b""] * parts
    rows, columns = matrix.shape[0], matrix.shape[1] * matrix.itemsize // 2 // parts
    starts = (matrix.data.ptr + 2 * columns * part for part in range(parts))
    return [
        tensor_map(start, (columns, rows), (2 * columns * parts,), (subtile, box_rows)) for start in starts
    ]


def product_fields(product: Product, tile: Tile, x: Operands) -> tuple[Any, ...]:
    """Those of `struct Product`."""
    weight_rows = (tile.columns if product.kind == "forward" or product.fp8 else _TILE_K) // 2
    maps = matrix_map(x.a, tile.rows), matrix_map(x.b, weight_rows)
    inner = product.inner // 2 if product.fp8 else product.inner
    return *maps, x.bias, product.rows, product.columns, inner, *(x.scales or (None, None))


def blocks_for(block: Block, product: Product, tile: Tile) -> int:
    return 2 * min(pairs(product, tile), block.properties.multiprocessors // 2)


def launch(
    block: Block, kernel: Entry, product: Product, tile: Tile, x: Operands, *results: Any, sums: bool = False
) -> None:
    """`results` are the fields of the source's `struct Results`, and `sums` says that it leaves some."""
    arguments, blocks = (*product_fields(product, tile, x), *results), blocks_for(block, product, tile)
    moved = x.a, x.b, x.out, x.add, x.preactivation, x.rebuilt
    block.launch(kernel, blocks, *arguments, flops=product.flops, moved=moved, writes_no_sums=not sums)
