"""BERT: post-norm layers on learned positions. The other families say how they differ from it."""

from .._layers.block import Block, FeedForward, Recompute, SelfAttention
from .._network.embeddings import Embeddings
from .._network.steps import Dense, Drop, Normalize, Scores, Step
from ._config import ACTIVATIONS, Config, classifier_dropout
from ._family import Family


class Bert(Family):
    class_prefix = "Bert"
    supported = {
        "position_embedding_type": "absolute",
        "is_decoder": False,
        "is_causal": False,
        "add_cross_attention": False,
        "pruned_heads": {},
        "quantization_config": None,
    }

    body = "bert."
    embedding_modules = {
        "words": "embeddings.word_embeddings",
        "positions": "embeddings.position_embeddings",
        "types": "embeddings.token_type_embeddings",
        "norm_": "embeddings.LayerNorm",
    }
    layer_module = "encoder.layer"
    layer_modules = {
        "attn_qkv": ("attention.self.query", "attention.self.key", "attention.self.value"),
        "attn_o": "attention.output.dense",
        "attn_n": "attention.output.LayerNorm",
        "inter_": "intermediate.dense",
        "output_": "output.dense",
        "norm_": "output.LayerNorm",
    }
    head_modules = {
        None: {"dense_": "pooler.dense"},
        "sequence": {"dense_": "bert.pooler.dense", "out_": "classifier"},
        "tokens": {"out_": "classifier"},
        "masked_lm": {
            "dense_": "cls.predictions.transform.dense",
            "norm_": "cls.predictions.transform.LayerNorm",
            "out_": "cls.predictions",
        },
    }

    def embeddings(self, config: Config) -> Embeddings:
        return Embeddings(
            words=config.vocab_size,
            positions=config.max_position_embeddings,
            types=config.type_vocab_size,
            width=config.hidden_size,
            hidden=config.hidden_size,
            eps=config.layer_norm_eps,
            dropout=config.hidden_dropout_prob,
            pad=config.pad_token_id,
        )

    def block(self, config: Config, depth: int) -> Block:
        dropout = config.hidden_dropout_prob
        return Block(
            config.hidden_size,
            SelfAttention(config.num_attention_heads, config.attention_probs_dropout_prob, dropout),
            FeedForward(config.intermediate_size, ACTIVATIONS[config.hidden_act], dropout),
            pre_norm=False,
            eps=config.layer_norm_eps,
            recompute=Recompute(
                config.normalize_invertible, config.gelu_checkpoint, config.attn_dropout_checkpoint
            ),
        )

    def pooler(self, config: Config) -> tuple[Step, ...]:
        return (Dense(config.hidden_size, "tanh"),)

    def sequence_head(self, config: Config, labels: int) -> tuple[Step, ...]:
        return Dense(config.hidden_size, "tanh"), Drop(classifier_dropout(config), site=2), Scores(labels)

    def token_head(self, config: Config, labels: int) -> tuple[Step, ...]:
        return Drop(classifier_dropout(config), site=1), Scores(labels)

    def masked_lm_head(self, config: Config) -> tuple[Step, ...]:
        dense = Dense(config.hidden_size, ACTIVATIONS[config.hidden_act])
        return dense, Normalize(config.layer_norm_eps), Scores(config.vocab_size, tied=True)


FAMILY = Bert()
