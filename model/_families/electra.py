"""ELECTRA: BERT with embeddings that may be narrower than its layers, no pooler, and heads of its own."""

from typing import Any

from .._network.embeddings import Embeddings
from .._network.steps import Dense, Drop, Normalize, Scores, Step
from ._config import Config, classifier_dropout
from .bert import Bert


def _width(config: Config) -> int:
    return config.embedding_size or config.hidden_size


class Electra(Bert):
    class_prefix = "Electra"
    defaults = {
        "embedding_size": 128,
        "hidden_size": 256,
        "num_attention_heads": 4,
        "intermediate_size": 1024,
    }
    optional = {"embedding_size": None}
    pretraining_head = None  # it tells replaced tokens from real ones, which we do not train

    body = "electra."
    embedding_modules = {**Bert.embedding_modules, "projection_": "embeddings_project"}
    head_modules = {
        "sequence": {"dense_": "classifier.dense", "out_": "classifier.out_proj"},
        "tokens": {"out_": "classifier"},
        "masked_lm": {
            "dense_": "generator_predictions.dense",
            "norm_": "generator_predictions.LayerNorm",
            "out_": "generator_lm_head",
        },
    }

    def to_json(self, config: Config) -> dict[str, Any]:
        return super().to_json(config) | {"embedding_size": _width(config)}  # never null

    def embeddings(self, config: Config) -> Embeddings:
        return super().embeddings(config)._replace(width=_width(config))

    def pooler(self, config: Config) -> tuple[Step, ...]:
        return ()

    def sequence_head(self, config: Config, labels: int) -> tuple[Step, ...]:
        rate = classifier_dropout(config)
        return Drop(rate, site=1), Dense(config.hidden_size, "gelu_erf"), Drop(rate, site=2), Scores(labels)

    def masked_lm_head(self, config: Config) -> tuple[Step, ...]:
        dense = Dense(_width(config), "gelu_erf")  # whatever `hidden_act` says
        return dense, Normalize(config.layer_norm_eps), Scores(config.vocab_size, tied=True)


FAMILY = Electra()
