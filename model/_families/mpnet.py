"""MPNet: RoBERTa without token types, whose layers all add one learned bias for each distance."""

from .._layers.block import Block
from .._network.positions import BucketBias, Positions
from ._config import Config
from ._family import SUPPORTED_BY_ALL
from .roberta import Roberta

_BUCKETS = 32


class MPNet(Roberta):
    class_prefix = "MPNet"
    defaults = {"vocab_size": 30527}
    # Transformers' code has these numbers in it, whatever a file says.
    constants = {"type_vocab_size": 0, "classifier_dropout": None, "pad_token_id": 1}
    supported = {**SUPPORTED_BY_ALL, "relative_attention_num_buckets": _BUCKETS, "pad_token_id": 1}
    tokenizer_class = "MPNetTokenizer"
    sample = {"num_hidden_layers": 1}

    body = "mpnet."
    embedding_modules = {**Roberta.embedding_modules, "relative": "encoder.relative_attention_bias"}
    layer_modules = {
        **Roberta.layer_modules,
        "attn_qkv": ("attention.attn.q", "attention.attn.k", "attention.attn.v"),
        "attn_o": "attention.attn.o",
        "attn_n": "attention.LayerNorm",
    }

    def positions(self, config: Config) -> Positions:
        return BucketBias(_BUCKETS, config.num_attention_heads)

    def block(self, config: Config, depth: int) -> Block:
        block = super().block(config, depth)
        return block._replace(attention=block.attention._replace(distance_bias=True))


FAMILY = MPNet()
