"""A stack whose layers differ gives what its layers give one by one."""

import numpy as np
import pytest
from support.closeness import assert_close

from rawkernels._dtypes import FLOAT32
from rawkernels.model import LayerConfig, TransformerLayer
from rawkernels.model._core.planner import BYTE, Plan
from rawkernels.model._layers.config import block_of
from rawkernels.model._layers.context import Tokens
from rawkernels.model._layers.memory import Sizes
from rawkernels.model._layers.stack import Stack, StackPlan
from rawkernels.model._layers.weights import Tensors

CONFIGS = [
    LayerConfig(48, 3, 40, pre_layer_norm=False, normalize_invertible=True),
    LayerConfig(48, 6, 200, causal=True, gelu="erf", gelu_checkpoint=True),
    LayerConfig(48, 2, 64, layer_norm_eps=0.1, pre_layer_norm=False, normalize_invertible=True),
    LayerConfig(48, 1, 8, pre_layer_norm=False),
]


@pytest.mark.parametrize("trained", [4, 3, 1])
def test_layers_that_differ(backend, trained):
    x, dy = (backend.asarray(a) for a in np.random.default_rng(0).standard_normal((2, 21, 48), np.float32))
    layers = [
        TransformerLayer(
            LayerConfig(**vars(config) | {"attn_dropout": 0, "hidden_dropout": 0}), backend, seed=i
        )
        for i, config in enumerate(CONFIGS)
    ]
    expected_y, expected_dx = x, dy
    for layer in layers:
        expected_y = layer(expected_y, lengths=[13, 8])
    for layer in reversed(layers):
        expected_dx = layer.backward(expected_dx)

    blocks = list(map(block_of, CONFIGS))
    grads = [{name: backend.zeros(shape) for name, shape in block.shapes.items()} for block in blocks]
    weights = [Tensors(layer.params, g).block(b) for layer, g, b in zip(layers, grads, blocks, strict=True)]
    plan = StackPlan(backend, blocks, Sizes(21, 2, 13, FLOAT32), trained)
    memory = Plan(plan.buffers)
    stack = Stack(plan, memory.bind(backend, backend.empty(memory.size, BYTE)))
    tokens = Tokens(backend.asarray(np.array([0, 13, 21], np.int32)), 13, None, None)
    y, dx = backend.empty(x.shape), backend.empty(x.shape) if trained == 4 else None
    stack.forward(weights, tokens, x, y)
    stack.backward(weights, tokens, x, dy, dx, accumulate=False)

    assert_close("y", backend.to_numpy(y), backend.to_numpy(expected_y), 1e-5)
    if dx is not None:
        assert_close("dx", backend.to_numpy(dx), backend.to_numpy(expected_dx), 1e-5)
    for depth, (layer, own) in enumerate(zip(layers, grads, strict=True)):
        for name, gradient in own.items():
            expected = backend.to_numpy(layer.grads[name]) * (depth >= 4 - trained)
            assert_close(f"{depth}.{name}", backend.to_numpy(gradient), expected, 1e-5)
