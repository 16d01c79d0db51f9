"""Reading each family's attention module. Sizes that its weights give, and biases, are filled in later."""

import math
from typing import Any

from torch import nn

from .._layers.block import SelfAttention
from ._refusals import refuse

#: The operator takes the module's own frequencies, so a block's base says only that there are some.
_ROTARY = 1.0


def rate(dropout: nn.Module) -> float:
    return dropout.p if isinstance(dropout, nn.Dropout) and dropout.training else 0.0


def _check(name: str, attention: Any, head_size: int, causal: bool = False) -> None:
    own = vars(attention)
    if "scaling" in own and not math.isclose(own["scaling"], head_size**-0.5):
        refuse(name, f"an attention scaling of {own['scaling']}", "1 / √(head size)")
    if own.get("is_causal", False) != causal:
        refuse(name, *(("attention to both sides", "causal") if causal else ("causal attention", "none")))


def bert(name: str, attention: Any) -> SelfAttention:
    """Transformers 4 lacks some attributes."""
    own = vars(attention)
    heads, head_size = own.get("num_attention_heads") or own["n_heads"], own["attention_head_size"]
    _check(name, attention, head_size)
    if "scaling" not in own and "dropout_prob" not in own:  # the eager forms, which call their dropout
        dropout = rate(attention.dropout)
    else:
        dropout = own.get("dropout_prob", attention.dropout.p) if attention.training else 0.0
    return SelfAttention(heads, dropout, 0.0, head_size=head_size)


def mpnet(name: str, attention: Any) -> SelfAttention:
    return bert(name, attention)._replace(distance_bias=True)


def deberta(name: str, attention: Any) -> SelfAttention:
    for setting in "relative_attention", "share_att_key":
        if not getattr(attention, setting):
            refuse(setting, "False", "True, as in DeBERTa-v3")
    if not all(term in attention.pos_att_type for term in ("c2p", "p2c")):
        refuse("pos_att_type", repr(attention.pos_att_type), "c2p and p2c, as in DeBERTa-v3")
    rows, dropout = 2 * attention.pos_ebd_size, rate(attention.pos_dropout)
    return bert(name, attention)._replace(relative_rows=rows, relative_dropout=dropout)


def _rotary(name: str, attention: Any, causal: bool = False) -> SelfAttention:
    _check(name, attention, attention.head_dim, causal)
    return SelfAttention(
        attention.config.num_attention_heads,
        attention.attention_dropout if attention.training else 0.0,
        0.0,
        causal,
        head_size=attention.head_dim,
        group=getattr(attention, "num_key_value_groups", 1),
        theta=_ROTARY,
    )


def modernbert(name: str, attention: Any) -> SelfAttention:
    window = None if attention.sliding_window is None else attention.config.sliding_window
    return _rotary(name, attention)._replace(window=window)


def eurobert(name: str, attention: Any) -> SelfAttention:
    return _rotary(name, attention)


def qwen3(name: str, attention: Any) -> SelfAttention:
    if attention.sliding_window is not None:
        refuse("use_sliding_window", "True", "False")
    return _rotary(name, attention, causal=True)._replace(head_norm=True)
