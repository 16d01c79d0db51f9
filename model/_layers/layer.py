"""One block, forward and backward, on memory that the caller owns.

    pre-norm                                        post-norm
    attn_in  = LN(x; outer)                         attn_sum = x + D(ATT(x))
    attn_sum = x + D(ATT(attn_in))                  ff_in    = LN(attn_sum; middle)
    ff_in    = LN(attn_sum; middle)                 ff_sum   = ff_in + D(FFN(ff_in))
    y        = attn_sum + D(FFN(ff_in))             y        = LN(ff_sum; outer)

ATT goes through `qkv` and `context`, and FFN through `inner` and `activated`. Their variants are in
attention.py and feed_forward.py. A buffer that forward did not keep is rebuilt by backward as `<name>_again`.
What a product reads is an operand: the buffer itself, or in FP8 a record of its codes.
"""

from typing import Any

from rawkernels._fp8 import Fp8
from rawkernels._operations import Operations
from rawkernels._records import Array, Dropout, Norm

from . import attention, feed_forward, relative
from .block import Block
from .context import ATTENTION_OUTPUT, FEED_FORWARD_OUTPUT, Layer, Tokens
from .fp8 import WEIGHTS
from .weights import BlockWeights


def _branch_dropouts(layer: Layer, tokens: Tokens) -> tuple[Dropout | None, Dropout | None]:
    return (
        layer.dropout(tokens, layer.block.attention.output_dropout, ATTENTION_OUTPUT),
        layer.dropout(tokens, layer.block.feed_forward.output_dropout, FEED_FORWARD_OUTPUT),
    )


def _in_its_precision(layer: Layer, w: BlockWeights) -> BlockWeights:
    if not layer.fp8:
        return w
    return w._replace(
        **{name: getattr(w, name)._replace(fp8=layer.fp8[f"{name}_weight"]) for name in WEIGHTS}
    )


def _weights_to_round(layer: Layer, w: BlockWeights) -> list[Fp8]:
    return [layer.fp8[f"{name}_weight"]._replace(values=getattr(w, name).weight) for name in WEIGHTS]


def round_weights(layer: Layer, w: BlockWeights) -> None:
    """Write their FP8 copies, after a change that was no update."""
    with layer.backend.operations(layer.buffers["operations"]) as ops:
        ops.quantize(_weights_to_round(layer, w))


def _first_operands(ops: Operations, layer: Layer, w: BlockWeights, x: Array) -> Array:
    """`attn_in`, and in FP8 the codes of any weights that have come without."""
    block, attn_in = layer.block, layer.operand("attn_in")
    if layer.fp8:
        missing = [] if block.fp8_copies else _weights_to_round(layer, w)
        if not block.norms_input and not isinstance(x, Fp8):
            missing.append(layer.fp8["attn_in"]._replace(values=x))
        if missing:
            ops.quantize(missing)
    if block.norms_input:
        ops.add_norm(x, norm=w.outer_norm.norm, out=attn_in, stats=layer.buffers.get("outer_stats"))
    return x if attn_in is None else attn_in


def forward(layer: Layer, w: BlockWeights, tokens: Tokens, x: Array, y: Array) -> None:
    """y = layer(x), both [tokens, hidden].

    Between two post-norm layers in FP8, that is the upper one's `attn_in` with its values.
    """
    block, b, w = layer.block, layer.buffers, _in_its_precision(layer, w)
    ff_in, activated = layer.operand("ff_in"), layer.operand("activated")
    attention_dropout, ff_dropout = _branch_dropouts(layer, tokens)
    with layer.backend.operations(b["operations"]) as ops:
        attention.forward(ops, layer, w, tokens, _first_operands(ops, layer, w, x))
        context, residual = layer.operand("context"), x.values if isinstance(x, Fp8) else x
        middle = w.middle_norm.norm, ff_in, b.get("middle_stats")
        w.attention_output.forward_add_norm(ops, context, attention_dropout, residual, b["attn_sum"], *middle)

        feed_forward.activate(ops, layer, w, tokens, ff_in, b.get("inner"), activated)
        if block.pre_norm:
            w.output.forward_add_norm(ops, activated, ff_dropout, b["attn_sum"], y)
        else:
            outer = w.outer_norm.norm, y, b.get("outer_stats")
            w.output.forward_add_norm(ops, activated, ff_dropout, b["ff_in"], b["ff_sum"], *outer)


def written_once(block: Block, w: BlockWeights) -> list[Array]:
    """The gradients that backward finishes in one product. The relative table's adds to that of `qkv`."""
    linears = w.attention_output, w.inner, w.output, *([] if block.attention.relative_rows else [w.qkv])
    return [linear.dweight for linear in linears if linear.dweight is not None]


def rebuild_input(layer: Layer, below: Layer, of_below: BlockWeights, x: Array) -> None:
    """A post-norm layer's output again, so that a stack need not keep it beside its norm's input."""
    with layer.backend.operations(layer.buffers["operations"]) as ops:
        ops.add_norm(below.buffers["ff_sum"], norm=of_below.outer_norm.norm, out=x)


def backward(
    layer: Layer, w: BlockWeights, tokens: Tokens, x: Array, dy: Array, dx: Array | None, accumulate: bool
) -> None:
    """The weights' gradients, and `dx` if it is wanted. The buffers that `forward` kept stay as they are.

    A pre-norm branch with no bias, dropout or FP8 has no `d_*_out`: it reads its residual sum's gradient.
    """
    w = _in_its_precision(layer, w)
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
    d_out = layer.operand("d_ff_out")
    into_branch: dict[str, Any] = {"dropout": ff_dropout, "dx": d_out, "dbias": w.output.dbias}
    if not pre_norm:
        w.outer_norm.backward(
            ops, dy, b["ff_sum"], b["outer_stats"], dtotal=b["d_sum"], accumulate=accumulate, **into_branch
        )
    elif d_out is not None:
        ops.add_norm_backward(dy, accumulate=accumulate, **into_branch)
    ff_in = _normed(ops, layer, "ff_in", b["attn_sum"], w.middle_norm.norm)
    feed_forward.backward(ops, layer, w, tokens, ff_in, dy if d_out is None else d_out, accumulate)

    w.inner.grad_input(ops, layer.operand("d_inner"), b["d_branch"], add=None if pre_norm else b["d_sum"])
    w.middle_norm.backward(
        ops,
        b["d_branch"],
        b["attn_sum"],
        b["middle_stats"],
        dskip=dy if pre_norm else None,
        dtotal=b["d_sum"],
        dropout=attention_dropout,
        dx=layer.operand("d_attn_out"),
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
    d_out, d_context = layer.operand("d_attn_out"), b.get("d_context", b["d_branch"])
    d_out = b["d_sum"] if d_out is None else d_out
    w.attention_output.grad_weight(ops, d_out, layer.operand("context"), accumulate)
    w.attention_output.grad_input(ops, d_out, d_context)
    attention.backward(ops, layer, w, tokens, d_context, accumulate)
    d_qkv = layer.operand("d_qkv")
    # The norm's backward reads what its output was made from, so it rebuilds that on the way.
    rebuilt = b.get("attn_in_again") if norms_input and not layer.fp8 else None
    if rebuilt is None:
        w.qkv.grad_weight(ops, d_qkv, _attention_input(ops, layer, w, x), accumulate)
    if norms_input:
        w.qkv.grad_input(ops, d_qkv, b["d_branch"])
        results: dict[str, Any] = {"dtotal": dx, "accumulate": accumulate, "rebuilt": rebuilt}
        w.outer_norm.backward(ops, b["d_branch"], x, b["outer_stats"], dskip=b["d_sum"], **results)
    elif dx is not None:
        w.qkv.grad_input(ops, d_qkv, dx, add=b["d_sum"])
    if rebuilt is not None:
        w.qkv.grad_weight(ops, d_qkv, rebuilt, accumulate)


def _attention_input(ops: Operations, layer: Layer, w: BlockWeights, x: Array) -> Array:
    if layer.block.norms_input:
        return _normed(ops, layer, "attn_in", x, w.outer_norm.norm)
    if layer.block.needs_input_again:
        return x if isinstance(x, Fp8) else layer.to_operand(ops, "attn_in_again", x)
    return layer.fp8["attn_in"]


def _normed(ops: Operations, layer: Layer, name: str, total: Array, norm: Norm) -> Array:
    """A norm's output: the one that was kept, or a new one from its input."""
    again = layer.operand(f"{name}_again")
    if again is None:
        return layer.operand(name)
    ops.add_norm(total, norm=norm, out=again)
    return again
