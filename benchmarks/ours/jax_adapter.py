"""`rawkernels.model.jax`: the layer's output and all its gradients, under `jit`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rawkernels.model.jax import transformer_layer

from .. import inputs
from ..inputs import DROPOUT, Arrays, Shape
from ..worker import Bench, Loop
from .layers import TOLERANCE, layer_config


def layer(bench: Bench, shape: Shape) -> Loop:
    shape = shape.scaled(bench.smoke)
    jax.config.update("jax_platforms", "cpu" if bench.smoke else "cuda")
    weights = inputs.layer_weights(shape, "bfloat16")
    host_x, host_dy = (inputs.activations(shape, "bfloat16", seed) for seed in (0, 1))

    def prepare(dtype: str, dropout: float = DROPOUT) -> Callable[[], Any]:
        config = layer_config(shape, dropout)

        @jax.jit
        def both_ways(params: Any, x: jax.Array, dy: jax.Array, key: jax.Array) -> Any:
            y, pull_back = jax.vjp(
                lambda p, u: transformer_layer(p, u, None, config=config, key=key), params, x
            )
            gradients, dx = pull_back(dy)
            return {"y": y, "x": dx, **gradients}

        arrays = jax.tree.map(lambda array: jnp.asarray(array.astype(dtype)), (weights, host_x, host_dy))
        key = jax.random.key(0)
        return lambda: both_ways(*arrays, key)

    timed, last = prepare("bfloat16"), [None]

    def step() -> None:
        last[0] = timed()

    def results(work: Callable[[], Any]) -> Arrays:
        return {name: np.asarray(array) for name, array in work().items()}

    def check() -> None:
        bench.expect_close(
            "error from our fp32, with dropout", results(timed), results(prepare("float32")), TOLERANCE
        )
        if not bench.settings.ours_only:
            from ..peers import reference

            expected = reference.layer(bench, weights, host_x, host_dy, shape.heads)
            bench.expect_close(
                "error from PyTorch's fp32", results(prepare("bfloat16", 0)), expected, TOLERANCE
            )

    bench.check(check)
    return Loop(step, lambda: jax.block_until_ready(last))
