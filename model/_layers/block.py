"""One layer's description. It knows no family and no memory, and the layers of a stack may differ."""

from typing import Literal, NamedTuple, TypeAlias

from rawkernels._records import Activation, Feature

from .._core.layout import Shapes

#: A LayerNorm, one without its shift, and an RMS norm.
NormKind: TypeAlias = Literal["layer", "unshifted", "rms"]


def norm_shapes(stem: str, width: int, kind: NormKind) -> Shapes:
    return {f"{stem}{suffix}": (width,) for suffix in ("wb" if kind == "layer" else "w")}


def linear_shapes(stem: str, inputs: int, outputs: int, biased: bool) -> Shapes:
    return {f"{stem}w": (outputs, inputs), **({f"{stem}b": (outputs,)} if biased else {})}


class SelfAttention(NamedTuple):
    heads: int
    dropout: float  # on the attention weights
    output_dropout: float  # on the branch, before the residual is added
    causal: bool = False
    biased: bool = True
    normed: bool = True  # if not, a pre-norm block gives this branch its input as it is
    head_size: int = 0  # if it is not hidden / heads
    group: int = 1  # heads that share their keys and values
    window: int | None = None  # the furthest key that a query sees, to either side
    theta: float | None = None  # the base of rotary positions
    head_norm: bool = False  # an RMS norm of each head of q and k, before they are turned
    distance_bias: bool = False  # scores get `Tokens.distance_bias`
    relative_rows: int = 0  # those of `Tokens.relative`, if q and k meet its projections
    relative_dropout: float = 0.0  # on that table
    any_order: bool = False  # of backward's sums


class FeedForward(NamedTuple):
    inner: int
    activation: Activation
    output_dropout: float
    biased: bool = True
    gated: bool = False  # activation(gate) · up, from one weight of 2 · inner rows
    gate_dropout: float = 0.0  # on that product

    @property
    def columns(self) -> int:
        """Of the first product."""
        return self.inner * (1 + self.gated)


class Recompute(NamedTuple):
    """What backward makes again, so that forward need not keep it."""

    norms: bool = False  # their outputs, from their inputs
    inner: bool = False  # the input of the feed-forward's activation
    dropout_bits: bool = False  # attention's
    first_norm: bool = False  # in 16 or 32 bits, attention's input even without `norms`


class Block(NamedTuple):
    hidden: int
    attention: SelfAttention
    feed_forward: FeedForward
    pre_norm: bool  # each branch starts with a norm; otherwise each residual sum ends in one
    eps: float
    recompute: Recompute = Recompute()
    norm: NormKind = "layer"
    fp8: bool = False  # whether the products of its tokens take FP8 operands
    fp8_copies: bool = False  # whether its weights then come with their codes; if not, forward makes them

    @property
    def norms_input(self) -> bool:
        return self.pre_norm and self.attention.normed

    @property
    def needs_input_again(self) -> bool:
        """In backward. If only a product would read it, an FP8 block keeps that one's operand instead."""
        return not self.fp8 or self.norms_input or self.recompute.norms

    @property
    def keeps_slopes(self) -> bool:
        """FP8 keeps its activation's slopes and output, which take no more room than the input would."""
        return self.fp8 and not self.feed_forward.gated

    @property
    def head_size(self) -> int:
        return self.attention.head_size or self.hidden // self.attention.heads

    @property
    def qkv_columns(self) -> tuple[int, int, int]:
        queries = self.attention.heads * self.head_size
        return queries, queries // self.attention.group, queries // self.attention.group

    @property
    def shapes(self) -> Shapes:
        """Of its tensors, under DeepSpeed's names and in its order."""
        hidden, attention, feed_forward = self.hidden, self.attention, self.feed_forward
        has_outer_norm = attention.normed or not self.pre_norm
        return {
            **linear_shapes("attn_qkv", hidden, sum(self.qkv_columns), attention.biased),
            **{f"attn_{part}_norm_w": (self.head_size,) for part in "qk" if attention.head_norm},
            **linear_shapes("attn_o", self.qkv_columns[0], hidden, attention.biased),
            **norm_shapes("attn_n", hidden, self.norm),
            **linear_shapes("inter_", hidden, feed_forward.columns, feed_forward.biased),
            **linear_shapes("output_", feed_forward.inner, hidden, feed_forward.biased),
            **(norm_shapes("norm_", hidden, self.norm) if has_outer_norm else {}),
        }

    @property
    def features(self) -> frozenset[Feature]:
        """What it needs of a back end."""
        attention, feed_forward = self.attention, self.feed_forward
        needs: dict[Feature, object] = {
            "no_bias": not (attention.biased and feed_forward.biased and self.norm == "layer"),
            "rms_norm": self.norm == "rms",
            "silu": feed_forward.activation == "silu",
            "gated": feed_forward.gated,
            "rotary": attention.theta,
            "head_norm": attention.head_norm,
            "window": attention.window is not None,
            "grouped_heads": attention.group > 1,
            "distance_bias": attention.distance_bias,
            "distance_qk": attention.relative_rows,
        }
        return frozenset(feature for feature, needed in needs.items() if needed)
