"""One transformer layer, forward and backward, on memory that the caller owns.

    pre-LN                                          post-LN
    attn_in  = LN(x; norm)                          attn_sum = x + D(ATT(x))
    attn_sum = x + D(ATT(attn_in))                  ff_in    = LN(attn_sum; attn_n)
    ff_in    = LN(attn_sum; attn_n)                 ff_sum   = ff_in + D(FFN(ff_in))
    y        = attn_sum + D(FFN(ff_in))             y        = LN(ff_sum; norm)

ATT goes through `qkv` and `context`, and FFN through `inner` and `activated`.
A buffer that forward did not keep is rebuilt by backward as `<name>_again`.
"""

from collections.abc import Mapping
from typing import NamedTuple

from rawkernels._backend import Backend
from rawkernels._operations import Operations
from rawkernels._records import Array, Attention, Dropout, Norm

from .config import LayerConfig, activation_of

#: Layer i draws from sites 3i (attention weights), 3i + 1 (attention output) and 3i + 2 (feed-forward).
SITES_PER_LAYER = 3


class Tokens(NamedTuple):
    """What all layers of one pass share."""

    offsets: Array  # as in `Attention`
    max_length: int
    mask: Array | None  # prepared
    key: Array | None  # the dropout key; None turns dropout off


class Layer(NamedTuple):
    """One layer, bound to its memory."""

    backend: Backend
    config: LayerConfig
    weights: Mapping[str, Array]  # in the activations' type
    buffers: Mapping[str, Array]  # both plans of `plan_layer`, bound
    depth: int = 0  # its place in the stack


def _dropout(layer: Layer, tokens: Tokens, site: int) -> Dropout | None:
    probability = layer.config.hidden_dropout if site else layer.config.attn_dropout
    if tokens.key is None or not probability:
        return None
    return Dropout(probability, tokens.key, SITES_PER_LAYER * layer.depth + site)


def _attention(layer: Layer, tokens: Tokens) -> Attention:
    config = layer.config
    dropout = _dropout(layer, tokens, 0)
    return Attention(tokens.offsets, tokens.max_length, config.num_heads, config.causal, tokens.mask, dropout)


def _norms(layer: Layer) -> tuple[Norm, Norm]:
    w, eps = layer.weights, layer.config.layer_norm_eps
    return Norm(w["attn_nw"], w["attn_nb"], eps), Norm(w["norm_w"], w["norm_b"], eps)


def forward(layer: Layer, tokens: Tokens, x: Array, y: Array) -> None:
    """y = layer(x), both [tokens, hidden]."""
    config, w, b = layer.config, layer.weights, layer.buffers
    attn_norm, norm = _norms(layer)
    with layer.backend.operations(b["operations"]) as ops:
        attn_in = x
        if config.pre_layer_norm:
            attn_in = b["attn_in"]
            ops.add_norm(x, norm=norm, out=attn_in, stats=b.get("norm_stats"))
        ops.linear(attn_in, w["attn_qkvw"], w["attn_qkvb"], b["qkv"])
        ops.attention(b["qkv"], _attention(layer, tokens), b["context"], b["lse"], b.get("bits"))
        ops.linear_add_norm(
            b["context"],
            w["attn_ow"],
            w["attn_ob"],
            _dropout(layer, tokens, 1),
            residual=x,
            total=b["attn_sum"],
            norm=attn_norm,
            out=b["ff_in"],
            stats=b.get("attn_stats"),
        )

        ops.linear_activation(
            b["ff_in"], w["inter_w"], w["inter_b"], activation_of(config), b.get("inner"), b["activated"]
        )
        branch = b["activated"], w["output_w"], w["output_b"], _dropout(layer, tokens, 2)
        if config.pre_layer_norm:
            ops.linear_add_norm(*branch, residual=b["attn_sum"], total=y)
        else:
            ops.linear_add_norm(
                *branch, residual=b["ff_in"], total=b["ff_sum"], norm=norm, out=y, stats=b.get("norm_stats")
            )


def rebuild_output(layer: Layer, y: Array) -> None:
    """A post-LN layer's output again, so that a stack need not keep it beside its norm's input."""
    with layer.backend.operations(layer.buffers["operations"]) as ops:
        ops.add_norm(layer.buffers["ff_sum"], norm=_norms(layer)[1], out=y)


def _normed(ops: Operations, layer: Layer, name: str, total: Array, norm: Norm) -> Array:
    """A norm's output: the one that was kept, or a new one from its input."""
    again = layer.buffers.get(f"{name}_again")
    if again is None:
        return layer.buffers[name]
    ops.add_norm(total, norm=norm, out=again)
    return again


def backward(
    layer: Layer,
    tokens: Tokens,
    x: Array,
    dy: Array,
    dx: Array,
    grads: Mapping[str, Array],
    accumulate: bool,
) -> None:
    """dx and the twelve `grads`, after `forward` with the same arguments. Saved buffers stay as they are."""
    config, w, b, g = layer.config, layer.weights, layer.buffers, grads
    pre_norm, activation = config.pre_layer_norm, activation_of(config)
    attn_norm, norm = _norms(layer)
    with layer.backend.operations(b["operations"]) as ops:
        dropout = _dropout(layer, tokens, 2)
        if pre_norm:
            ops.add_norm_backward(
                dy, dropout=dropout, dx=b["d_ff_out"], dbias=g["output_b"], accumulate=accumulate
            )
        else:
            ops.add_norm_backward(
                dy,
                norm=norm,
                total=b["ff_sum"],
                stats=b["norm_stats"],
                dropout=dropout,
                dtotal=b["d_sum"],
                dx=b["d_ff_out"],
                dgain=g["norm_w"],
                dshift=g["norm_b"],
                dbias=g["output_b"],
                accumulate=accumulate,
            )

        ff_in = _normed(ops, layer, "ff_in", b["attn_sum"], attn_norm)
        activated = b["activated_again"]
        if config.gelu_checkpoint:
            inner, rebuilt = b["inner_again"], None
            ops.linear_activation(ff_in, w["inter_w"], w["inter_b"], activation, inner, activated)
        else:
            inner, rebuilt = b["inner"], activated
        ops.linear_grad_activation(
            b["d_ff_out"], w["output_w"], inner, activation, b["d_inner"], g["inter_b"], accumulate, rebuilt
        )
        ops.linear_grad_weight(b["d_ff_out"], activated, g["output_w"], accumulate)
        ops.linear_grad_weight(b["d_inner"], ff_in, g["inter_w"], accumulate)
        ops.linear_grad_input(b["d_inner"], w["inter_w"], b["d_branch"], None if pre_norm else b["d_sum"])
        ops.add_norm_backward(
            b["d_branch"],
            norm=attn_norm,
            total=b["attn_sum"],
            stats=b["attn_stats"],
            dskip=dy if pre_norm else None,
            dropout=_dropout(layer, tokens, 1),
            dtotal=b["d_sum"],
            dx=b["d_attn_out"],
            dgain=g["attn_nw"],
            dshift=g["attn_nb"],
            dbias=g["attn_ob"],
            accumulate=accumulate,
        )

        ops.linear_grad_weight(b["d_attn_out"], b["context"], g["attn_ow"], accumulate)
        ops.linear_grad_input(b["d_attn_out"], w["attn_ow"], b["d_branch"])
        spec, bits = _attention(layer, tokens), b.get("bits")
        if "bits_again" in b and spec.dropout:
            bits = b["bits_again"]
            ops.attention_bits(spec, x.shape[0], bits)
        ops.attention_backward(
            b["d_branch"],
            b["qkv"],
            b["context"],
            b["lse"],
            bits,
            spec,
            b["d_qkv"],
            g["attn_qkvb"],
            accumulate,
        )
        attn_in = _normed(ops, layer, "attn_in", x, norm) if pre_norm else x
        ops.linear_grad_weight(b["d_qkv"], attn_in, g["attn_qkvw"], accumulate)
        if pre_norm:
            ops.linear_grad_input(b["d_qkv"], w["attn_qkvw"], b["d_branch"])
            ops.add_norm_backward(
                b["d_branch"],
                norm=norm,
                total=x,
                stats=b["norm_stats"],
                dskip=b["d_sum"],
                dtotal=dx,
                dgain=g["norm_w"],
                dshift=g["norm_b"],
                accumulate=accumulate,
            )
        else:
            ops.linear_grad_input(b["d_qkv"], w["attn_qkvw"], dx, b["d_sum"])
