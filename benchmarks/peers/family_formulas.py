"""Lean ModernBERT and Qwen3 on the weights of Transformers' modules. Layers of a kind share their code."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from ..worker import Bench
from .formulas import Weights
from .pytorch import compiled
from .tensors import device_of

RANKING_SCALE = 20

Turns = tuple[Tensor, Tensor]  # cosines and sines, [length, 1, head size / 2]
Attend = Callable[[Tensor, Tensor, Tensor], Any]


def _turns(bench: Bench, length: int, head_size: int, theta: float) -> Turns:
    frequencies = theta ** -(torch.arange(0, head_size, 2) / head_size)
    angles = (torch.arange(length)[:, None, None] * frequencies).to(device_of(bench))
    return angles.cos(), angles.sin()


def _turn(x: Tensor, turns: Turns) -> Tensor:
    (cos, sin), (u, w) = turns, x.chunk(2, dim=-1)
    return torch.cat([u * cos - w * sin, w * cos + u * sin], dim=-1)


def _attention(attend: Attend, q: Tensor, k: Tensor, v: Tensor, turns: Turns) -> Tensor:
    """All three are [batch, length, heads, head size]."""
    q, k, v = (x.to(v.dtype).transpose(1, 2) for x in (_turn(q, turns), _turn(k, turns), v))
    context: Tensor = attend(q, k, v)
    return context.transpose(1, 2).flatten(2)


def _in_window(bench: Bench, length: int, reach: int) -> Attend:
    if bench.smoke:  # FlexAttention has no backward on the CPU
        near = (torch.arange(length)[:, None] - torch.arange(length)).abs() <= reach
        return functools.partial(F.scaled_dot_product_attention, attn_mask=near)
    mask = create_block_mask(lambda _, __, i, j: (i - j).abs() <= reach, None, None, length, length, "cuda")
    return functools.partial(flex_attention, block_mask=mask)


def modernbert(bench: Bench, model: Any, ids: Tensor, rows: Tensor, labels: Tensor) -> Callable[[], Tensor]:
    """Masked LM. Only `rows`, which index the flattened tokens, go through the head."""
    config, length = model.config, ids.shape[1]
    heads, eps = config.num_attention_heads, config.norm_eps

    def norm(x: Tensor, gain: Tensor | None) -> Tensor:
        return x if gain is None else F.layer_norm(x, gain.shape, gain, None, eps)

    def block(w: Weights, x: Tensor, attend: Attend, turns: Turns) -> Tensor:
        qkv = F.linear(norm(x, w.get("attn_norm.weight")), w["attn.Wqkv.weight"])
        q, k, v = qkv.unflatten(2, (3, heads, -1)).unbind(2)
        x = x + F.linear(_attention(attend, q, k, v, turns), w["attn.Wo.weight"])
        gate, up = F.linear(norm(x, w["mlp_norm.weight"]), w["mlp.Wi.weight"]).chunk(2, dim=-1)
        return x + F.linear(F.gelu(gate) * up, w["mlp.Wo.weight"])

    def embed() -> Tensor:
        return norm(model.model.embeddings.tok_embeddings(ids), model.model.embeddings.norm.weight)

    def loss(x: Tensor) -> Tensor:
        scored = model.model.final_norm(x.flatten(0, 1).index_select(0, rows))
        return F.cross_entropy(model.decoder(model.head(scored)), labels)

    attends: dict[str, Attend] = {
        "full_attention": F.scaled_dot_product_attention,
        "sliding_attention": _in_window(bench, length, config.local_attention // 2),
    }
    turns = {
        kind: _turns(bench, length, config.hidden_size // heads, config.rope_parameters[kind]["rope_theta"])
        for kind in attends
    }
    layers = [dict(layer.named_parameters()) for layer in model.model.layers]
    first, each, last = (compiled(bench, part) for part in (embed, block, loss))

    def forward() -> Tensor:
        x = first()
        for w, kind in zip(layers, config.layer_types, strict=True):
            x = each(w, x, attends[kind], turns[kind])
        result: Tensor = last(x)
        return result

    return forward


def ranking_loss(hidden: Tensor) -> Tensor:
    """Of mean vectors: each text of the first half must pick its own from the second."""
    anchors, positives = F.normalize(hidden.float().mean(dim=1)).chunk(2)
    with torch.autocast(hidden.device.type, enabled=False):
        scores = RANKING_SCALE * anchors @ positives.T
    return F.cross_entropy(scores, torch.arange(len(scores), device=scores.device))


def qwen3(bench: Bench, model: Any, ids: Tensor) -> Callable[[], Tensor]:
    config = model.config
    turns = _turns(bench, ids.shape[1], config.head_dim, config.rope_parameters["rope_theta"])
    attend = functools.partial(F.scaled_dot_product_attention, is_causal=True, enable_gqa=True)

    def norm(x: Tensor, gain: Tensor) -> Tensor:
        return F.rms_norm(x.float(), gain.shape, gain, config.rms_norm_eps)

    def project(w: Weights, x: Tensor, *names: str) -> tuple[Tensor, ...]:
        """As one product."""
        weights = [w[f"{name}_proj.weight"] for name in names]
        return tuple(F.linear(x, torch.cat(weights)).split([len(weight) for weight in weights], dim=-1))

    def block(w: Weights, x: Tensor) -> Tensor:
        qkv = project(w, norm(x, w["input_layernorm.weight"]), "self_attn.q", "self_attn.k", "self_attn.v")
        q, k, v = (part.unflatten(2, (-1, config.head_dim)) for part in qkv)
        q, k = norm(q, w["self_attn.q_norm.weight"]), norm(k, w["self_attn.k_norm.weight"])
        x = x + F.linear(_attention(attend, q, k, v, turns), w["self_attn.o_proj.weight"])
        gate, up = project(w, norm(x, w["post_attention_layernorm.weight"]), "mlp.gate", "mlp.up")
        return x + F.linear(F.silu(gate) * up, w["mlp.down_proj.weight"])

    layers = [dict(layer.named_parameters()) for layer in model.layers]
    each, last = compiled(bench, block), compiled(bench, lambda x: ranking_loss(norm(x, model.norm.weight)))

    def forward() -> Tensor:
        x = model.embed_tokens(ids)
        for w in layers:
            x = each(w, x)
        result: Tensor = last(x)
        return result

    return forward
