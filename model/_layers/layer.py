"""One block, forward and backward, on memory that the caller owns.

    pre-norm                                        post-norm
    attn_in  = LN(x; outer)                         attn_sum = x + D(ATT(x))
    attn_sum = x + D(ATT(attn_in))                  ff_in    = LN(attn_sum; middle)
    ff_in    = LN(attn_sum; middle)                 ff_sum   = ff_in + D(FFN(ff_in))
    y        = attn_sum + D(FFN(ff_in))             y        = LN(ff_sum; outer)

ATT goes through `qkv` and `context`, and FFN through `inner` and `activated`.
A buffer that forward did not keep is rebuilt by backward as `<name>_again`.
"""

from collections.abc import Mapping
from typing import NamedTuple

from rawkernels._backend import Backend
from rawkernels._operations import Operations
from rawkernels._records import Array, Attention, Dropout, Norm

from .block import Block
from .weights import BlockWeights

#: Each layer draws its dropout from sites of its own.
_ATTENTION_WEIGHTS, _ATTENTION_OUTPUT, _FEED_FORWARD_OUTPUT, SITES_PER_LAYER = range(4)


class Tokens(NamedTuple):
    """What all layers of one pass share."""

    offsets: Array  # as in `Attention`
    max_length: int
    mask: Array | None  # prepared
    key: Array | None  # the dropout key; None turns dropout off

    def dropout(self, probability: float, site: int) -> Dropout | None:
        return Dropout(probability, self.key, site) if probability and self.key is not None else None


class Layer(NamedTuple):
    """A block with its buffers."""

    backend: Backend
    block: Block
    buffers: Mapping[str, Array]  # both plans of `plan_layer`, bound
    depth: int  # its place in the stack


def _sites(layer: Layer, tokens: Tokens) -> tuple[Attention, Dropout | None, Dropout | None]:
    """Attention with its own dropout, and the dropouts of the two branches."""
    attention, first = layer.block.attention, SITES_PER_LAYER * layer.depth
    dropout = tokens.dropout(attention.dropout, first + _ATTENTION_WEIGHTS)
    return (
        Attention(tokens.offsets, tokens.max_length, attention.heads, attention.causal, tokens.mask, dropout),
        tokens.dropout(attention.output_dropout, first + _ATTENTION_OUTPUT),
        tokens.dropout(layer.block.feed_forward.output_dropout, first + _FEED_FORWARD_OUTPUT),
    )


def forward(layer: Layer, w: BlockWeights, tokens: Tokens, x: Array, y: Array) -> None:
    """y = layer(x), both [tokens, hidden]."""
    block, b = layer.block, layer.buffers
    attention, attention_dropout, ff_dropout = _sites(layer, tokens)
    with layer.backend.operations(b["operations"]) as ops:
        attn_in = x
        if block.pre_norm:
            attn_in = b["attn_in"]
            ops.add_norm(x, norm=w.outer_norm.norm, out=attn_in, stats=b.get("outer_stats"))
        w.qkv.forward(ops, attn_in, b["qkv"])
        ops.attention(b["qkv"], attention, b["context"], b["lse"], b.get("bits"))
        middle = w.middle_norm.norm, b["ff_in"], b.get("middle_stats")
        w.attention_output.forward_add_norm(ops, b["context"], attention_dropout, x, b["attn_sum"], *middle)

        activation = block.feed_forward.activation
        w.inner.forward_activation(ops, b["ff_in"], activation, b.get("inner"), b["activated"])
        if block.pre_norm:
            w.output.forward_add_norm(ops, b["activated"], ff_dropout, b["attn_sum"], y)
        else:
            outer = w.outer_norm.norm, y, b.get("outer_stats")
            w.output.forward_add_norm(ops, b["activated"], ff_dropout, b["ff_in"], b["ff_sum"], *outer)


def rebuild_output(layer: Layer, w: BlockWeights, y: Array) -> None:
    """A post-norm layer's output again, so that a stack need not keep it beside its norm's input."""
    with layer.backend.operations(layer.buffers["operations"]) as ops:
        ops.add_norm(layer.buffers["ff_sum"], norm=w.outer_norm.norm, out=y)


def backward(
    layer: Layer, w: BlockWeights, tokens: Tokens, x: Array, dy: Array, dx: Array | None, accumulate: bool
) -> None:
    """The weights' gradients, and `dx` if it is wanted. The buffers that `forward` kept stay as they are."""
    pre_norm, b = layer.block.pre_norm, layer.buffers
    attention, attention_dropout, ff_dropout = _sites(layer, tokens)
    with layer.backend.operations(b["operations"]) as ops:
        into_branch = {"dropout": ff_dropout, "dx": b["d_ff_out"], "dbias": w.output.dbias}
        if pre_norm:
            ops.add_norm_backward(dy, accumulate=accumulate, **into_branch)
        else:
            w.outer_norm.backward(
                ops,
                dy,
                b["ff_sum"],
                b["outer_stats"],
                dtotal=b["d_sum"],
                accumulate=accumulate,
                **into_branch,
            )
        _feed_forward_backward(ops, layer, w, accumulate)

        w.inner.grad_input(ops, b["d_inner"], b["d_branch"], add=None if pre_norm else b["d_sum"])
        w.middle_norm.backward(
            ops,
            b["d_branch"],
            b["attn_sum"],
            b["middle_stats"],
            dskip=dy if pre_norm else None,
            dtotal=b["d_sum"],
            dropout=attention_dropout,
            dx=b["d_attn_out"],
            dbias=w.attention_output.dbias,
            accumulate=accumulate,
        )
        _attention_backward(ops, layer, w, attention, x, accumulate)

        if pre_norm:
            w.qkv.grad_input(ops, b["d_qkv"], b["d_branch"])
            w.outer_norm.backward(
                ops, b["d_branch"], x, b["outer_stats"], dskip=b["d_sum"], dtotal=dx, accumulate=accumulate
            )
        elif dx is not None:
            w.qkv.grad_input(ops, b["d_qkv"], dx, add=b["d_sum"])


def _feed_forward_backward(ops: Operations, layer: Layer, w: BlockWeights, accumulate: bool) -> None:
    """From `d_ff_out` to `d_inner`, with both weights' gradients."""
    b, activation = layer.buffers, layer.block.feed_forward.activation
    ff_in = _normed(ops, layer, "ff_in", b["attn_sum"], w.middle_norm.norm)
    activated = b["activated_again"]
    if layer.block.recompute.inner:
        inner, rebuilt = b["inner_again"], None
        w.inner.forward_activation(ops, ff_in, activation, inner, activated)
    else:
        inner, rebuilt = b["inner"], activated
    w.output.grad_activation(
        ops, b["d_ff_out"], inner, activation, b["d_inner"], w.inner.dbias, accumulate, rebuilt
    )
    w.output.grad_weight(ops, b["d_ff_out"], activated, accumulate)
    w.inner.grad_weight(ops, b["d_inner"], ff_in, accumulate)


def _attention_backward(
    ops: Operations, layer: Layer, w: BlockWeights, attention: Attention, x: Array, accumulate: bool
) -> None:
    """From `d_attn_out` to `d_qkv`, with both weights' gradients."""
    b = layer.buffers
    w.attention_output.grad_weight(ops, b["d_attn_out"], b["context"], accumulate)
    w.attention_output.grad_input(ops, b["d_attn_out"], b["d_branch"])
    bits = b.get("bits")
    if "bits_again" in b and attention.dropout:
        bits = b["bits_again"]
        ops.attention_bits(attention, x.shape[0], bits)
    ops.attention_backward(
        b["d_branch"], b["qkv"], b["context"], b["lse"], bits, attention, b["d_qkv"], w.qkv.dbias, accumulate
    )
    attn_in = _normed(ops, layer, "attn_in", x, w.outer_norm.norm) if layer.block.pre_norm else x
    w.qkv.grad_weight(ops, b["d_qkv"], attn_in, accumulate)


def _normed(ops: Operations, layer: Layer, name: str, total: Array, norm: Norm) -> Array:
    """A norm's output: the one that was kept, or a new one from its input."""
    again = layer.buffers.get(f"{name}_again")
    if again is None:
        return layer.buffers[name]
    ops.add_norm(total, norm=norm, out=again)
    return again
