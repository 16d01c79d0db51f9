"""What follows a product: bias or addend, rounding and activation."""

import struct
from typing import NamedTuple

from .._records import Activation, Array
from .activation_backward import ACTIVATIONS
from .block import Block
from .stream import tensor_bytes


class Finish(NamedTuple):
    """preactivation = product + bias + add;  out = activation(preactivation)"""

    out: Array
    bias: Array | None = None
    add: Array | None = None
    preactivation: Array | None = None
    activation: Activation | None = None

    def packed(self) -> bytes:
        """A `Finish` of finish.hpp."""
        *arrays, activation = self
        return b"".join(map(tensor_bytes, arrays)) + struct.pack("q", ACTIVATIONS.index(activation))


def finish_product(block: Block, product: Array, finish: Finish) -> None:
    if product is not finish.out or any(step is not None for step in finish[1:]):
        rows = block.rows(*product.shape)
        block.launch("finish.finish_product", rows.teams, rows.packed, product, finish.packed(), keep=finish)
