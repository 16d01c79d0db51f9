"""Layers one after another, in memory that they share with the model around them."""

from collections.abc import Mapping, Sequence

from rawkernels._backend import Backend
from rawkernels._records import Array, Extent

from .._core.planner import BYTE, Buffer
from . import layer as core
from .config import LayerConfig, parameter_shapes
from .memory import plan_layer

#: The moments of a step. A model's own buffers take the layers' scratch at the three in between.
EMBED, LAYERS_FORWARD, HEAD, LAYERS_BACKWARD, EMBED_BACKWARD = range(5)

PerLayer = Sequence[Mapping[str, Array]]


def layer_prefixes(layers: int) -> list[str]:
    return [f"layers.{depth}." for depth in range(layers)]


def stack_shapes(config: LayerConfig, prefixes: Sequence[str]) -> dict[str, tuple[int, ...]]:
    return {prefix + name: shape for prefix in prefixes for name, shape in parameter_shapes(config).items()}


def per_layer(arrays: Mapping[str, Array], config: LayerConfig, prefixes: Sequence[str]) -> PerLayer:
    """Each layer's twelve arrays under their plain names."""
    return [{name: arrays[prefix + name] for name in parameter_shapes(config)} for prefix in prefixes]


class StackPlan:
    """The memory of a stack for one shape of batch. `buffers` go into the model's `Plan`."""

    def __init__(
        self, backend: Backend, config: LayerConfig, layers: int, extent: Extent, for_backward: bool
    ) -> None:
        self.backend, self.config, self.for_backward = backend, config, for_backward
        self.layer = plan_layer(backend, config, extent, for_backward)
        # A post-LN layer keeps its last norm's input, from which its output is cheap to make again.
        self.rebuilds_outputs = config.normalize_invertible and not config.pre_layer_norm
        keeps_outputs = for_backward and not self.rebuilds_outputs

        def memory(name: str, size: int, first: int, last: int) -> Buffer:
            return Buffer(f"stack.{name}", (size,), BYTE, first, last)

        def activations(name: str, count: int, first: int, last: int) -> list[Buffer]:
            shape = extent.tokens, extent.hidden
            return [Buffer(f"stack.{name}.{i}", shape, extent.dtype, first, last) for i in range(count)]

        # Between layers lie `layers - 1` arrays. Those that are not kept take turns in two buffers.
        turns = min(layers - 1, 2)
        self.outputs = layers - 1 if keeps_outputs else turns
        last = LAYERS_BACKWARD if keeps_outputs else LAYERS_FORWARD
        self.buffers = activations("y", self.outputs, LAYERS_FORWARD, last)
        self.buffers.append(memory("forward", self.layer.scratch.size, LAYERS_FORWARD, LAYERS_FORWARD))
        if for_backward:
            self.buffers += [
                memory("saved", layers * self.layer.saved.size, LAYERS_FORWARD, LAYERS_BACKWARD),
                memory("backward", self.layer.scratch.size, LAYERS_BACKWARD, LAYERS_BACKWARD),
                *activations("dy", turns, LAYERS_BACKWARD, LAYERS_BACKWARD),
            ]
            if self.rebuilds_outputs:
                self.buffers += activations("x", min(layers - 1, 1), LAYERS_BACKWARD, LAYERS_BACKWARD)


class Stack:
    """A `StackPlan` bound to the views of its buffers and to each layer's weights."""

    def __init__(self, plan: StackPlan, views: Mapping[str, Array], weights: PerLayer) -> None:
        backend, (saved, scratch) = plan.backend, plan.layer
        count = len(weights)
        kept: list[dict[str, Array]] = [{}] * count
        if plan.for_backward:
            blocks = (
                backend.view(views["stack.saved"], i * saved.size, (saved.size,), BYTE) for i in range(count)
            )
            kept = [saved.bind(backend, block) for block in blocks]

        def layers(memory: Array) -> list[core.Layer]:
            shared = scratch.bind(backend, memory)
            return [core.Layer(backend, plan.config, weights[i], shared | kept[i], i) for i in range(count)]

        self._forward = layers(views["stack.forward"])
        self._outputs = [views[f"stack.y.{i % plan.outputs}"] for i in range(count - 1)]
        self._rebuilds_outputs = plan.rebuilds_outputs
        if plan.for_backward:
            self._backward = layers(views["stack.backward"])
            self._gradients = [views[f"stack.dy.{i % 2}"] for i in range(count - 1)]
            self._inputs = self._outputs
            if plan.rebuilds_outputs:
                self._inputs = [views["stack.x.0"] for _ in range(count - 1)]

    def forward(self, tokens: core.Tokens, x: Array, y: Array) -> None:
        """y = the layers applied to x. Backward needs `x` as it is, but not `y`."""
        for layer, output in zip(self._forward, [*self._outputs, y], strict=True):
            core.forward(layer, tokens, x, output)
            x = output

    def backward(
        self, tokens: core.Tokens, x: Array, dy: Array, dx: Array, grads: PerLayer, accumulate: bool
    ) -> None:
        """dx and all `grads`."""
        for depth in reversed(range(len(self._backward))):
            self.backward_layer(depth, tokens, x, dy, dx, grads, accumulate)

    def backward_layer(
        self,
        depth: int,
        tokens: core.Tokens,
        x: Array,
        dy: Array,
        dx: Array,
        grads: PerLayer,
        accumulate: bool,
    ) -> None:
        """One layer's part of `backward`, for callers that send its gradients while the next one runs."""
        if depth:
            x, dx = self._inputs[depth - 1], self._gradients[depth - 1]
            if self._rebuilds_outputs:
                core.rebuild_output(self._backward[depth - 1], x)
        if depth < len(self._gradients):
            dy = self._gradients[depth]
        core.backward(self._backward[depth], tokens, x, dy, dx, grads[depth], accumulate)
