"""A stack of equal blocks on memory that a framework allocates anew for each call.

Its allocator hands out the same few addresses step after step, so views are cached by address. They
own nothing, and are used only while the tensor at that address is alive.
"""

import functools
import json
from collections.abc import Callable, Container
from typing import ParamSpec, TypeVar, cast

from rawkernels._backend import Backend
from rawkernels._dtypes import FLOAT32, DType, wide
from rawkernels._records import Array

from .._core.layout import Slot, lay_out
from .._core.planner import BYTE, Buffer, Plan
from .._layers.block import Block, FeedForward, Recompute, SelfAttention
from .._layers.config import LayerConfig, block_of
from .._layers.fp8 import Scales, scales_shape
from .._layers.memory import Sizes
from .._layers.stack import LAYERS_BACKWARD, LAYERS_FORWARD, Stack, StackPlan
from .._layers.weights import BlockWeights, Tensors

P = ParamSpec("P")
T = TypeVar("T")


def _recent(function: Callable[P, T]) -> Callable[P, T]:
    return cast("Callable[P, T]", functools.lru_cache(256)(function))


def block_text(block: Block) -> str:
    """An operator takes no objects, so a block travels as JSON."""
    return json.dumps(block)


@functools.cache
def parse_block(text: str) -> Block:
    fields = json.loads(text)
    if isinstance(fields, dict):  # in a module that the first release pickled
        return block_of(LayerConfig(**fields))
    hidden, attention, feed_forward, pre_norm, eps, recompute, *rest = fields
    return Block(
        hidden,
        SelfAttention(*attention),
        FeedForward(*feed_forward),
        pre_norm,
        eps,
        Recompute(*recompute),
        *rest,
    )


@functools.cache
def block_slots(block: Block) -> tuple[dict[str, Slot], int]:
    """Where each tensor lies in a layer's part of the flat weights, and that part's size."""
    return lay_out(block.shapes)


def table_shape(block: Block, max_length: int) -> tuple[int, ...]:
    """Of the table that the layers share, as `DistanceBias.values` or `RelativeTable.values`."""
    if block.attention.distance_bias:
        return 2 * max_length, block.attention.heads
    return block.attention.relative_rows, block.hidden


class Layout:
    """A stack's buffers, split into those that are kept for backward and those that live for one pass."""

    def __init__(
        self,
        backend: Backend,
        block: Block,
        layers: int,
        sizes: Sizes,
        mask_shape: tuple[int, ...],
        for_backward: bool,
    ) -> None:
        self.backend, self.block, self.layers, self.dtype = backend, block, layers, sizes.dtype
        self.stack = StackPlan(backend, [block] * layers, sizes, layers if for_backward else 0)
        kept = [buffer for buffer in self.stack.buffers if buffer.first < buffer.last]
        mask = Buffer("mask", mask_shape, wide(sizes.dtype), LAYERS_FORWARD, LAYERS_BACKWARD)
        self.saved = Plan(kept)
        self.table_shape = table_shape(block, sizes.max_length)
        sums = Buffer("table_sums", self.table_shape, wide(sizes.dtype), LAYERS_BACKWARD, LAYERS_BACKWARD)
        own = [mask, sums] if for_backward and self.table_shape[0] else [mask]
        if block.fp8:
            own.append(Buffer("scales", scales_shape(layers), FLOAT32, LAYERS_FORWARD, LAYERS_BACKWARD))
        self.scratch = Plan([*own, *(buffer for buffer in self.stack.buffers if buffer not in kept)])


cached_layout = _recent(Layout)


@_recent
def bind(layout: Layout, saved: int, scratch: int) -> tuple[Stack, Array]:
    """The stack at these addresses, and room for its prepared mask."""
    backend = layout.backend
    views: dict[str, Array] = {}
    for plan, address in ((layout.saved, saved), (layout.scratch, scratch)):
        if plan.size:
            views |= plan.bind(backend, backend.wrap(address, (plan.size,), BYTE, None))
    return Stack(layout.stack, views, Scales(views.get("scales"))), views["mask"]


def bind_table(layout: Layout, weights: int) -> Array:
    """The shared table, which follows the layers in the flat weights or gradients at this address."""
    address = weights + layout.layers * block_slots(layout.block)[1] * layout.dtype.itemsize
    return layout.backend.wrap(address, layout.table_shape, layout.dtype, None)


def bind_table_sums(layout: Layout, scratch: int) -> Array:
    """Where the layers add up that table's gradient."""
    address = scratch + layout.scratch.offsets["table_sums"]
    return layout.backend.wrap(address, layout.table_shape, wide(layout.dtype), None)


@_recent
def _views(backend: Backend, block: Block, layers: int, dtype: DType, address: int) -> list[dict[str, Array]]:
    slots, size = block_slots(block)
    return [
        {
            name: backend.wrap(
                address + (depth * size + slot.offset) * dtype.itemsize, slot.shape, dtype, None
            )
            for name, slot in slots.items()
        }
        for depth in range(layers)
    ]


def bind_weights(
    layout: Layout, weights: int, grads: int | None = None, frozen: Container[str] = ()
) -> list[BlockWeights]:
    """Each layer's records, on the flat weights and gradients at these addresses.

    A `frozen` matrix gets no gradient. A vector's is a by-product of a kernel, and is written all the same.
    """
    stack = layout.backend, layout.block, layout.layers, layout.dtype
    dlayers = [
        {name: grad for name, grad in layer.items() if grad.ndim == 1 or name not in frozen}
        for layer in ([{}] * layout.layers if grads is None else _views(*stack, grads))
    ]
    pairs = zip(_views(*stack, weights), dlayers, strict=True)
    return [Tensors(*pair).block(layout.block) for pair in pairs]
