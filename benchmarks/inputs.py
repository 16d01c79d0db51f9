"""The shapes, settings and random data that all sides share."""

from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  (gives NumPy the name "bfloat16")
import numpy as np
from numpy.typing import NDArray

DROPOUT = 0.1
NORM_EPS = 1e-12
LEARNING_RATE = 1e-4
WEIGHT_DECAY = 0.01
MAX_GRAD_NORM = 1.0
SCORED_SHARE = 0.15
UNSCORED = -100

Arrays = dict[str, NDArray[Any]]


class Shape(NamedTuple):
    batch: int
    length: int
    hidden: int = 768
    heads: int = 12
    layers: int = 12  # in a whole model
    vocabulary: int = 30522

    @property
    def tokens(self) -> int:
        return self.batch * self.length

    @property
    def inner(self) -> int:
        return 4 * self.hidden

    def __str__(self) -> str:
        return f"{self.batch} × {self.length}"

    def scaled(self, smoke: bool, most: int = 3) -> "Shape":
        return Shape(min(self.batch, most), 16, 32, 2, 2, 100) if smoke else self

    def bert_config(self, dropout: float = DROPOUT) -> dict[str, Any]:
        """Arguments for our `BertConfig` and for Transformers'."""
        return {
            "vocab_size": self.vocabulary,
            "hidden_size": self.hidden,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "intermediate_size": self.inner,
            "hidden_dropout_prob": dropout,
            "attention_probs_dropout_prob": dropout,
        }


BASE, LARGE = Shape(32, 512), Shape(48, 512, 1024, 16, 24)  # BERT's two sizes


def normal(
    shape: tuple[int, ...], seed: int, dtype: str, deviation: float = 1, mean: float = 0
) -> NDArray[Any]:
    """Float32 values that `dtype` holds exactly, so that a reference starts from the same numbers."""
    values = np.random.default_rng(seed).standard_normal(shape, np.float32) * np.float32(deviation)
    return (values + np.float32(mean)).astype(dtype).astype(np.float32)


def _layer_shapes(shape: Shape) -> dict[str, tuple[int, ...]]:
    hidden, inner = shape.hidden, shape.inner
    products = {"attn_qkv": (3 * hidden, hidden), "attn_o": (hidden, hidden)}
    products |= {"inter_": (inner, hidden), "output_": (hidden, inner)}
    shapes: dict[str, tuple[int, ...]] = dict.fromkeys(("attn_nw", "attn_nb", "norm_w", "norm_b"), (hidden,))
    for name, size in products.items():
        shapes |= {f"{name}w": size, f"{name}b": size[:1]}
    return shapes


def layer_weights(shape: Shape, dtype: str, depth: int = 0) -> Arrays:
    """One layer's twelve. Biases and gains are random too, so that a check sees them."""
    return {
        name: normal(size, 100 * (depth + 1) + i, dtype, 0.02, mean=name in ("attn_nw", "norm_w"))
        for i, (name, size) in enumerate(_layer_shapes(shape).items())
    }


def stack_weights(shape: Shape, dtype: str) -> Arrays:
    layers = (layer_weights(shape, dtype, depth) for depth in range(shape.layers))
    return {f"layers.{i}.{name}": value for i, layer in enumerate(layers) for name, value in layer.items()}


def activations(shape: Shape, dtype: str, seed: int, parts: int = 1) -> NDArray[Any]:
    return normal((shape.batch, shape.length, parts * shape.hidden), seed, dtype)


def uneven_mask(shape: Shape) -> NDArray[np.bool_]:
    """Real tokens, for lengths spread evenly from an eighth of the longest, in random order."""
    lengths = np.linspace(shape.length // 8, shape.length, shape.batch).round()
    return np.arange(shape.length) < np.random.default_rng(0).permutation(lengths)[:, None]


def masked_batch(shape: Shape) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Token ids and labels. Every sequence has the same number of scored tokens."""
    rng = np.random.default_rng(0)
    ids, labels = rng.integers(1, shape.vocabulary, (2, shape.batch, shape.length))
    ranks = rng.random(ids.shape).argsort(axis=1)
    return ids, np.where(ranks < round(SCORED_SHARE * shape.length), labels, UNSCORED)


def paired_batch(shape: Shape) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Token ids of anchors and positives in turn, and labels.

    Each text draws on a few tokens. With random weights, the means of all tokens would hardly differ.
    """
    rng, rows = np.random.default_rng(0), np.arange(shape.batch)
    words = rng.integers(1, shape.vocabulary, (shape.batch, 8))
    ids = np.take_along_axis(words, rng.integers(0, 8, (shape.batch, shape.length)), axis=1)
    return ids, np.where(rows % 2, UNSCORED, rows + 1)


def adam_sizes(tensors: str, smoke: bool) -> list[int]:
    """The 197 tensors of Transformers' BERT-base without its pooler, or 2,000 small ones."""
    if tensors == "small":
        return [1024] * (20 if smoke else 2000)
    shape = Shape(1, 512).scaled(smoke)
    hidden, inner = shape.hidden, shape.inner
    embeddings = [shape.vocabulary * hidden, shape.length * hidden, 2 * hidden, hidden, hidden]
    layer = [hidden * hidden, hidden] * 4 + [inner * hidden, inner, hidden * inner, hidden] + [hidden] * 4
    return embeddings + layer * shape.layers
