"""The sides of `benchmarks.cpu`. PyTorch is imported only where it is needed, since it starts threads."""

import itertools

import rawkernels
from rawkernels.model import TransformerLayer

from . import inputs
from .inputs import DROPOUT, LEARNING_RATE, WEIGHT_DECAY, Arrays, Shape
from .ours.adam import BETAS, EPS, expect_first_update
from .ours.device import fetch, open_backend, poisoned
from .ours.layers import layer_config
from .worker import Bench, Job, Loop

FP32 = "float32"


def our_layer(bench: Bench, shape: Shape) -> Loop:
    shape, backend = shape.scaled(bench.smoke), open_backend(bench)
    x, dy = (inputs.activations(shape, FP32, seed) for seed in (0, 1))

    class Pass:
        def __init__(self, backend: rawkernels.Backend) -> None:
            self.backend = backend
            self.layer = TransformerLayer(layer_config(shape), backend=backend, dtype=FP32, seed=0).train()
            self.layer.load_state_dict(inputs.layer_weights(shape, FP32))
            self.y, self.dx = (poisoned(backend, x.shape, FP32) for _ in range(2))

        def __call__(self) -> None:
            self.layer.forward(x, out=self.y)
            self.layer.backward(dy, out=self.dx)

        def results(self) -> Arrays:
            self()
            return fetch(self.backend, {"y": self.y, "x": self.dx, **self.layer.grads})

    timed, reference = Pass(backend), Pass(rawkernels.get_backend("numpy"))
    bench.expect_close("error from NumPy, with dropout", timed.results(), reference.results(), 1e-5)
    return Loop(timed, backend.synchronize)


def pytorch_layer(bench: Bench, shape: Shape) -> Loop:
    from .peers import formulas, tensors

    shape = shape.scaled(bench.smoke)
    x, dy = (inputs.activations(shape, FP32, seed) for seed in (0, 1))
    leaves = tensors.put_all(bench, inputs.layer_weights(shape, FP32) | {"x": x}, FP32)
    seed = tensors.put(bench, dy)

    def step() -> None:
        tensors.with_gradients(formulas.layer(leaves, leaves["x"], shape.heads, DROPOUT), seed, leaves)

    return tensors.loop(bench, step)


def our_adam(bench: Bench, size: int) -> Loop:
    backend, size = open_backend(bench), 1000 if bench.smoke else size
    gradient, weight = (inputs.normal((size,), seed, FP32) for seed in (0, 1))
    lists, steps = [[backend.zeros(size)] for _ in range(4)], itertools.count(1)
    backend.upload(gradient, lists[0][0])
    backend.upload(weight, lists[1][0])

    def step() -> None:
        rawkernels.multi_tensor_adam(
            65536, None, lists, LEARNING_RATE, *BETAS, EPS, next(steps), 1, 1, WEIGHT_DECAY
        )

    step()
    expect_first_update(bench, weight, gradient, backend.to_numpy(lists[1][0]))
    return Loop(step, backend.synchronize)


def pytorch_adam(bench: Bench, size: int) -> Loop:
    from .peers import pytorch, tensors

    gradient, weight = (inputs.normal((1000 if bench.smoke else size,), seed, FP32) for seed in (0, 1))
    parameter = tensors.put(bench, weight, grad=True)
    parameter.grad = tensors.put(bench, gradient)
    return tensors.loop(bench, pytorch.fused_adamw([parameter]).step)


def workspace(bench: Bench, shape: Shape) -> Job:
    layer = TransformerLayer(layer_config(shape), backend=open_backend(bench), dtype=FP32).train()
    return Job(lambda: bench.facts.update(kept_mb=layer.workspace_size(shape.batch, shape.length) / 1e6))
