"""The settings that families read, under the names that Transformers gives BERT's."""

import reprlib
from dataclasses import dataclass, field, fields

from rawkernels._records import Activation

from .._layers.block import Recompute

ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu_erf",
    "gelu_python": "gelu_erf",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "silu": "silu",
    "swish": "silu",
}

#: They choose how a result is computed and not what it is, so they are not saved.
LAYER_FLAGS = "normalize_invertible", "gelu_checkpoint", "attn_dropout_checkpoint", "stochastic_mode", "fp8"


@dataclass(frozen=True)
class Config:
    vocab_size: int = 30522
    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    intermediate_size: int = 3072
    hidden_act: str = "gelu"
    hidden_dropout_prob: float = 0.1
    attention_probs_dropout_prob: float = 0.1
    classifier_dropout: float | None = None  # None follows hidden_dropout_prob
    max_position_embeddings: int = 512
    type_vocab_size: int = 2
    initializer_range: float = 0.02
    layer_norm_eps: float = 1e-12
    pad_token_id: int | None = 0
    model_type: str = "bert"
    normalize_invertible: bool = False
    gelu_checkpoint: bool = False
    attn_dropout_checkpoint: bool = False
    stochastic_mode: bool = False
    fp8: bool = field(default=False, kw_only=True)

    # Only some families have the rest, under Transformers' names. None gives such a family's own default.
    embedding_size: int | None = None  # the tables' width; None follows hidden_size
    num_key_value_heads: int | None = None  # None follows num_attention_heads
    head_dim: int | None = None  # None is hidden_size / num_attention_heads
    rope_theta: float | None = None
    local_rope_theta: float | None = None  # in the layers that have a window
    local_attention: int | None = None  # that window reaches half as far to either side
    global_attn_every_n_layers: int | None = None
    position_buckets: int | None = None  # to either side; below 1, each distance has a row
    max_relative_positions: int | None = None  # below 1 follows max_position_embeddings
    attention_bias: bool | None = None
    mlp_bias: bool | None = None
    norm_bias: bool | None = None
    classifier_bias: bool | None = None  # of the dense layer before the classifier
    decoder_bias: bool | None = None
    tie_word_embeddings: bool | None = None
    mlp_dropout: float | None = None
    pooler_dropout: float | None = None
    classifier_pooling: str | None = None
    classifier_activation: str | None = None


_NAMES = [each.name for each in fields(Config)]

#: Fields that only some families have. In the others they are None.
OPTIONAL = tuple(_NAMES[_NAMES.index("embedding_size") :])


def refusal(key: str, value: object, expected: str) -> ValueError:
    return ValueError(f"{key}: got {reprlib.repr(value)} in config.json, expected {expected}")


def head_size(config: Config) -> int:
    return config.head_dim or config.hidden_size // config.num_attention_heads


def key_value_heads(config: Config) -> int:
    return config.num_key_value_heads or config.num_attention_heads


def recompute(config: Config) -> Recompute:
    return Recompute(config.normalize_invertible, config.gelu_checkpoint, config.attn_dropout_checkpoint)


def classifier_dropout(config: Config) -> float:
    return config.hidden_dropout_prob if config.classifier_dropout is None else config.classifier_dropout
