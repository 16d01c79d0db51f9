"""A block's feed-forward, plain or gated, from its input through `inner` to `activated`, and back."""

from rawkernels._operations import Operations
from rawkernels._records import Array

from .context import GATE, Layer, Tokens
from .weights import BlockWeights


def activate(
    ops: Operations, layer: Layer, w: BlockWeights, tokens: Tokens, x: Array, inner: Array | None, out: Array
) -> None:
    own = layer.block.feed_forward
    if own.gated:
        dropout = layer.dropout(tokens, own.gate_dropout, GATE)
        w.inner.forward_gated(ops, x, own.activation, dropout, inner, out)
    else:
        w.inner.forward_activation(ops, x, own.activation, inner, out)


def backward(
    ops: Operations, layer: Layer, w: BlockWeights, tokens: Tokens, x: Array, dy: Array, accumulate: bool
) -> None:
    """From the gradient of the second product to `d_inner`, with both weights' gradients."""
    b, own = layer.buffers, layer.block.feed_forward
    activated, d_inner = layer.operand("activated_again"), layer.operand("d_inner")
    if layer.block.recompute.inner:
        inner, rebuilt = b["inner_again"], None
        activate(ops, layer, w, tokens, x, inner, activated)
    elif layer.block.keeps_slopes:
        inner, activated, rebuilt = b["inner"], layer.operand("activated"), None
    else:
        inner, rebuilt = b["inner"], activated
    results = d_inner, w.inner.dbias, accumulate, rebuilt
    if own.gated:
        dropout = layer.dropout(tokens, own.gate_dropout, GATE)
        w.output.grad_gated(ops, dy, inner, own.activation, dropout, *results)
    else:
        w.output.grad_activation(ops, dy, inner, own.activation, *results)
    w.output.grad_weight(ops, dy, activated, accumulate)
    w.inner.grad_weight(ops, d_inner, x, accumulate)
