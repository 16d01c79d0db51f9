"""The layer and a lean masked-LM BERT in PyTorch. Compiled, they are the peer; in fp32, the reference."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..inputs import NORM_EPS, Shape

Weights = Mapping[str, Tensor]


def _norm(x: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
    return F.layer_norm(x, gain.shape, gain, shift, NORM_EPS)


def _linear(w: Weights, stem: str, x: Tensor) -> Tensor:
    """Under the stem alone, a module takes the place of the weight and the bias."""
    module: Any = w.get(stem)
    y: Tensor = F.linear(x, w[f"{stem}w"], w[f"{stem}b"]) if module is None else module(x)
    return y


def attention(qkv: Tensor, heads: int, dropout: float, keys: Tensor | None = None) -> Tensor:
    """`qkv` is [batch, length, 3 · hidden], and `keys` [batch, length] marks the real tokens."""
    q, k, v = (part.transpose(1, 2) for part in qkv.unflatten(2, (3, heads, -1)).unbind(2))
    mask = None if keys is None else keys[:, None, None, :]
    return F.scaled_dot_product_attention(q, k, v, mask, dropout).transpose(1, 2).flatten(2)


def layer(
    w: Weights,
    x: Tensor,
    heads: int,
    dropout: float,
    keys: Tensor | None = None,
    pre_layer_norm: bool = True,
    gelu: str = "tanh",
) -> Tensor:
    return layer_around(lambda qkv: attention(qkv, heads, dropout, keys), w, x, dropout, pre_layer_norm, gelu)


def layer_around(
    mix: Callable[[Tensor], Tensor],
    w: Weights,
    x: Tensor,
    dropout: float,
    pre_layer_norm: bool = True,
    gelu: str = "tanh",
) -> Tensor:
    """`mix` is attention, from q, k and v side by side to its result."""

    def attend(u: Tensor) -> Tensor:
        context = mix(_linear(w, "attn_qkv", u))
        return F.dropout(_linear(w, "attn_o", context), dropout, training=dropout > 0)

    def feed_forward(u: Tensor) -> Tensor:
        inner = F.gelu(_linear(w, "inter_", u), approximate="tanh" if gelu == "tanh" else "none")
        return F.dropout(_linear(w, "output_", inner), dropout, training=dropout > 0)

    if pre_layer_norm:
        x = x + attend(_norm(x, w["norm_w"], w["norm_b"]))
        return x + feed_forward(_norm(x, w["attn_nw"], w["attn_nb"]))
    x = _norm(x + attend(x), w["attn_nw"], w["attn_nb"])
    return _norm(x + feed_forward(x), w["norm_w"], w["norm_b"])


def split_layers(weights: Weights, count: int) -> list[Weights]:
    """Each layer's tensors under their plain names."""
    prefixes = [f"layers.{depth}." for depth in range(count)]
    return [{k.removeprefix(p): v for k, v in weights.items() if k.startswith(p)} for p in prefixes]


def encoder(layers: list[Weights], x: Tensor, heads: int) -> Tensor:
    for w in layers:
        x = layer(w, x, heads, 0.0)
    return x


def bert(
    w: Weights, layers: list[Weights], ids: Tensor, heads: int, dropout: float, keys: Tensor | None
) -> Tensor:
    """The last hidden states."""
    x = (
        F.embedding(ids, w["embeddings.words"])
        + w["embeddings.positions"][: ids.shape[1]]
        + w["embeddings.types"][0]
    )
    x = F.dropout(_norm(x, w["embeddings.norm_w"], w["embeddings.norm_b"]), dropout, training=dropout > 0)
    for weights in layers:
        x = layer(weights, x, heads, dropout, keys, pre_layer_norm=False, gelu="erf")
    return x


def classifier(
    w: Weights, layers: list[Weights], ids: Tensor, labels: Tensor, heads: int, dropout: float, keys: Tensor
) -> Tensor:
    first = bert(w, layers, ids, heads, dropout, keys)[:, 0]
    pooled = F.dropout(torch.tanh(F.linear(first, w["head.dense_w"], w["head.dense_b"])), dropout)
    return F.cross_entropy(F.linear(pooled, w["head.out_w"], w["head.out_b"]), labels)


def vectors(w: Weights, layers: list[Weights], ids: Tensor, heads: int, dropout: float) -> Tensor:
    return bert(w, layers, ids, heads, dropout, None).mean(dim=1)


def ranking(pairs: Tensor) -> Tensor:
    """Multiple-negatives ranking, on the vectors of anchors and positives in turn."""
    units = F.normalize(pairs)
    logits = 20 * units[::2] @ units[1::2].T
    return F.cross_entropy(logits, torch.arange(len(logits), device=logits.device))


def embed(w: Weights, layers: list[Weights], ids: Tensor, heads: int, dropout: float) -> Tensor:
    return ranking(vectors(w, layers, ids, heads, dropout))


def masked_lm(
    w: Weights,
    layers: list[Weights],
    ids: Tensor,
    rows: Tensor,
    labels: Tensor,
    heads: int,
    dropout: float,
    keys: Tensor | None = None,
) -> Tensor:
    """The mean loss. Only `rows`, which index the flattened tokens, go through the head."""
    words, x = w["embeddings.words"], bert(w, layers, ids, heads, dropout, keys)
    x = F.gelu(F.linear(x.flatten(0, 1).index_select(0, rows), w["head.dense_w"], w["head.dense_b"]))
    logits = F.linear(_norm(x, w["head.norm_w"], w["head.norm_b"]), words, w["head.out_b"])
    return F.cross_entropy(logits, labels)


def masked_lm_ends(shape: Shape) -> dict[str, Tensor]:
    """Fresh embeddings and a fresh head, for `masked_lm`."""
    hidden = shape.hidden
    matrices = {"embeddings.words": shape.vocabulary, "embeddings.positions": shape.length}
    matrices |= {"embeddings.types": 2, "head.dense_w": hidden}
    weights = {name: 0.02 * torch.randn(rows, hidden) for name, rows in matrices.items()}
    weights |= {name: torch.ones(hidden) for name in ("embeddings.norm_w", "head.norm_w")}
    weights |= {name: torch.zeros(hidden) for name in ("embeddings.norm_b", "head.norm_b", "head.dense_b")}
    return weights | {"head.out_b": torch.zeros(shape.vocabulary)}


def classifier_ends(shape: Shape, classes: int) -> dict[str, Tensor]:
    weights = {name: tensor for name, tensor in masked_lm_ends(shape).items() if "head.norm" not in name}
    return weights | {
        "head.out_w": 0.02 * torch.randn(classes, shape.hidden),
        "head.out_b": torch.zeros(classes),
    }
