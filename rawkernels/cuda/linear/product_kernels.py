"""The kernels that can compute a product, by name: such as "cublaslt:0" or "hopper:128x192"."""

import functools

from ..._records import Array
from ..block import Block
from ..device import Device, Properties
from ..products import Operands, Product
from ..rows.add_norm import add_norm
from ..rows.heads import turn_heads
from . import linear_hopper, linear_mma
from .activation import activate, activation_backward
from .gate import gate, gate_backward
from .linear_gated_hopper import linear_gated_hopper
from .linear_pipeline import Tile
from .linear_rotary_hopper import linear_rotary_hopper

_HOPPER_TILES = {str(tile): tile for tile in linear_hopper.TILES}
_MMA_TILES = {str(tile): tile for tile in linear_mma.TILES}


def _plain(product: Product) -> Product:
    """The part that is left to cuBLASLt."""
    sizes = product.rows, product.columns, product.inner
    bare = Product(product.kind, *sizes, product.dtype, product.out_dtype, fp8=product.fp8)
    return bare if product.residual else bare._replace(bias=product.bias, add=product.add)


def candidates(device: Device, product: Product) -> list[str]:
    ours = *linear_hopper.tiles(device.properties, product), *linear_mma.tiles(device.properties, product)
    return [*map(str, ours), *(f"cublaslt:{i}" for i in range(device.cublas.algorithms(_plain(product))))]


@functools.lru_cache(maxsize=4096)
def default_kernel(properties: Properties, product: Product) -> str:
    """The fixed rule: it depends on nothing that is measured, so results repeat."""
    tile = linear_hopper.default_tile(properties, product) or linear_mma.default_tile(properties, product)
    return str(tile or "cublaslt:0")


def run(block: Block, product: Product, kernel: str, x: Operands, beside: bool = False) -> None:
    if kernel in _MMA_TILES:
        linear_mma.linear_mma(block, product, _MMA_TILES[kernel], x)
    elif kernel in _HOPPER_TILES:
        _run_on_hopper(block, product, _HOPPER_TILES[kernel], x)
    else:
        plain, algorithm = _plain_operands(block, product, x), int(kernel.removeprefix("cublaslt:"))

        def queue(stream: int) -> None:
            workspace = block.product_workspace(stream)
            block.device.cublas.multiply(_plain(product), algorithm, plain, workspace, stream)

        block.call("cublaslt", queue, x.a, x.b, plain.add, plain.out, flops=product.flops, beside=beside)
        _finish(block, product, x, plain.out)


def _run_on_hopper(block: Block, product: Product, tile: Tile, x: Operands) -> None:
    if product.gated:
        linear_gated_hopper(block, product, tile, x)
    elif product.rotary:
        linear_rotary_hopper(block, product, tile, x)
    else:
        linear_hopper.linear_hopper(block, product, tile, x)
        if product.norm:
            add_norm(block, x.out, norm=x.norm, out=x.normed, stats=x.stats)


def _plain_operands(block: Block, product: Product, x: Operands) -> Operands:
    """Those of `_plain(product)`."""
    if product.residual:
        return Operands(x.a, x.b, x.out, scales=x.scales)
    if product.second_output and (product.gated or (product.activation and product.kind == "forward")):
        return x._replace(out=x.second_output(product.kind))
    if product.gated:  # `out` has another shape
        return x._replace(out=block.take_array((product.rows, product.columns), x.out.dtype))
    return x


def _finish(block: Block, product: Product, x: Operands, plain: Array) -> None:
    """The pass that does the rest, after cuBLASLt has written `plain`."""
    activation, forward = product.activation, product.kind == "forward"
    if product.residual:
        norm = {"norm": x.norm, "out": x.normed, "stats": x.stats}
        add_norm(block, plain, bias=x.bias, dropout=x.dropout, residual=x.add, total=x.out, **norm)
    elif x.heads is not None:
        turn_heads(block, plain, x.heads, x.head_norm, x.preactivation)
    elif activation is None:
        return
    elif product.gated and forward:
        gate(block, plain, activation, x.dropout, x.out)
    elif product.gated:
        gate_backward(block, plain, x.preactivation, activation, x.dropout, x.out, x.rebuilt)
    elif forward:
        activate(block, plain, activation, x.out)
    else:
        activation_backward(
            block, plain, x.preactivation, activation, x.out, x.dbias, x.accumulate, x.rebuilt
        )
