"""The best PyTorch: `torch.compile` inside a CUDA graph, once for each of its attention kernels."""

import contextlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from .. import inputs
from ..inputs import DROPOUT, Shape
from ..worker import Bench, Loop
from . import formulas
from .tensors import device_of, expect_finite, loop, put, put_all, put_scored, with_gradients
from .training import autocast, update

KERNELS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}


def compiled(bench: Bench, function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(
        function, fullgraph=True, dynamic=False, backend="aot_eager" if bench.smoke else "inductor"
    )


def graphed(bench: Bench, kernel: str, step: Callable[[], Mapping[str, Tensor]]) -> Loop:
    """Replays of `step`, whose results must be finite after the last of them."""
    with contextlib.nullcontext() if bench.smoke else sdpa_kernel(KERNELS[kernel]):
        replay, outputs = (step, step()) if bench.smoke else _capture(bench, step)
    return loop(bench, replay, lambda: expect_finite(bench, outputs))


def _capture(
    bench: Bench, step: Callable[[], Mapping[str, Tensor]]
) -> tuple[Callable[[], object], Mapping[str, Tensor]]:
    # Compiling, tuning and the optimizer's first step cannot be captured. They run on the stream that
    # will be, because autograd ties each leaf to the stream on which it first saw it.
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    torch.cuda.reset_peak_memory_stats()  # the tuner's buffers are not the step's
    with torch.cuda.graph(graph, stream=stream):
        outputs = step()
    bench.facts["peak_gb"] = torch.cuda.max_memory_allocated() / 1e9

    def replay(step: object = step) -> None:  # the graph reads tensors that only `step` keeps alive
        graph.replay()

    return replay, outputs


def layer(
    bench: Bench,
    shape: Shape,
    kernel: str,
    uneven: bool = False,
    dtype: str = "bfloat16",
    dropout: float = DROPOUT,
) -> Loop:
    shape = shape.scaled(bench.smoke)
    weights = put_all(bench, inputs.layer_weights(shape, dtype), dtype)
    x = put(bench, inputs.activations(shape, dtype, 0), dtype, grad=True)
    dy = put(bench, inputs.activations(shape, dtype, 1), dtype)
    keys = put(bench, inputs.uneven_mask(shape)) if uneven else None
    forward, leaves = compiled(bench, formulas.layer), weights | {"x": x}
    return graphed(
        bench, kernel, lambda: with_gradients(forward(weights, x, shape.heads, dropout, keys), dy, leaves)
    )


def packed_layer(bench: Bench, shape: Shape) -> Loop:
    """Uneven lengths without padding. PyTorch's attention for them has no dropout and no CPU kernel."""
    from torch.nn.attention.varlen import varlen_attn  # PyTorch 2.10 and later

    shape = shape.scaled(bench.smoke)
    keys, weights = (
        inputs.uneven_mask(shape),
        put_all(bench, inputs.layer_weights(shape, "bfloat16"), "bfloat16"),
    )
    x, dy = (
        put(bench, inputs.activations(shape, "bfloat16", n)[keys], "bfloat16", grad=not n) for n in (0, 1)
    )
    lengths = keys.sum(axis=1).tolist()
    offsets = put(bench, np.cumsum([0, *lengths]), "int32")

    def attend(qkv: Tensor) -> Tensor:
        if bench.smoke:
            return torch.cat(
                [formulas.attention(part[None], shape.heads, 0)[0] for part in qkv.split(lengths)]
            )
        q, k, v = qkv.unflatten(1, (3, shape.heads, -1)).unbind(1)
        context: Any = varlen_attn(q, k, v, offsets, offsets, max(lengths), max(lengths))
        return context.flatten(1)  # type: ignore[no-any-return]

    forward, leaves = compiled(bench, formulas.layer_around), weights | {"x": x}
    return graphed(bench, "flash", lambda: with_gradients(forward(attend, weights, x, 0.0), dy, leaves))


def attention(bench: Bench, shape: Shape, kernel: str) -> Loop:
    """Q, K and V are separate tensors, so that nothing is timed but the attention kernels."""
    shape = shape.scaled(bench.smoke)

    def heads(seed: int) -> Tensor:
        values = put(bench, inputs.activations(shape, "bfloat16", seed), "bfloat16")
        return values.view(shape.batch, shape.length, shape.heads, -1).transpose(1, 2)

    q, k, v, dy = map(heads, range(4))
    leaves = {"q": q.requires_grad_(), "k": k.requires_grad_(), "v": v.requires_grad_()}
    return graphed(
        bench,
        kernel,
        lambda: with_gradients(F.scaled_dot_product_attention(q, k, v, None, DROPOUT), dy, leaves),
    )


def inference(bench: Bench, shape: Shape, kernel: str) -> Loop:
    shape = shape.scaled(bench.smoke)
    weights = put_all(bench, inputs.stack_weights(shape, "bfloat16"), "bfloat16", grad=False)
    layers = formulas.split_layers(weights, shape.layers)
    x = put(bench, inputs.activations(shape, "bfloat16", 0), "bfloat16")
    forward = compiled(bench, formulas.encoder)
    with torch.no_grad():
        return graphed(bench, kernel, lambda: {"y": forward(layers, x, shape.heads)})


def fused_adamw(parameters: Iterable[Any], **options: Any) -> torch.optim.Optimizer:
    defaults: dict[str, Any] = {"lr": inputs.LEARNING_RATE, "weight_decay": inputs.WEIGHT_DECAY}
    return torch.optim.AdamW(parameters, fused=True, **defaults | options)


def whole_step(
    bench: Bench, shape: Shape, kernel: str, ends: Mapping[str, Tensor], formula: Any, *arguments: Any
) -> Loop:
    """Forward under autocast, backward, clipping and fused AdamW on fp32 weights, all in one graph.

    `formula` takes the embeddings and the head, the layers, and then `arguments`.
    """
    ends = put_all(bench, ends, "float32")
    stack = put_all(bench, inputs.stack_weights(shape, "float32"), "float32")
    layers, parameters = formulas.split_layers(stack, shape.layers), [*ends.values(), *stack.values()]
    return training_step(bench, kernel, parameters, formula, ends, layers, *arguments)


def training_step(bench: Bench, kernel: str, parameters: list[Tensor], formula: Any, *arguments: Any) -> Loop:
    optimizer = fused_adamw(parameters, capturable=not bench.smoke)
    forward = compiled(bench, formula)

    def step() -> dict[str, Tensor]:
        with autocast(bench):
            loss = forward(*arguments)
        update(loss, parameters, optimizer, inputs.MAX_GRAD_NORM)
        return {"loss": loss.detach()}

    return graphed(bench, kernel, step)


def masked_lm_step(bench: Bench, shape: Shape, kernel: str) -> Loop:
    shape = shape.scaled(bench.smoke)
    ids, labels = inputs.masked_batch(shape)
    arguments = put(bench, ids), *put_scored(bench, labels), shape.heads, DROPOUT
    return whole_step(bench, shape, kernel, formulas.masked_lm_ends(shape), formulas.masked_lm, *arguments)


def embed_step(bench: Bench, shape: Shape, kernel: str) -> Loop:
    shape = shape.scaled(bench.smoke, 8)
    ends = {name: tensor for name, tensor in formulas.masked_lm_ends(shape).items() if "head." not in name}
    ids = put(bench, inputs.paired_batch(shape)[0])
    return whole_step(bench, shape, kernel, ends, formulas.embed, ids, shape.heads, DROPOUT)


def adam_parameters(bench: Bench, tensors: str) -> list[Tensor]:
    """Each with its own allocation, and a gradient."""
    torch.manual_seed(0)
    sizes = inputs.adam_sizes(tensors, bench.smoke)
    parameters = [torch.randn(size, device=device_of(bench), requires_grad=True) for size in sizes]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    return parameters


def adam(bench: Bench, tensors: str) -> Loop:
    return loop(bench, fused_adamw(adam_parameters(bench, tensors)).step)
