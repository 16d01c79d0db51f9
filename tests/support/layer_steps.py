"""A tiny layer's batch, and one training step with all its results on the host."""

import numpy as np

from rawkernels.model import LayerConfig

CONFIG = LayerConfig(8, 2, attn_dropout=0, hidden_dropout=0)
X, DY = np.random.default_rng(0).standard_normal((2, 3, 5, 8), np.float32)


def host(layer, arrays):
    return {name: layer.backend.to_numpy(array) for name, array in arrays.items()}


def step(layer, x=X, dy=DY, y=None, dx=None, **options):
    """`y` and `dx` are the two calls' `out`."""
    y = layer.backend.to_numpy(layer.forward(x, out=y, **options))
    return {"y": y} | host(layer, {"dx": layer.backward(dy, out=dx), **layer.grads})
