"""A block's attention, from its input through `qkv` to `context`, and back to `d_qkv`."""

from rawkernels._operations import Operations
from rawkernels._records import Array, Attention

from . import relative
from .context import ATTENTION_WEIGHTS, Layer, Tokens
from .weights import BlockWeights


def _spec(layer: Layer, tokens: Tokens) -> Attention:
    own, bias = layer.block.attention, tokens.distance_bias
    return Attention(
        tokens.offsets,
        tokens.max_length,
        own.heads,
        own.causal,
        tokens.mask,
        layer.dropout(tokens, own.dropout, ATTENTION_WEIGHTS),
        own.window,
        own.group,
        None if own.theta is None else tokens.rotary[own.theta],
        bias.values if bias and own.distance_bias else None,
        layer.buffers.get("distance_qk"),
        own.any_order,
    )


def forward(ops: Operations, layer: Layer, w: BlockWeights, tokens: Tokens, x: Array) -> None:
    b, spec = layer.buffers, _spec(layer, tokens)
    if spec.rotary:
        w.qkv.forward_rotary(ops, x, spec, b["qkv"], w.head_norms and w.head_norms.norm, b.get("unnormed"))
    else:
        w.qkv.forward(ops, x, b["qkv"])
    if layer.block.attention.relative_rows:
        relative.project(ops, layer, w, tokens)
    ops.attention(b["qkv"], spec, layer.operand("context"), b["lse"], b.get("bits"))


def backward(
    ops: Operations, layer: Layer, w: BlockWeights, tokens: Tokens, d_context: Array, accumulate: bool
) -> None:
    """With the gradients of the vectors on the way. `relative.backward` follows, in a later block."""
    b, spec = layer.buffers, _spec(layer, tokens)
    bits = b.get("bits")
    if "bits_again" in b and spec.dropout:
        bits = b["bits_again"]
        ops.attention_bits(spec, d_context.shape[0], bits)
    d_distance = b.get("d_distance_qk")
    if tokens.distance_bias and layer.block.attention.distance_bias:
        d_distance = tokens.distance_bias.gradient
    kept = b["qkv"], b["context"], b["lse"], bits, spec
    if not w.head_norms:
        ops.attention_backward(d_context, *kept, layer.operand("d_qkv"), w.qkv.dbias, accumulate, d_distance)
        return
    # The norms lie between the bias and attention.
    ops.attention_backward(d_context, *kept, b["d_qkv"], None, accumulate, d_distance)
    w.head_norms.backward(ops, b["d_qkv"], b["unnormed"], spec, accumulate)
    w.qkv.grad_bias(ops, b["d_qkv"], accumulate)
    layer.to_operand(ops, "d_qkv", b["d_qkv"])
