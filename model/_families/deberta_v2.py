"""DeBERTa-v3, which Transformers calls v2: BERT whose queries and keys also meet a table of distances."""

from collections.abc import Mapping
from typing import Any

from .._layers.block import Block
from .._network.embeddings import Embeddings
from .._network.positions import NormedTable, Positions
from .._network.steps import Dense, Drop, Scores, Step
from ._config import ACTIVATIONS, Config, classifier_dropout, refusal
from ._family import SUPPORTED_BY_ALL
from .bert import Bert

#: What makes a model v3, and what Transformers assumes where a file is silent.
_V3 = {
    "relative_attention": (True, False),
    "share_att_key": (True, False),
    "position_biased_input": (False, True),
    "norm_rel_ebd": ("layer_norm", "none"),
    "pos_att_type": (["c2p", "p2c"], None),
}


def _reach(config: Config) -> int:
    given = config.max_relative_positions or 0
    return given if given > 0 else config.max_position_embeddings


def _table(config: Config) -> NormedTable:
    assert config.position_buckets is not None
    reach = _reach(config)
    if config.position_buckets > 0:
        return NormedTable(2 * config.position_buckets, config.hidden_size, config.layer_norm_eps, reach)
    return NormedTable(2 * reach, config.hidden_size, config.layer_norm_eps, None)


class Deberta(Bert):
    class_prefix = "DebertaV2"
    defaults = {
        "vocab_size": 128100,
        "hidden_size": 1536,
        "num_hidden_layers": 24,
        "num_attention_heads": 24,
        "intermediate_size": 6144,
        "layer_norm_eps": 1e-7,
        "position_buckets": -1,
    }
    keys = {"classifier_dropout": "cls_dropout", "classifier_activation": "pooler_hidden_act"}
    constants = {"type_vocab_size": 0}
    optional = {
        "position_buckets": 256,
        "max_relative_positions": -1,
        "pooler_dropout": 0.0,
        "classifier_activation": "gelu",
    }
    supported = {**SUPPORTED_BY_ALL, "type_vocab_size": 0, "conv_kernel_size": 0}
    supported_by_head = {"masked_lm": {"tie_word_embeddings": True, "legacy": True}}
    tokenizer_class = "DebertaV2Tokenizer"
    rate = 2e-5
    sample = {"num_hidden_layers": 1}

    body = "deberta."
    embedding_modules = {
        **Bert.embedding_modules,
        "relative": "encoder.rel_embeddings",
        "relative_norm_": "encoder.LayerNorm",
    }
    layer_modules = {
        **Bert.layer_modules,
        "attn_qkv": tuple(f"attention.self.{part}_proj" for part in ("query", "key", "value")),
    }
    head_modules = {**Bert.head_modules, "sequence": {"dense_": "pooler.dense", "out_": "classifier"}}

    def respell(self, stored: Mapping[str, Any]) -> Mapping[str, Any]:
        for key, (needed, assumed) in _V3.items():
            value = given = stored.get(key, assumed)
            if key == "pos_att_type" and isinstance(given, str | list):
                terms = map(str.strip, given.lower().split("|")) if isinstance(given, str) else given
                value = sorted(map(str, terms))
            if value != needed:
                raise refusal(key, given, f"{needed!r}, as in DeBERTa-v3")
        hidden, heads = (
            stored.get(key, self.defaults[key]) for key in ("hidden_size", "num_attention_heads")
        )
        usual = {"embedding_size": hidden, "pooler_hidden_size": hidden}
        if isinstance(hidden, int) and isinstance(heads, int) and heads:
            usual["attention_head_size"] = hidden // heads
        for key, size in usual.items():
            if stored.get(key, size) != size:
                raise refusal(key, stored[key], f"{size}, as hidden_size gives")
        return stored

    def check(self, config: Config) -> None:
        super().check(config)
        table = _table(config)
        if table.reach is not None and not 1 <= table.rows // 4 < table.reach - 1:
            raise ValueError(
                f"position_buckets: got {config.position_buckets}, expected from 2 to {2 * table.reach - 3}"
                f" for distances of up to {table.reach}"
            )

    def to_json(self, config: Config) -> dict[str, Any]:
        v3 = {key: needed for key, (needed, _) in _V3.items()}
        return super().to_json(config) | v3 | {"type_vocab_size": 0, "pooler_hidden_size": config.hidden_size}

    def lengthened(self, config: Config, length: int | None) -> dict[str, Any]:
        changes = super().lengthened(config, length)
        return changes and changes | {"max_relative_positions": _reach(config)}  # or the buckets would move

    def embeddings(self, config: Config) -> Embeddings:
        return super().embeddings(config)._replace(learns_positions=False, ignores_types=True)

    def positions(self, config: Config) -> Positions:
        return _table(config)

    def block(self, config: Config, depth: int) -> Block:
        block, rows = super().block(config, depth), _table(config).rows
        attention = block.attention._replace(relative_rows=rows, relative_dropout=config.hidden_dropout_prob)
        return block._replace(attention=attention)

    def pooler(self, config: Config) -> tuple[Step, ...]:
        return ()

    def sequence_head(self, config: Config, labels: int) -> tuple[Step, ...]:
        return (
            Drop(config.pooler_dropout or 0.0, site=1),
            Dense(config.hidden_size, ACTIVATIONS[str(config.classifier_activation)]),
            Drop(classifier_dropout(config), site=2),
            Scores(labels),
        )

    def token_head(self, config: Config, labels: int) -> tuple[Step, ...]:
        return Drop(config.hidden_dropout_prob, site=1), Scores(labels)


FAMILY = Deberta()
