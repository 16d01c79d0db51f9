"""ModernBERT: pre-norm layers with rotary positions and a gated feed-forward, most of them in a window."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from .._layers.block import Block, FeedForward, NormKind, SelfAttention
from .._network.architecture import Architecture
from .._network.embeddings import Embeddings
from .._network.final_norm import FinalNorm
from .._network.head import Head
from .._network.positions import Positions, Rotations
from .._network.readouts import FIRST_TOKEN, MEAN, Readout
from .._network.steps import Dense, Drop, Normalize, Scores, Step
from . import _rotary
from ._config import ACTIVATIONS, Config, classifier_dropout, head_size, recompute, refusal
from ._family import Family

_THETAS = {"full_attention": "global_rope_theta", "sliding_attention": "local_rope_theta"}
_PERIOD = "global_attn_every_n_layers"
_HEAD = {"dense_": "head.dense", "norm_": "head.norm", "out_": "classifier"}


def _layer_types(layers: int, period: int) -> list[str]:
    return ["sliding_attention" if depth % period else "full_attention" for depth in range(layers)]


def _norm(config: Config) -> NormKind:
    return "layer" if config.norm_bias else "unshifted"


class ModernBert(Family):
    class_prefix = "ModernBert"
    defaults = {
        "vocab_size": 50368,
        "num_hidden_layers": 22,
        "intermediate_size": 1152,
        "max_position_embeddings": 8192,
        "layer_norm_eps": 1e-5,
        "pad_token_id": 50283,
        "hidden_dropout_prob": 0.0,
        "attention_probs_dropout_prob": 0.0,
        "classifier_dropout": 0.0,
    }
    keys = {
        "hidden_act": "hidden_activation",
        "layer_norm_eps": "norm_eps",
        "hidden_dropout_prob": "embedding_dropout",
        "attention_probs_dropout_prob": "attention_dropout",
        "rope_theta": "global_rope_theta",
    }
    constants = {"type_vocab_size": 0}
    optional = {
        "rope_theta": 160000.0,
        "local_rope_theta": 10000.0,
        "local_attention": 128,
        _PERIOD: 3,
        "mlp_dropout": 0.0,
        "classifier_pooling": "cls",
        "classifier_activation": "gelu",
        **dict.fromkeys(("attention_bias", "mlp_bias", "norm_bias", "classifier_bias"), False),
        "decoder_bias": True,
    }
    poolings = "cls", "mean"
    supported = {**Family.supported, **_rotary.SUPPORTED}
    supported_from_scratch = {"initializer_cutoff_factor": 2}
    tokenizer_class, ignores_named_tokenizer = "PreTrainedTokenizerFast", True
    pretraining_length = 1024
    sample = {"num_hidden_layers": 2}  # the second has a window

    body = "model."
    embedding_modules = {"words": "embeddings.tok_embeddings", "norm_": "embeddings.norm"}
    layer_module = "layers"
    layer_modules = {
        "norm_": "attn_norm",
        "attn_qkv": "attn.Wqkv",
        "attn_o": "attn.Wo",
        "attn_n": "mlp_norm",
        "inter_": "mlp.Wi",
        "output_": "mlp.Wo",
    }
    final_modules = {"norm_": "final_norm"}
    head_modules = {"sequence": _HEAD, "tokens": _HEAD, "masked_lm": _HEAD | {"out_": "decoder"}}

    def respell(self, stored: Mapping[str, Any]) -> Mapping[str, Any]:
        parameters = stored.get("rope_parameters") or {}
        if not (isinstance(parameters, Mapping) and parameters.keys() <= _THETAS.keys()):
            raise refusal("rope_parameters", parameters, f"an object with the keys {' and '.join(_THETAS)}")
        for kind, key in _THETAS.items():
            stored = _rotary.with_theta(stored, key, parameters.get(kind), f"rope_parameters.{kind}")
        window = stored.get("sliding_window")
        if window is not None and 2 * window != stored.get("local_attention", 128):
            raise refusal("sliding_window", window, "half of local_attention")
        if (types := stored.get("layer_types")) is None:
            return stored
        layers = len(types) if isinstance(types, list) else 0
        for period in stored.get(_PERIOD, 3), *range(1, layers + 1):
            fits = isinstance(period, int) and period > 0 and types == _layer_types(layers, period)
            if fits and layers == stored.get("num_hidden_layers", self.defaults["num_hidden_layers"]):
                return {**stored, _PERIOD: period}
        raise refusal("layer_types", types, "one for each layer, with full_attention at even steps from 0")

    def to_json(self, config: Config) -> dict[str, Any]:
        stored = super().to_json(config) | {"classifier_dropout": classifier_dropout(config)}  # never null
        stored["rope_parameters"] = {
            kind: _rotary.rope_parameters(stored[key]) for kind, key in _THETAS.items()
        }
        return stored | {"layer_types": _layer_types(config.num_hidden_layers, int(stored[_PERIOD]))}

    def embeddings(self, config: Config) -> Embeddings:
        return super().embeddings(config)._replace(learns_positions=False, norm=_norm(config))

    def positions(self, config: Config) -> Positions:
        assert config.rope_theta and config.local_rope_theta
        return Rotations((config.rope_theta, config.local_rope_theta), head_size(config))

    def block(self, config: Config, depth: int) -> Block:
        assert config.global_attn_every_n_layers and config.local_attention
        local, dropout = depth % config.global_attn_every_n_layers, config.attention_probs_dropout_prob
        attention = SelfAttention(
            config.num_attention_heads,
            dropout,
            dropout,
            biased=bool(config.attention_bias),
            any_order=config.stochastic_mode,
            normed=depth > 0,  # the embeddings have just been normed
            window=config.local_attention // 2 if local else None,
            theta=config.local_rope_theta if local else config.rope_theta,
        )
        feed_forward = FeedForward(
            config.intermediate_size,
            ACTIVATIONS[config.hidden_act],
            output_dropout=0.0,
            biased=bool(config.mlp_bias),
            gated=True,
            gate_dropout=config.mlp_dropout or 0.0,
        )
        eps = config.layer_norm_eps
        again = recompute(config)._replace(first_norm=True)  # its many thin layers keep much for their work
        return Block(config.hidden_size, attention, feed_forward, True, eps, again, _norm(config))

    def architecture(self, config: Config, head: Head) -> Architecture:
        shrunk = config.initializer_range / math.sqrt(2 * config.num_hidden_layers)
        deviations = dict.fromkeys(("attn_ow", "output_w", "dense_w"), shrunk)
        return dataclasses.replace(
            super().architecture(config, head),
            final_norm=FinalNorm(config.hidden_size, config.layer_norm_eps, _norm(config)),
            other_deviations=deviations | {"out_w": config.hidden_size**-0.5},
            cutoff=2,
        )

    def _transform(self, config: Config) -> tuple[Step, ...]:
        activation = ACTIVATIONS[str(config.classifier_activation)]
        dense = Dense(config.hidden_size, activation, biased=bool(config.classifier_bias))
        return dense, Normalize(config.layer_norm_eps, kind=_norm(config))

    def readout(self, config: Config) -> Readout:
        return MEAN if config.classifier_pooling == "mean" else FIRST_TOKEN

    def sequence_head(self, config: Config, labels: int) -> tuple[Step, ...]:
        return *self._transform(config), Drop(classifier_dropout(config), site=1), Scores(labels)

    token_head = sequence_head

    def masked_lm_head(self, config: Config) -> tuple[Step, ...]:
        return *self._transform(config), Scores(
            config.vocab_size, tied=True, biased=bool(config.decoder_bias)
        )


FAMILY = ModernBert()
