"""Blocks one after another, in memory that they share with the model around them."""

from collections.abc import Mapping, Sequence

from rawkernels._backend import Backend
from rawkernels._records import Array

from .._core.layout import Shapes
from .._core.planner import BYTE, Buffer
from . import layer as core
from .block import Block
from .context import Layer, Tokens
from .fp8 import Scales, bind_operands
from .memory import Sizes, plan_layer
from .weights import BlockWeights

#: The moments of a step. A model's own buffers take the layers' scratch at the three in between.
EMBED, LAYERS_FORWARD, HEAD, LAYERS_BACKWARD, EMBED_BACKWARD = range(5)


def layer_prefixes(layers: int) -> list[str]:
    return [f"layers.{depth}." for depth in range(layers)]


def stack_shapes(blocks: Sequence[Block], prefixes: Sequence[str]) -> Shapes:
    pairs = zip(blocks, prefixes, strict=True)
    return {prefix + name: shape for block, prefix in pairs for name, shape in block.shapes.items()}


class StackPlan:
    """The memory of a stack for one shape of batch. `buffers` go into the model's `Plan`.

    Backward runs through the last `trained` layers. The others keep nothing.
    """

    def __init__(self, backend: Backend, blocks: Sequence[Block], sizes: Sizes, trained: int) -> None:
        self.backend, self.blocks, self.sizes = backend, blocks, sizes
        self.lowest = len(blocks) - trained
        kinds = [(block, depth >= self.lowest) for depth, block in enumerate(blocks)]
        plans = {(block, keep): plan_layer(backend, block, sizes, keep) for block, keep in set(kinds)}
        self.layers = [plans[kind] for kind in kinds]
        buffers: dict[str, Buffer] = {}

        def add(name: str, first: int, last: int, size: int | None = None) -> str:
            """`size` bytes, or an array of hidden states. A name that comes again is the same buffer."""
            shape, dtype = (
                ((sizes.tokens, blocks[0].hidden), sizes.dtype) if size is None else ((size,), BYTE)
            )
            return buffers.setdefault(name, Buffer(f"stack.{name}", shape, dtype, first, last)).name

        # For each array between two layers: where forward puts it, where backward finds it, and its gradient.
        self.outputs: list[str] = []
        self.inputs: dict[int, str] = {}
        self.gradients: dict[int, str] = {}
        for depth in range(1, len(blocks)):
            if depth >= self.lowest and blocks[depth].needs_input_again and not self.rebuilds_input(depth):
                self.outputs.append(add(f"x.{depth}", LAYERS_FORWARD, LAYERS_BACKWARD))
                self.inputs[depth] = self.outputs[-1]
            else:
                self.outputs.append(add(f"passing.{depth % 2}", LAYERS_FORWARD, LAYERS_FORWARD))
            if self.passes_codes(depth):
                add("codes", LAYERS_FORWARD, LAYERS_FORWARD, sizes.tokens * blocks[0].hidden)
            elif self.rebuilds_input(depth):
                self.inputs[depth] = add("x_again", LAYERS_BACKWARD, LAYERS_BACKWARD)
            if depth > self.lowest:
                self.gradients[depth] = add(f"dx.{depth % 2}", LAYERS_BACKWARD, LAYERS_BACKWARD)

        scratch = max(plan.scratch.size for plan in plans.values())
        add("forward", LAYERS_FORWARD, LAYERS_FORWARD, scratch)
        if trained:
            add("saved", LAYERS_FORWARD, LAYERS_BACKWARD, sum(plan.saved.size for plan in self.layers))
            add("backward", LAYERS_BACKWARD, LAYERS_BACKWARD, scratch)
        self.buffers = list(buffers.values())

    @property
    def for_backward(self) -> bool:
        return self.lowest < len(self.blocks)

    def passes_codes(self, depth: int) -> bool:
        """Whether the norm that ends the layer below writes this one's first operand."""
        block = self.blocks[depth]
        return depth > 0 and block.fp8 and not block.pre_norm and not self.blocks[depth - 1].pre_norm

    def rebuilds_input(self, depth: int) -> bool:
        """A post-norm layer keeps its last norm's input, from which the next layer's is cheap to make."""
        below = self.blocks[depth - 1]
        needed = depth > self.lowest and self.blocks[depth].needs_input_again
        return needed and below.recompute.norms and not below.pre_norm


class Stack:
    """A `StackPlan` bound to the views of its buffers. FP8 blocks need `scales`."""

    def __init__(self, plan: StackPlan, views: Mapping[str, Array], scales: Scales | None = None) -> None:
        self._plan, self._views, backend = plan, views, plan.backend
        kept: list[dict[str, Array]] = [{} for _ in range(plan.lowest)]
        offset = 0
        for saved, _ in plan.layers[plan.lowest :]:
            kept.append(saved.bind(backend, backend.view(views["stack.saved"], offset, (saved.size,), BYTE)))
            offset += saved.size

        def layer(depth: int, buffers: Mapping[str, Array]) -> Layer:
            block, (tokens, _, _, dtype) = plan.blocks[depth], plan.sizes
            if not block.fp8:
                return Layer(backend, block, buffers, depth)
            assert scales is not None
            if plan.passes_codes(depth):  # the two layers' scratch may be laid out differently
                buffers = {**buffers, "attn_in.codes": views["stack.codes"].reshape(tokens, block.hidden)}
            return Layer(
                backend, block, buffers, depth, bind_operands(block, tokens, dtype, buffers, scales, depth)
            )

        def layers(memory: Array, depths: range) -> dict[int, Layer]:
            plans = {plan.layers[depth].scratch for depth in depths}
            scratch = {each: each.bind(backend, memory) for each in plans}
            return {
                depth: layer(depth, scratch[plan.layers[depth].scratch] | kept[depth]) for depth in depths
            }

        self._forward = layers(views["stack.forward"], range(len(kept)))
        self._backward = layers(views.get("stack.backward"), range(plan.lowest, len(kept)))

    def round_weights(self, weights: Sequence[BlockWeights]) -> None:
        """Write the `Block.fp8_copies`. It takes forward's scratch."""
        for layer, own in zip(self._forward.values(), weights, strict=True):
            core.round_weights(layer, own)

    def forward(self, weights: Sequence[BlockWeights], tokens: Tokens, x: Array, y: Array) -> None:
        """y = the layers applied to x. Backward through the first needs `x` as it is, but none needs `y`."""
        outputs = [*(self._views[name] for name in self._plan.outputs), y]
        for depth in filter(self._plan.passes_codes, self._forward):
            outputs[depth - 1] = self._forward[depth].fp8["attn_in"]._replace(values=outputs[depth - 1])
        for layer, own, output in zip(self._forward.values(), weights, outputs, strict=True):
            core.forward(layer, own, tokens, x, output)
            x = output

    def backward(
        self,
        weights: Sequence[BlockWeights],
        tokens: Tokens,
        x: Array,
        dy: Array,
        dx: Array | None,
        accumulate: bool,
    ) -> None:
        """The weights' gradients, and `dx` if it is wanted, which needs backward through all layers."""
        for depth in reversed(self._backward):
            self.backward_layer(depth, weights, tokens, x, dy, dx, accumulate)

    def backward_layer(
        self,
        depth: int,
        weights: Sequence[BlockWeights],
        tokens: Tokens,
        x: Array,
        dy: Array,
        dx: Array | None,
        accumulate: bool,
    ) -> None:
        """One layer's part of `backward`, for callers that send its gradients while the next one runs."""
        plan, views = self._plan, self._views
        if depth:
            x = views[plan.inputs[depth]] if depth in plan.inputs else None
            dx = views[plan.gradients[depth]] if depth > plan.lowest else None
            if plan.rebuilds_input(depth):
                layer = self._backward[depth]
                x = layer.fp8["attn_in_again"] if plan.passes_codes(depth) else x
                core.rebuild_input(layer, self._backward[depth - 1], weights[depth - 1], x)
        if depth + 1 in plan.gradients:
            dy = views[plan.gradients[depth + 1]]
        core.backward(self._backward[depth], weights[depth], tokens, x, dy, dx, accumulate)
