"""One block, forward and backward, on memory that the caller owns.

    pre-norm                                        post-norm
    attn_in  = LN(x; outer)                         attn_sum = x + D(ATT(x))
    attn_sum = x + D(ATT(attn_in))                  ff_in    = LN(attn_sum; middle)
    ff_in    = LN(attn_sum; middle)                 ff_sum   = ff_in + D(FFN(ff_in))
    y        = attn_sum + D(FFN(ff_in))             y        = LN(ff_sum; outer)

ATT goes through `qkv` and `context`, and FFN through `inner` and `activated`. Their variants are in
attention.py and feed_forward.py. A buffer that forward did not keep is rebuilt by backward as `<name>_again`.
"""

from typing import Any

from rawkernels._operations import Operations
from rawkernels._records import Array, Dropout, Norm

from . import attention, feed_forward, relative
from .context import ATTENTION_OUTPUT, FEED_FORWARD_OUTPUT, Layer, Tokens
from .weights import BlockWeights


def _branch_dropouts(layer: Layer, tokens: Tokens) -> tuple[Dropout | None, Dropout | None]:
    return (
        layer.dropout(tokens, layer.block.attention.output_dropout, ATTENTION_OUTPUT),
        layer.dropout(tokens, layer.block.feed_forward.output_dropout, FEED_FORWARD_OUTPUT),
    )


def forward(layer: Layer, w: BlockWeights, tokens: Tokens, x: Array, y: Array) -> None:
    """y = layer(x), both [tokens, hidden]."""
    block, b = layer.block, layer.buffers
    attention_dropout, ff_dropout = _branch_dropouts(layer, tokens)
    with layer.backend.operations(b["operations"]) as ops:
        attn_in = x
        if block.norms_input:
            attn_in = b["attn_in"]
            ops.add_norm(x, norm=w.outer_norm.norm, out=attn_in, stats=b.get("outer_stats"))
        attention.forward(ops, layer, w, tokens, attn_in)
        middle = w.middle_norm.norm, b["ff_in"], b.get("middle_stats")
        w.attention_output.forward_add_norm(ops, b["context"], attention_dropout, x, b["attn_sum"], *middle)

        feed_forward.activate(ops, layer, w, tokens, b["ff_in"], b.get("inner"), b["activated"])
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
    """The weights' gradients, and `dx` if it is wanted. The buffers that `forward` kept stay as they are.

    A pre-norm branch with no bias and no dropout has no `d_*_out`: it reads its residual sum's gradient.
    """
    with layer.backend.operations(layer.buffers["operations"]) as ops:
        _second_half_backward(ops, layer, w, tokens, dy, accumulate)
        _first_half_backward(ops, layer, w, tokens, x, dx, accumulate)
    if layer.block.attention.relative_rows:
        relative.backward(layer, w, tokens)


def _second_half_backward(
    ops: Operations, layer: Layer, w: BlockWeights, tokens: Tokens, dy: Array, accumulate: bool
) -> None:
    """From `dy` to `d_sum`, the gradient of `attn_sum`, and through its dropout to `d_attn_out`."""
    pre_norm, b = layer.block.pre_norm, layer.buffers
    attention_dropout, ff_dropout = _branch_dropouts(layer, tokens)
    into_branch: dict[str, Any] = {"dropout": ff_dropout, "dx": b.get("d_ff_out"), "dbias": w.output.dbias}
    if not pre_norm:
        w.outer_norm.backward(
            ops, dy, b["ff_sum"], b["outer_stats"], dtotal=b["d_sum"], accumulate=accumulate, **into_branch
        )
    elif "d_ff_out" in b:
        ops.add_norm_backward(dy, accumulate=accumulate, **into_branch)
    ff_in = _normed(ops, layer, "ff_in", b["attn_sum"], w.middle_norm.norm)
    feed_forward.backward(ops, layer, w, tokens, ff_in, b.get("d_ff_out", dy), accumulate)

    w.inner.grad_input(ops, b["d_inner"], b["d_branch"], add=None if pre_norm else b["d_sum"])
    w.middle_norm.backward(
        ops,
        b["d_branch"],
        b["attn_sum"],
        b["middle_stats"],
        dskip=dy if pre_norm else None,
        dtotal=b["d_sum"],
        dropout=attention_dropout,
        dx=b.get("d_attn_out"),
        dbias=w.attention_output.dbias,
        accumulate=accumulate,
    )


def _first_half_backward(
    ops: Operations,
    layer: Layer,
    w: BlockWeights,
    tokens: Tokens,
    x: Array,
    dx: Array | None,
    accumulate: bool,
) -> None:
    """From `d_sum` and `d_attn_out` to `dx`."""
    norms_input, b = layer.block.norms_input, layer.buffers
    d_out, d_context = b.get("d_attn_out", b["d_sum"]), b.get("d_context", b["d_branch"])
    w.attention_output.grad_weight(ops, d_out, b["context"], accumulate)
    w.attention_output.grad_input(ops, d_out, d_context)
    attention.backward(ops, layer, w, tokens, d_context, accumulate)
    attn_in = _normed(ops, layer, "attn_in", x, w.outer_norm.norm) if norms_input else x
    w.qkv.grad_weight(ops, b["d_qkv"], attn_in, accumulate)

    if norms_input:
        w.qkv.grad_input(ops, b["d_qkv"], b["d_branch"])
        w.outer_norm.backward(
            ops, b["d_branch"], x, b["outer_stats"], dskip=b["d_sum"], dtotal=dx, accumulate=accumulate
        )
    elif dx is not None:
        w.qkv.grad_input(ops, b["d_qkv"], dx, add=b["d_sum"])


def _normed(ops: Operations, layer: Layer, name: str, total: Array, norm: Norm) -> Array:
    """A norm's output: the one that was kept, or a new one from its input."""
    again = layer.buffers.get(f"{name}_again")
    if again is None:
        return layer.buffers[name]
    ops.add_norm(total, norm=norm, out=again)
    return again
