"""A stack of layers on memory that a framework allocates anew for each call.

Its allocator hands out the same few addresses step after step, so views are cached by address. They
own nothing, and are used only while the tensor at that address is alive.
"""

import functools
import itertools
import json
import math
from collections.abc import Callable
from dataclasses import asdict
from typing import ParamSpec, TypeVar, cast

from rawkernels._backend import Backend
from rawkernels._dtypes import DType, wide
from rawkernels._records import Array, Extent

from .._core.planner import BYTE, Buffer, Plan
from .._layers.config import LayerConfig, parameter_shapes
from .._layers.stack import LAYERS_BACKWARD, LAYERS_FORWARD, PerLayer, Stack, StackPlan

P = ParamSpec("P")
T = TypeVar("T")

_STEP = 8  # values in 16 bytes of the narrowest type


def _recent(function: Callable[P, T]) -> Callable[P, T]:
    return cast("Callable[P, T]", functools.lru_cache(256)(function))


def config_text(config: LayerConfig) -> str:
    """An operator takes no objects, so the configuration travels as JSON."""
    return json.dumps(asdict(config))


@functools.cache
def parse_config(text: str) -> LayerConfig:
    return LayerConfig(**json.loads(text))


def gap_after(size: int) -> int:
    """How many zeros follow a parameter in the flat weights, to align the next."""
    return -size % _STEP


@functools.cache
def weight_offsets(config: LayerConfig) -> tuple[int, ...]:
    """Where each parameter starts in a layer's part of the flat weights, and last that part's size."""
    sizes = map(math.prod, parameter_shapes(config).values())
    return (0, *itertools.accumulate(size + gap_after(size) for size in sizes))


@_recent
def weight_views(backend: Backend, config: LayerConfig, layers: int, dtype: DType, address: int) -> PerLayer:
    """Flat weights, or their gradients, by layer and name."""
    *offsets, size = weight_offsets(config)
    return [
        {
            name: backend.wrap(address + (depth * size + offset) * dtype.itemsize, shape, dtype, None)
            for (name, shape), offset in zip(parameter_shapes(config).items(), offsets, strict=True)
        }
        for depth in range(layers)
    ]


class Layout:
    """A stack's buffers, split into those that are kept for backward and those that live for one pass."""

    def __init__(
        self,
        backend: Backend,
        config: LayerConfig,
        layers: int,
        extent: Extent,
        mask_shape: tuple[int, ...],
        for_backward: bool,
    ) -> None:
        self.backend, self.config, self.layers, self.dtype = backend, config, layers, extent.dtype
        self.stack = StackPlan(backend, config, layers, extent, for_backward)
        kept = [buffer for buffer in self.stack.buffers if buffer.first < buffer.last]
        mask = Buffer("mask", mask_shape, wide(extent.dtype), LAYERS_FORWARD, LAYERS_BACKWARD)
        self.saved = Plan(kept)
        self.scratch = Plan([mask, *(buffer for buffer in self.stack.buffers if buffer not in kept)])


cached_layout = _recent(Layout)


@_recent
def bind(layout: Layout, weights: int, saved: int, scratch: int) -> tuple[Stack, Array]:
    """The stack at these addresses, and room for its prepared mask."""
    backend = layout.backend
    views: dict[str, Array] = {}
    for plan, address in ((layout.saved, saved), (layout.scratch, scratch)):
        if plan.size:
            views |= plan.bind(backend, backend.wrap(address, (plan.size,), BYTE, None))
    per_layer = weight_views(backend, layout.config, layout.layers, layout.dtype, weights)
    return Stack(layout.stack, views, per_layer), views["mask"]
