"""Launches linear_fp8_hopper.cu."""

import functools

from ..._fp8 import Fp8
from ..block import Block
from ..common.fp8 import fp8_fields, launch_again
from ..kernel import Entry
from ..products import Operands, Product
from .activation import ACTIVATIONS, bias_partial
from .linear_hopper import partial_rows
from .linear_pipeline import Tile, blocks_for, entry, matrix_map, product_fields

TILE = Tile(128, 128)
_WARPS = 8


@functools.cache
def _entry(product: Product, codes: bool, transposed: bool) -> Entry:
    panels = 4 if product.kind == "grad_input" else 3  # for each consumer, 64 bytes wide
    forms = {"CODES": codes, "TRANSPOSED": transposed}
    return entry(
        "linear_fp8_hopper", product, TILE, 64 * panels, ACTIVATION=ACTIVATIONS[product.activation], **forms
    )


def linear_fp8_hopper(block: Block, product: Product, x: Operands) -> None:
    out: Fp8 = x.out
    backward, blocks = product.kind == "grad_input", blocks_for(block, product, TILE)
    partial = None
    if backward:
        rows = partial_rows(product.rows, TILE.rows)
        partial = bias_partial(block, rows, product.columns, x.dbias, x.accumulate)
    maps = (
        matrix_map(x.preactivation, TILE.rows, box_bytes=128 if backward else 64),
        matrix_map(out.codes, TILE.rows, box_bytes=64),
        matrix_map(out.transposed, 64),
    )
    results = *maps, partial, *fp8_fields(block, out, _WARPS * blocks)
    kernel = _entry(product.unsized, out.codes is not None, out.transposed is not None)
    arguments = *product_fields(product, TILE, x), *results
    arrays = x.a, x.b, x.preactivation
    block.launch(kernel, blocks, *arguments, False, flops=product.flops, moved=arrays)
    launch_again(block, kernel, blocks, arguments)
