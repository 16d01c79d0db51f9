"""Launches linear_rotary_hopper.cu."""

import functools

from ..block import Block
from ..kernel import Entry
from ..products import Operands, Product
from ..rows.heads import norm_fields
from .linear_pipeline import Tile, launch, matrix_map, outbox_entry


def fits(product: Product, tile: Tile) -> bool:
    """A tile must hold whole heads, and a thread both columns of a pair. A norm needs spare registers."""
    return tile.columns % product.rotary == product.rotary % 16 == 0 and not (
        product.norm and tile == (128, 192)
    )


@functools.cache
def _entry(product: Product, tile: Tile) -> Entry:
    return outbox_entry("linear_rotary_hopper", product, tile, 64, HEAD=product.rotary, NORM=product.norm)


def linear_rotary_hopper(block: Block, product: Product, tile: Tile, x: Operands) -> None:
    assert x.heads is not None and x.heads.rotary is not None
    first_key = x.heads.heads * product.rotary
    first_value = first_key + x.heads.kv_heads * product.rotary
    maps = matrix_map(x.out), matrix_map(x.preactivation)
    results = *maps, *x.heads.rotary, *norm_fields(x.head_norm), first_key, first_value
    launch(block, _entry(product.unsized, tile), product, tile, x, *results)
