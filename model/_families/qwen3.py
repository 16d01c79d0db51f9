"""Qwen3, as its embedding models use it: Llama's causal layers, with a norm on each head of q and k."""

from collections.abc import Mapping
from typing import Any

from .._layers.block import SelfAttention
from .._network.readouts import LastToken, Readout
from .._network.steps import Drop, Scores, Step
from ._config import Config, refusal
from ._llama import LikeLlama


class Qwen3(LikeLlama):
    class_prefix = "Qwen3"
    defaults = {
        **LikeLlama.defaults,
        "vocab_size": 151936,
        "hidden_size": 4096,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 32,
        "head_dim": 128,
        "intermediate_size": 22016,
        "max_position_embeddings": 32768,
        "layer_norm_eps": 1e-6,
        "pad_token_id": None,
    }
    supported = {**LikeLlama.supported, "is_causal": True, "use_sliding_window": False}
    supported_by_head = {"tokens": {"token_classification_bias": True, "hidden_dropout": None}}
    tokenizer_class = "Qwen2Tokenizer"
    rate = 3.6e-5
    sample = {"num_hidden_layers": 1, "hidden_act": "silu", "num_key_value_heads": 1, "head_dim": 128}

    layer_modules = {
        **LikeLlama.layer_modules,
        "attn_q_norm_": "self_attn.q_norm",
        "attn_k_norm_": "self_attn.k_norm",
    }
    head_modules = {"sequence": {"out_": "score"}, "tokens": {"out_": "score"}}

    def respell(self, stored: Mapping[str, Any]) -> Mapping[str, Any]:
        if stored.get("is_causal", True) is None:  # which Transformers takes for false
            raise refusal("is_causal", None, "True")
        types = stored.get("layer_types") or []
        if not (isinstance(types, list) and all(kind == "full_attention" for kind in types)):
            raise refusal("layer_types", types, "full_attention in every layer")
        return super().respell(stored)

    def to_json(self, config: Config) -> dict[str, Any]:
        return super().to_json(config) | {"layer_types": ["full_attention"] * config.num_hidden_layers}

    def attention(self, config: Config) -> SelfAttention:
        return super().attention(config)._replace(causal=True, head_norm=True)

    def readout(self, config: Config) -> Readout:
        return LastToken(pad=config.pad_token_id)

    def sequence_head(self, config: Config, labels: int) -> tuple[Step, ...]:
        return (Scores(labels, biased=False),)

    def token_head(self, config: Config, labels: int) -> tuple[Step, ...]:
        rate = 0.1 if config.classifier_dropout is None else config.classifier_dropout
        return Drop(rate, site=1), Scores(labels)

    def masked_lm_head(self, config: Config) -> tuple[Step, ...]:
        raise ValueError("head: got 'mlm', but qwen3 sees no later token, and so has no masked-LM head")


FAMILY = Qwen3()
