"""The public description of a layer, as DeepSpeed has it, and that layer's starting weights."""

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from rawkernels._checks import as_choice, as_flag, as_integer, as_number
from rawkernels._records import Activation

from .._core.layout import Shapes
from .._core.limits import MAX_HIDDEN, MAX_INNER
from .block import Block, FeedForward, Recompute, SelfAttention

_FLAGS = (
    "pre_layer_norm",
    "causal",
    "normalize_invertible",
    "gelu_checkpoint",
    "attn_dropout_checkpoint",
    "stochastic_mode",
    "fp8",
)


@dataclass(frozen=True)
class LayerConfig:
    """The shape and options of a layer. The three memory flags trade time for memory, never accuracy."""

    hidden_size: int = 768
    num_heads: int = 12
    intermediate_size: int = 0  # 0, or None, becomes 4 · hidden_size
    attn_dropout: float = 0.1
    hidden_dropout: float = 0.1
    layer_norm_eps: float = 1e-12
    pre_layer_norm: bool = True
    gelu: Literal["tanh", "erf"] = "tanh"
    causal: bool = False
    normalize_invertible: bool = False  # keep each norm's input only, and make its output again
    gelu_checkpoint: bool = False  # make the feed-forward's inner activations again
    attn_dropout_checkpoint: bool = False  # draw attention's dropout bits again
    stochastic_mode: bool = False  # allow sums in an order that changes from run to run
    fp8: bool = False  # in training, give the products 8-bit operands

    def __post_init__(self) -> None:
        hidden = as_integer("hidden_size", self.hidden_size, 1, MAX_HIDDEN)
        heads = as_integer("num_heads", self.num_heads, 1)
        if hidden % heads:
            raise ValueError(f"num_heads: got {heads}, expected a divisor of hidden_size, which is {hidden}")
        inner = as_integer("intermediate_size", self.intermediate_size or 4 * hidden, 1, MAX_INNER)
        checked = {
            "hidden_size": hidden,
            "num_heads": heads,
            "intermediate_size": inner,
            "attn_dropout": as_number("attn_dropout", self.attn_dropout, 0, below=1),
            "hidden_dropout": as_number("hidden_dropout", self.hidden_dropout, 0, below=1),
            "layer_norm_eps": as_number("layer_norm_eps", self.layer_norm_eps, above=0),
            "gelu": as_choice("gelu", self.gelu, ("tanh", "erf")),
            **{name: as_flag(name, getattr(self, name)) for name in _FLAGS},
        }
        for name, value in checked.items():
            object.__setattr__(self, name, value)


def block_of(config: LayerConfig) -> Block:
    activation: Activation = "gelu_tanh" if config.gelu == "tanh" else "gelu_erf"
    dropouts = config.attn_dropout, config.hidden_dropout
    return Block(
        config.hidden_size,
        SelfAttention(config.num_heads, *dropouts, config.causal, any_order=config.stochastic_mode),
        FeedForward(config.intermediate_size, activation, config.hidden_dropout),
        config.pre_layer_norm,
        config.layer_norm_eps,
        Recompute(config.normalize_invertible, config.gelu_checkpoint, config.attn_dropout_checkpoint),
        fp8=config.fp8,
    )


def parameter_shapes(config: LayerConfig) -> Shapes:
    return block_of(config).shapes


def initial_distribution(name: str, deviation: float, adjust_for_layers: int = 0) -> tuple[float, float]:
    """A parameter's starting mean and deviation. The two that feed the residual may shrink with depth."""
    if name in ("attn_ow", "output_w") and adjust_for_layers:
        return 0, deviation / math.sqrt(2 * adjust_for_layers)
    if name in ("attn_qkvw", "attn_ow", "inter_w", "output_w"):
        return 0, deviation
    return float(name in ("attn_nw", "norm_w")), 0


def initial_weights(
    config: LayerConfig, random: np.random.Generator, deviation: float = 0.02, adjust_for_layers: int = 0
) -> dict[str, NDArray[Any]]:
    """One layer's starting values, in float32."""
    weights = {}
    for name, shape in parameter_shapes(config).items():
        mean, spread = initial_distribution(name, deviation, adjust_for_layers)
        weights[name] = (
            random.standard_normal(shape, np.float32) * spread if spread else np.full(shape, mean, "f4")
        )
    return weights
