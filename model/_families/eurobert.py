"""EuroBERT: Llama's layers without the causal mask, and a classifier that pools late by default."""

from collections.abc import Mapping
from typing import Any

from .._network.head import Head
from .._network.readouts import FIRST_TOKEN, MEAN, Readout
from .._network.steps import Dense, Scores, Step
from ._config import Config, refusal
from ._family import HeadKind
from ._llama import LikeLlama


class EuroBert(LikeLlama):
    class_prefix = "EuroBert"
    defaults = {
        **LikeLlama.defaults,
        "vocab_size": 128256,
        "max_position_embeddings": 8192,
        "layer_norm_eps": 1e-5,
        "pad_token_id": 128001,
    }
    constants = {**LikeLlama.constants, "classifier_dropout": None}
    optional = {
        **LikeLlama.optional,
        "mlp_bias": False,
        "tie_word_embeddings": False,
        "classifier_pooling": "late",
    }
    poolings = "bos", "mean", "late"
    supported_by_head = {}
    tokenizer_class = "PreTrainedTokenizerFast"
    rate = 3.6e-5

    head_modules = {
        "sequence": {"dense_": "dense", "out_": "classifier"},
        "tokens": {"out_": "classifier"},
        "masked_lm": {"out_": "lm_head"},
    }

    def respell(self, stored: Mapping[str, Any]) -> Mapping[str, Any]:
        # The code that it was published with reads the older key, and Transformers passes over it.
        if "classifier_pooling" not in stored and (older := stored.get("clf_pooling", "late")) != "late":
            raise refusal("clf_pooling", older, "it under the name classifier_pooling")
        return super().respell(stored)

    def head(self, config: Config, kind: HeadKind, labels: int) -> Head:
        head = super().head(config, kind, labels)
        if kind == "sequence" and config.classifier_pooling == "late":
            # The mean of the tokens' logits is the classifier's result for the mean of its inputs.
            return head._replace(token_steps=head.steps[:-1], steps=head.steps[-1:])
        return head

    def readout(self, config: Config) -> Readout:
        return FIRST_TOKEN if config.classifier_pooling == "bos" else MEAN

    def sequence_head(self, config: Config, labels: int) -> tuple[Step, ...]:
        return Dense(config.hidden_size, "gelu_erf"), Scores(labels)

    def token_head(self, config: Config, labels: int) -> tuple[Step, ...]:
        return (Scores(labels),)

    def masked_lm_head(self, config: Config) -> tuple[Step, ...]:
        return (Scores(config.vocab_size, bool(config.tie_word_embeddings), bool(config.mlp_bias)),)


FAMILY = EuroBert()
