"""BERT: post-norm layers on learned positions. The other families say how they differ from it."""

from .._layers.block import Block, FeedForward, SelfAttention
from .._network.steps import Dense, Drop, Normalize, Scores, Step
from ._config import ACTIVATIONS, Config, classifier_dropout, recompute
from ._family import Family


class Bert(Family):
    class_prefix = "Bert"
    supported = {
        **Family.supported,
        "position_embedding_type": "absolute",
        "is_decoder": False,
        "add_cross_attention": False,
        "pruned_heads": {},
    }
    tokenizer_class = "BertTokenizer"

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

    def block(self, config: Config, depth: int) -> Block:
        dropout = config.hidden_dropout_prob
        return Block(
            config.hidden_size,
            SelfAttention(
                config.num_attention_heads,
                config.attention_probs_dropout_prob,
                dropout,
                any_order=config.stochastic_mode,
            ),
            FeedForward(config.intermediate_size, ACTIVATIONS[config.hidden_act], dropout),
            pre_norm=False,
            eps=config.layer_norm_eps,
            recompute=recompute(config),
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
