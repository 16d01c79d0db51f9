"""One layer's description. It knows no family and no memory, and the layers of a stack may differ."""

from typing import NamedTuple

from rawkernels._records import Activation

from .._core.layout import Shapes


class SelfAttention(NamedTuple):
    heads: int
    dropout: float  # on the attention weights
    output_dropout: float  # on the branch, before the residual is added
    causal: bool = False


class FeedForward(NamedTuple):
    inner: int
    activation: Activation
    output_dropout: float


class Recompute(NamedTuple):
    """What backward makes again, so that forward need not keep it."""

    norms: bool = False  # their outputs, from their inputs
    inner: bool = False  # the input of the feed-forward's activation
    dropout_bits: bool = False  # attention's


class Block(NamedTuple):
    hidden: int
    attention: SelfAttention
    feed_forward: FeedForward
    pre_norm: bool  # each branch starts with a norm; otherwise each residual sum ends in one
    eps: float
    recompute: Recompute = Recompute()

    @property
    def shapes(self) -> Shapes:
        """Of its tensors, under DeepSpeed's names and in its order."""
        hidden, inner = self.hidden, self.feed_forward.inner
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
