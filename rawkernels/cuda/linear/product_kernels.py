"""The kernels that can compute a product, by name: such as "cublaslt:0" or "hopper:128x192"."""

import functools

from ..block import Block
from ..device import HOPPER, Device, Properties
from ..products import Operands, Product
from ..rows.add_norm import add_norm
from . import linear_hopper, linear_mma
from .activation import activate, activation_backward

_HOPPER_TILES = {str(tile): tile for tile in linear_hopper.TILES}
_MMA_TILES = {str(tile): tile for tile in linear_mma.TILES}


def _plain(product: Product) -> Product:
    """The part that is left to cuBLASLt."""
    if product.residual:
        return product._replace(bias=False, add=False, dropout=False, norm=False)
    return product._replace(activation=None, second_output=False) if product.activation else product


def candidates(device: Device, product: Product) -> list[str]:
    ours = list(_HOPPER_TILES) if linear_hopper.supports(device.properties, product) else []
    if linear_mma.supports(device.properties, product):
        ours = [str(tile) for tile in linear_mma.tiles(device.properties)]
    return ours + [f"cublaslt:{i}" for i in range(device.cublas.algorithms(_plain(product)))]


@functools.lru_cache(maxsize=4096)
def default_kernel(properties: Properties, product: Product) -> str:
    """The fixed rule: it depends on nothing that is measured, so results repeat."""
    ours = linear_hopper if properties.family == HOPPER else linear_mma
    tile = ours.supports(properties, product) and ours.default_tile(properties, product)
    return str(tile) if tile else "cublaslt:0"


def run(block: Block, product: Product, kernel: str, x: Operands, beside: bool = False) -> None:
    if kernel in _MMA_TILES:
        linear_mma.linear_mma(block, product, _MMA_TILES[kernel], x)
        return
    if kernel in _HOPPER_TILES:
        linear_hopper.linear_hopper(block, product, _HOPPER_TILES[kernel], x)
        if product.norm:
            add_norm(block, x.out, norm=x.norm, out=x.normed, stats=x.stats)
        return

    forward = product.kind == "forward"
    plain = x._replace(out=x.preactivation) if forward and product.second_output else x
    if product.residual:
        plain = Operands(x.a, x.b, x.out)
    algorithm = int(kernel.removeprefix("cublaslt:"))

    def queue(stream: int) -> None:
        block.device.cublas.multiply(
            _plain(product), algorithm, plain, block.product_workspace(stream), stream
        )

    block.call("cublaslt", queue, x.a, x.b, plain.add, x.out, flops=product.flops, beside=beside)
    if product.residual:
        norm = {"norm": x.norm, "out": x.normed, "stats": x.stats}
        add_norm(block, x.out, bias=x.bias, dropout=x.dropout, residual=x.add, total=x.out, **norm)
    elif product.activation and forward:
        activate(block, plain.out, product.activation, x.out)
    elif product.activation:
        activation_backward(
            block, x.out, x.preactivation, product.activation, x.out, x.dbias, x.accumulate, x.rebuilt
        )
