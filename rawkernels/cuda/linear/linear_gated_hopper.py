"""Launches linear_gated_hopper.cu and linear_grad_gated_hopper.cu."""

import functools

from ..block import Block
from ..kernel import Entry
from ..products import Operands, Product
from .activation import ACTIVATIONS
from .linear_pipeline import Tile, launch, outbox_entry, part_maps


def fits(product: Product, tile: Tile) -> bool:
    """Each half must have rows of whole 16 bytes. Backward wants the widest tile's registers."""
    if product.dropout:
        return False
    return product.columns % 16 == 0 if product.kind == "forward" else tile.columns <= 128


def _subtile(product: Product, tile: Tile) -> int:
    return 32 if product.kind == "forward" and tile.columns % 128 else 64


@functools.cache
def _entry(product: Product, tile: Tile) -> Entry:
    source, incoming = (
        ("linear_gated_hopper", 0) if product.kind == "forward" else ("linear_grad_gated_hopper", 4)
    )
    activation = ACTIVATIONS[product.activation]
    return outbox_entry(source, product, tile, _subtile(product, tile), incoming, ACTIVATION=activation)


def linear_gated_hopper(block: Block, product: Product, tile: Tile, x: Operands) -> None:
    if product.kind == "forward":
        matrices = [(x.out, 1), (x.preactivation, 2)]
    else:
        matrices = [(x.preactivation, 2), (x.out, 2), (x.rebuilt, 1)]
    maps = (one for matrix, parts in matrices for one in part_maps(matrix, parts, _subtile(product, tile)))
    launch(block, _entry(product.unsized, tile), product, tile, x, *maps)
