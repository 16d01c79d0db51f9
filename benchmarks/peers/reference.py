"""What our results are checked against: PyTorch's autograd in fp32, without dropout."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec

import torch
from numpy.typing import NDArray

from ..inputs import UNSCORED, Arrays, Shape
from ..worker import Bench
from . import formulas
from .tensors import fetch, put, put_all, put_scored, with_gradients

P = ParamSpec("P")


def _frees_memory(function: Callable[P, Arrays]) -> Callable[P, Arrays]:
    """Other sides share the card, so PyTorch must not go on holding what a reference needed."""

    @functools.wraps(function)
    def wrapper(*arguments: P.args, **keywords: P.kwargs) -> Arrays:
        result = function(*arguments, **keywords)
        torch.cuda.empty_cache()
        return result

    return wrapper


@_frees_memory
def layer(
    bench: Bench,
    weights: Arrays,
    x: NDArray[Any],
    dy: NDArray[Any],
    heads: int,
    keys: NDArray[Any] | None = None,
    pre_layer_norm: bool = True,
    gelu: str = "tanh",
) -> Arrays:
    """The output and 13 gradients. With `keys`, only real tokens count, and they come back packed."""
    leaves = put_all(bench, weights | {"x": x}, "float32")
    mask = None if keys is None else put(bench, keys)
    y = formulas.layer(leaves, leaves["x"], heads, 0.0, mask, pre_layer_norm, gelu)
    result = fetch(with_gradients(y, put(bench, dy if keys is None else dy * keys[..., None]), leaves))
    return result if keys is None else result | {name: result[name][keys] for name in ("y", "x")}


@_frees_memory
def attention(bench: Bench, qkv: NDArray[Any], dy: NDArray[Any], heads: int) -> Arrays:
    leaves = put_all(bench, {"qkv": qkv}, "float32")
    return fetch(with_gradients(formulas.attention(leaves["qkv"], heads, 0.0), put(bench, dy), leaves))


@_frees_memory
def encoder(bench: Bench, weights: Arrays, x: NDArray[Any], shape: Shape) -> Arrays:
    layers = formulas.split_layers(put_all(bench, weights, "float32", grad=False), shape.layers)
    return fetch({"y": formulas.encoder(layers, put(bench, x), shape.heads)})


@_frees_memory
def masked_lm(bench: Bench, weights: Arrays, ids: NDArray[Any], labels: NDArray[Any], shape: Shape) -> Arrays:
    """The loss and every gradient, summed over a few sequences at a time to save memory."""
    w = put_all(bench, weights, "float32")
    layers, losses, scored = formulas.split_layers(w, shape.layers), [], (labels != UNSCORED).sum()
    for start in range(0, shape.batch, 4):
        part = slice(start, start + 4)
        rows, targets = put_scored(bench, labels[part])
        loss = formulas.masked_lm(w, layers, put(bench, ids[part]), rows, targets, shape.heads, 0.0)
        loss = loss * (len(rows) / float(scored))
        torch.autograd.backward(loss)
        losses.append(loss.detach())
    gradients = {name: tensor.grad for name, tensor in w.items() if tensor.grad is not None}
    return fetch({"loss": torch.stack(losses).sum(), **gradients})


@_frees_memory
def embed(bench: Bench, weights: Arrays, ids: NDArray[Any], shape: Shape) -> Arrays:
    """The loss and every gradient. To save memory, backward runs a few sequences again at a time."""
    w = put_all(bench, weights, "float32")
    layers, parts = formulas.split_layers(w, shape.layers), put(bench, ids).split(16)
    with torch.no_grad():
        vectors = torch.cat([formulas.vectors(w, layers, part, shape.heads, 0.0) for part in parts])
    loss = formulas.ranking(vectors.requires_grad_())
    for part, gradient in zip(parts, torch.autograd.grad(loss, vectors)[0].split(16), strict=True):
        torch.autograd.backward(formulas.vectors(w, layers, part, shape.heads, 0.0), gradient)
    gradients = {name: tensor.grad for name, tensor in w.items() if tensor.grad is not None}
    return fetch({"loss": loss.detach(), **gradients})
