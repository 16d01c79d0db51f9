"""Launches the sources on linear_codes.cuh: linear_fp8_hopper.cu, and its two for gates."""

import functools
from typing import Any

from ..._fp8 import Fp8
from ..block import Block
from ..common.fp8 import fp8_fields, launch_again
from ..device import HOPPER, Properties
from ..kernel import Entry
from ..products import Operands, Product
from .activation import ACTIVATIONS, bias_partial
from .linear_hopper import partial_rows
from .linear_pipeline import Tile, blocks_for, entry, matrix_map, part_maps, product_fields

TILE = Tile(128, 128)
_WARPS = 8

#: By whether it is gated and backward: the source, and how many panels of codes its `Staging` would hold.
_SOURCES = {
    (False, False): ("linear_fp8_hopper", 3),
    (False, True): ("linear_fp8_hopper", 4),
    (True, False): ("linear_gated_fp8_hopper", 6),
    (True, True): ("linear_grad_gated_fp8_hopper", 7),
}


def fits(properties: Properties, product: Product, x: Operands) -> bool:
    """Few gates have dropout or a bias."""
    return properties.family == HOPPER and not (product.gated and (product.dropout or x.dbias is not None))


@functools.cache
def _entry(product: Product, codes: bool, transposed: bool) -> Entry:
    source, panels = _SOURCES[product.gated, product.kind == "grad_input"]
    forms = {"CODES": codes, "TRANSPOSED": transposed}
    return entry(source, product, TILE, 64 * panels, ACTIVATION=ACTIVATIONS[product.activation], **forms)


def _code_maps(out: Fp8, parts: int) -> list[bytes]:
    """A `struct CodeMaps` for each of its equal parts."""
    maps, columns = list[bytes](), out.shape[1] // parts
    for i, by_rows in enumerate(part_maps(out.codes, parts, 32, TILE.rows)):
        transposed = None if out.transposed is None else out.transposed[i * columns : (i + 1) * columns]
        maps += by_rows, matrix_map(transposed, 64)
    return maps


def _results(block: Block, product: Product, x: Operands) -> tuple[Any, ...]:
    """The fields of the source's `struct Results`, up to its `out`."""
    backward = product.kind == "grad_input"
    if product.gated and backward:
        rebuilt, scale = (None, None) if x.rebuilt is None else (x.rebuilt.transposed, x.rebuilt.scale)
        return *part_maps(x.preactivation, 2, 64), *_code_maps(x.out, 2), matrix_map(rebuilt, 64), scale
    if product.gated:
        return *part_maps(x.preactivation, 2, 64, TILE.rows), *_code_maps(x.out, 1)
    partial = None
    if backward:
        rows = partial_rows(product.rows, TILE.rows)
        partial = bias_partial(block, rows, product.columns, x.dbias, x.accumulate)
    slopes = matrix_map(x.preactivation, TILE.rows, box_bytes=128 if backward else 64)
    return slopes, *_code_maps(x.out, 1), partial


def linear_fp8_hopper(block: Block, product: Product, x: Operands) -> None:
    out: Fp8 = x.out
    kernel = _entry(product.unsized, out.codes is not None, out.transposed is not None)
    blocks = blocks_for(block, product, TILE)
    results = *_results(block, product, x), *fp8_fields(block, out, _WARPS * blocks)
    arguments = *product_fields(product, TILE, x), *results
    if block.device.timeline:
        block.device.timeline.describe_next(f"{product} [{kernel.function}]")
    moved = x.a, x.b, x.preactivation, x.rebuilt and x.rebuilt.transposed
    block.launch(kernel, blocks, *arguments, False, flops=product.flops, moved=moved)
    launch_again(block, kernel, blocks, arguments)
