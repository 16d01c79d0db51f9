"""The settings that families read, under the names that Transformers gives BERT's."""

from dataclasses import dataclass

from rawkernels._records import Activation

ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu_erf",
    "gelu_python": "gelu_erf",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}

#: They choose how a result is computed and not what it is, so they are not saved.
LAYER_FLAGS = "normalize_invertible", "gelu_checkpoint", "attn_dropout_checkpoint", "stochastic_mode"

#: Fields that only some families have. In the others they are None.
OPTIONAL = ("embedding_size",)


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
    embedding_size: int | None = None  # the tables' width; None follows hidden_size


def classifier_dropout(config: Config) -> float:
    return config.hidden_dropout_prob if config.classifier_dropout is None else config.classifier_dropout
