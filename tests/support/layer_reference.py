"""The layer's formula in float64 PyTorch, given the same dropout bits, and inputs that exercise it."""

import itertools

import numpy as np
import torch
from torch.nn import functional

from rawkernels._dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from rawkernels._records import Dropout
from rawkernels.model import LayerConfig
from rawkernels.model._layers.config import parameter_shapes
from rawkernels.numpy.dropout import keep_rows, keep_scores

TOLERANCES = {FLOAT64: 1e-11, FLOAT32: 1e-4, FLOAT16: 3e-3, BFLOAT16: 2e-2}
MEMORY_FLAGS = "normalize_invertible", "gelu_checkpoint", "attn_dropout_checkpoint"

#: A layer whose output is each token plus the mean of the tokens it may see, and a sequence for it.
MEAN_CONFIG = LayerConfig(4, 1, 4, attn_dropout=0, hidden_dropout=0)
MEAN_WEIGHTS = {name: np.zeros(shape, np.float32) for name, shape in parameter_shapes(MEAN_CONFIG).items()}
MEAN_WEIGHTS["attn_qkvw"][8:] = MEAN_WEIGHTS["attn_ow"][:] = MEAN_WEIGHTS["inter_w"][:] = np.eye(4)
MEAN_WEIGHTS["attn_nw"][:] = MEAN_WEIGHTS["norm_w"][:] = 1
MEAN_INPUT = np.array([[[1, -1, 1, -1], [1, 1, -1, -1], [1, -1, -1, 1]]], np.float32)


def random_weights(config, dtype, random, prefixes=("",)):
    """Large enough that every term matters, and exact in `dtype`."""
    weights = {}
    for prefix, (name, shape) in itertools.product(prefixes, parameter_shapes(config).items()):
        values = random.standard_normal(shape, np.float32) * (shape[1] ** -0.5 if len(shape) == 2 else 0.2)
        weights[prefix + name] = (values + (name in ("attn_nw", "norm_w"))).astype(dtype)
    return weights


def _attend(config, qkv, start, mask, dropout):
    length, heads = len(qkv), config.num_heads
    q, k, v = qkv.reshape(length, 3, heads, -1).permute(1, 2, 0, 3)
    if mask is None and dropout is None:  # this form does not store the scores of long sequences
        context = functional.scaled_dot_product_attention(q[None], k[None], v[None], is_causal=config.causal)[
            0
        ]
    else:
        scores = q @ k.mT / q.shape[-1] ** 0.5 + (0 if mask is None else mask)
        if config.causal:
            scores = scores.masked_fill(torch.ones(length, length, dtype=bool).triu(1), -torch.inf)
        blind = scores.isneginf().all(dim=-1, keepdim=True)
        weights = scores.masked_fill(blind, 0).softmax(dim=-1) * ~blind
        if dropout:
            kept = keep_scores(dropout, range(heads), range(start, start + length), length)
            weights = weights * torch.tensor(kept) / (1 - dropout.probability)
        context = weights @ v
    return context.transpose(0, 1).reshape(length, -1)


def _layer(config, w, x, lengths, mask, key, depth):
    def site(number, probability):
        return Dropout(probability, key, 3 * depth + number) if key is not None and probability else None

    def drop(values, number):
        dropout = site(number, config.hidden_dropout)
        if dropout is None:
            return values
        return values * torch.tensor(keep_rows(dropout, *values.shape)) / (1 - dropout.probability)

    def norm(values, gain, shift):
        return functional.layer_norm(values, values.shape[1:], w[gain], w[shift], config.layer_norm_eps)

    def attention(values):
        qkv, starts = functional.linear(values, w["attn_qkvw"], w["attn_qkvb"]), np.cumsum([0, *lengths])
        contexts = [
            _attend(
                config,
                qkv[a:b],
                a,
                None if mask is None else mask[i % len(mask)],
                site(0, config.attn_dropout),
            )
            for i, (a, b) in enumerate(itertools.pairwise(starts))
            if a < b
        ]
        return drop(functional.linear(torch.cat(contexts), w["attn_ow"], w["attn_ob"]), 1)

    def feed_forward(values):
        inner = functional.linear(values, w["inter_w"], w["inter_b"])
        activated = functional.gelu(inner, approximate="tanh" if config.gelu == "tanh" else "none")
        return drop(functional.linear(activated, w["output_w"], w["output_b"]), 2)

    if config.pre_layer_norm:
        x = x + attention(norm(x, "norm_w", "norm_b"))
        return x + feed_forward(norm(x, "attn_nw", "attn_nb"))
    x = norm(x + attention(x), "attn_nw", "attn_nb")
    return norm(x + feed_forward(x), "norm_w", "norm_b")


def reference(config, weights, x, dy, mask=None, lengths=None, key=None, prefixes=("",)):
    """{"y": the output, "dx": its gradient, name: each parameter's gradient}, from NumPy arrays."""
    leaves = {
        name: torch.tensor(a.astype(float), requires_grad=True) for name, a in {**weights, "dx": x}.items()
    }
    if mask is not None:
        mask = np.where(mask, 0, -np.inf) if mask.dtype.kind in "biu" else mask.astype(float)
        mask = torch.tensor(mask[:, None, None] if mask.ndim == 2 else mask)
    lengths = [x.shape[1]] * len(x) if lengths is None else lengths
    y = leaves["dx"].reshape(-1, config.hidden_size)
    for depth, prefix in enumerate(prefixes):
        w = {name: leaves[prefix + name] for name in parameter_shapes(config)}
        y = _layer(config, w, y, lengths, mask, key, depth)
    y = y.reshape(x.shape)
    y.backward(torch.tensor(dy.astype(float)))
    return {"y": y.detach().numpy()} | {name: leaf.grad.numpy() for name, leaf in leaves.items()}
