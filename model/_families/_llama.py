"""What models like Llama share: RMS norms, rotary positions, grouped heads and a gated feed-forward."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from .._layers.block import Block, FeedForward, SelfAttention
from .._network.architecture import Architecture
from .._network.embeddings import Embeddings
from .._network.final_norm import FinalNorm
from .._network.head import Head
from .._network.positions import Positions, Rotations
from . import _rotary
from ._config import ACTIVATIONS, Config, head_size, key_value_heads, recompute
from ._family import Family


class LikeLlama(Family):
    defaults = {"hidden_act": "silu", "attention_probs_dropout_prob": 0.0}
    keys = {"layer_norm_eps": "rms_norm_eps", "attention_probs_dropout_prob": "attention_dropout"}
    constants = {"type_vocab_size": 0, "hidden_dropout_prob": 0.0}
    optional = {"num_key_value_heads": None, "head_dim": None, "rope_theta": 10000.0, "attention_bias": False}
    supported = {**Family.supported, **_rotary.SUPPORTED}
    pretraining_length = 1024

    body = "model."
    embedding_modules = {"words": "embed_tokens"}
    layer_module = "layers"
    layer_modules = {
        "norm_": "input_layernorm",
        "attn_qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        "attn_o": "self_attn.o_proj",
        "attn_n": "post_attention_layernorm",
        "inter_": ("mlp.gate_proj", "mlp.up_proj"),
        "output_": "mlp.down_proj",
    }
    final_modules = {"norm_": "norm"}

    def respell(self, stored: Mapping[str, Any]) -> Mapping[str, Any]:
        return _rotary.with_theta(stored, "rope_theta", stored.get("rope_parameters"), "rope_parameters")

    def to_json(self, config: Config) -> dict[str, Any]:
        heads = {"num_key_value_heads": key_value_heads(config), "head_dim": head_size(config)}  # never null
        return (
            super().to_json(config) | heads | {"rope_parameters": _rotary.rope_parameters(config.rope_theta)}
        )

    def embeddings(self, config: Config) -> Embeddings:
        return super().embeddings(config)._replace(learns_positions=False, norm=None)

    def positions(self, config: Config) -> Positions:
        assert config.rope_theta
        return Rotations((config.rope_theta,), head_size(config))

    def attention(self, config: Config) -> SelfAttention:
        return SelfAttention(
            config.num_attention_heads,
            config.attention_probs_dropout_prob,
            output_dropout=0.0,
            biased=bool(config.attention_bias),
            head_size=head_size(config),
            any_order=config.stochastic_mode,
            group=config.num_attention_heads // key_value_heads(config),
            theta=config.rope_theta,
        )

    def block(self, config: Config, depth: int) -> Block:
        activation, biased = ACTIVATIONS[config.hidden_act], bool(config.mlp_bias)
        branches = (
            self.attention(config),
            FeedForward(config.intermediate_size, activation, 0.0, biased, True),
        )
        return Block(config.hidden_size, *branches, True, config.layer_norm_eps, recompute(config), "rms")

    def architecture(self, config: Config, head: Head) -> Architecture:
        final_norm = FinalNorm(config.hidden_size, config.layer_norm_eps, "rms")
        return dataclasses.replace(super().architecture(config, head), final_norm=final_norm)
