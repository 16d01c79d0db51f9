"""What a layer's passes work with beside its weights: its buffers, and what all layers share."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from rawkernels._backend import Backend
from rawkernels._fp8 import Fp8
from rawkernels._operations import Operations
from rawkernels._records import Array, Dropout, Rotary

from .block import Block

#: Each layer draws its dropout from sites of its own.
ATTENTION_WEIGHTS, ATTENTION_OUTPUT, FEED_FORWARD_OUTPUT, SITES_PER_LAYER = range(4)
#: Those that BERT lacks lie far beyond its last, so that its bits do not depend on them.
RELATIVE_TABLE, GATE = 2**16, 2**16 + 1


class DistanceBias(NamedTuple):
    values: Array  # as `Attention.distance_bias`
    gradient: Array | None  # of the wide type; each layer's backward adds to it


class RelativeTable(NamedTuple):
    values: Array  # [rows, hidden]
    row_of_distance: Array  # int32[2 · max_length], in the order of `Attention.distance_qk`
    order: Array  # its stable argsort
    gradient: Array | None  # of the wide type; each layer's backward adds to it, if it is wanted


class Tokens(NamedTuple):
    """What all layers of one pass share."""

    offsets: Array  # as in `Attention`
    max_length: int
    mask: Array | None  # prepared
    key: Array | None  # the dropout key; None turns dropout off
    rotary: Mapping[float, Rotary] = MappingProxyType({})  # by `SelfAttention.theta`
    distance_bias: DistanceBias | None = None
    relative: RelativeTable | None = None

    def dropout(self, probability: float, site: int) -> Dropout | None:
        return Dropout(probability, self.key, site) if probability and self.key is not None else None


class Layer(NamedTuple):
    """A block with its buffers."""

    backend: Backend
    block: Block
    buffers: Mapping[str, Array]  # both plans of `plan_layer`, bound
    depth: int  # its place in the stack
    fp8: Mapping[str, Fp8] = MappingProxyType({})  # the products' operands, if they are not plain buffers

    def operand(self, name: str) -> Array | None:
        """The buffer as a product reads it, and as a kernel that makes it for one writes it."""
        return self.fp8.get(name) or self.buffers.get(name)

    def to_operand(self, ops: Operations, name: str, values: Array) -> Array:
        """For values whose kernel does not write an `Fp8`."""
        if name not in self.fp8:
            return values
        ops.quantize([self.fp8[name]._replace(values=values)])
        return self.fp8[name]

    def dropout(self, tokens: Tokens, probability: float, site: int) -> Dropout | None:
        return tokens.dropout(probability, SITES_PER_LAYER * self.depth + site)
