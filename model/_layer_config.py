"""What defines a transformer layer."""

from dataclasses import dataclass
from typing import Literal

from rawkernels._records import Activation


@dataclass(frozen=True)
class LayerConfig:
    hidden_size: int = 768
    num_heads: int = 12
    intermediate_size: int = 3072
    attn_dropout: float = 0.1
    hidden_dropout: float = 0.1
    layer_norm_eps: float = 1e-12
    pre_layer_norm: bool = True
    gelu: Literal["tanh", "erf"] = "tanh"
    causal: bool = False
    normalize_invertible: bool = False
    gelu_checkpoint: bool = False
    attn_dropout_checkpoint: bool = False
    stochastic_mode: bool = False


def activation_of(config: LayerConfig) -> Activation:
    return "gelu_tanh" if config.gelu == "tanh" else "gelu_erf"


def parameter_shapes(config: LayerConfig) -> dict[str, tuple[int, ...]]:
    """DeepSpeed's twelve names, in its order."""
    hidden, inner = config.hidden_size, config.intermediate_size
    return {
        "attn_qkvw": (3 * hidden, hidden),
        "attn_qkvb": (3 * hidden,),
        "attn_ow": (hidden, hidden),
        "attn_ob": (hidden,),
        "attn_nw": (hidden,),
        "attn_nb": (hidden,),
        "inter_w": (inner, hidden),
        "inter_b": (inner,),
        "output_w": (hidden, inner),
        "output_b": (hidden,),
        "norm_w": (hidden,),
        "norm_b": (hidden,),
    }
