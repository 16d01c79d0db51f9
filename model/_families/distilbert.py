"""DistilBERT: BERT without token types, a pooler or dropout on the attention branch, under other names."""

from typing import Any

from .._layers.block import Block
from .._network.steps import Dense, Drop, Scores, Step
from ._config import Config, classifier_dropout
from .bert import Bert


class DistilBert(Bert):
    class_prefix = "DistilBert"
    defaults = {"num_hidden_layers": 6, "classifier_dropout": 0.2}
    keys = {
        "hidden_size": "dim",
        "num_hidden_layers": "n_layers",
        "num_attention_heads": "n_heads",
        "intermediate_size": "hidden_dim",
        "hidden_act": "activation",
        "hidden_dropout_prob": "dropout",
        "attention_probs_dropout_prob": "attention_dropout",
        "classifier_dropout": "seq_classif_dropout",
    }
    aliases = "hidden_size", "num_hidden_layers", "num_attention_heads"
    constants = {"type_vocab_size": 0, "layer_norm_eps": 1e-12}
    supported_from_scratch = {"sinusoidal_pos_embds": False}

    body = "distilbert."
    layer_module = "transformer.layer"
    layer_modules = {
        "attn_qkv": ("attention.q_lin", "attention.k_lin", "attention.v_lin"),
        "attn_o": "attention.out_lin",
        "attn_n": "sa_layer_norm",
        "inter_": "ffn.lin1",
        "output_": "ffn.lin2",
        "norm_": "output_layer_norm",
    }
    head_modules = {
        "sequence": {"dense_": "pre_classifier", "out_": "classifier"},
        "tokens": {"out_": "classifier"},
        "masked_lm": {"dense_": "vocab_transform", "norm_": "vocab_layer_norm", "out_": "vocab_projector"},
    }

    def to_json(self, config: Config) -> dict[str, Any]:
        return super().to_json(config) | {"seq_classif_dropout": classifier_dropout(config)}  # never null

    def block(self, config: Config, depth: int) -> Block:
        block = super().block(config, depth)
        return block._replace(attention=block.attention._replace(output_dropout=0.0))

    def pooler(self, config: Config) -> tuple[Step, ...]:
        return ()

    def sequence_head(self, config: Config, labels: int) -> tuple[Step, ...]:
        return Dense(config.hidden_size, "relu"), Drop(classifier_dropout(config), site=2), Scores(labels)

    def token_head(self, config: Config, labels: int) -> tuple[Step, ...]:
        return Drop(config.hidden_dropout_prob, site=1), Scores(labels)


FAMILY = DistilBert()
