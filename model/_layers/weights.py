"""Weights as records: a linear layer or a norm with its gradients, and those that make up a block.

Every product of a pass goes through a `Linear`, which alone knows whether its weight is frozen or in FP8.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from rawkernels._fp8 import Fp8
from rawkernels._operations import Operations
from rawkernels._records import Activation, Array, Attention, Dropout, HeadNorm, Norm

from .block import Block, NormKind


class Linear(NamedTuple):
    """y = x weightᵀ + bias. The bias's gradient is summed by the kernel that makes dy."""

    weight: Array  # [out, in], in the activations' type
    bias: Array | None
    dweight: Array | None = None  # None while the weight is frozen
    dbias: Array | None = None
    fp8: Fp8 | None = None  # the weight for a pass in FP8, whose x and dy are `Fp8` too

    @property
    def operand(self) -> Array:
        return self.fp8 or self.weight

    def first(self, outputs: int) -> "Linear":
        """The layer that gives only its first outputs, and never in FP8."""
        return Linear(*(None if array is None else array[:outputs] for array in self[:4]))

    def forward(self, ops: Operations, x: Array, out: Array) -> None:
        ops.linear(x, self.operand, self.bias, out)

    def forward_activation(
        self, ops: Operations, x: Array, activation: Activation, preactivation: Array | None, out: Array
    ) -> None:
        ops.linear_activation(x, self.operand, self.bias, activation, preactivation, out)

    def forward_gated(
        self,
        ops: Operations,
        x: Array,
        activation: Activation,
        dropout: Dropout | None,
        preactivation: Array | None,
        out: Array,
    ) -> None:
        ops.linear_gated(x, self.operand, self.bias, activation, dropout, preactivation, out)

    def forward_rotary(
        self,
        ops: Operations,
        x: Array,
        spec: Attention,
        qkv: Array,
        norm: HeadNorm | None,
        unnormed: Array | None,
    ) -> None:
        ops.linear_rotary(x, self.operand, self.bias, spec, qkv, norm, unnormed)

    def forward_add_norm(
        self,
        ops: Operations,
        x: Array,
        dropout: Dropout | None,
        residual: Array,
        total: Array,
        norm: Norm | None = None,
        out: Array | None = None,
        stats: Array | None = None,
    ) -> None:
        ops.linear_add_norm(x, self.operand, self.bias, dropout, residual, total, norm, out, stats)

    def grad_bias(self, ops: Operations, dy: Array, accumulate: bool) -> None:
        """Where no other kernel has summed it."""
        if self.dbias is not None:
            ops.column_sum(dy, self.dbias, accumulate)

    def grad_weight(self, ops: Operations, dy: Array, x: Array, accumulate: bool) -> None:
        if self.dweight is not None:
            ops.linear_grad_weight(dy, x, self.dweight, accumulate)

    def grad_input(self, ops: Operations, dy: Array, out: Array, add: Array | None = None) -> None:
        ops.linear_grad_input(dy, self.operand, out, add)

    def grad_activation(
        self,
        ops: Operations,
        dy: Array,
        preactivation: Array,
        activation: Activation,
        out: Array,
        dbias: Array | None,
        accumulate: bool,
        rebuilt: Array | None,
    ) -> None:
        """`grad_input`, and on through the activation before this layer, whose linear layer has `dbias`."""
        ops.linear_grad_activation(
            dy, self.operand, preactivation, activation, out, dbias, accumulate, rebuilt
        )

    def grad_gated(
        self,
        ops: Operations,
        dy: Array,
        preactivation: Array,
        activation: Activation,
        dropout: Dropout | None,
        out: Array,
        dbias: Array | None,
        accumulate: bool,
        rebuilt: Array | None,
    ) -> None:
        """Like `grad_activation`, through a gate."""
        ops.linear_grad_gated(
            dy, self.operand, preactivation, activation, dropout, out, dbias, accumulate, rebuilt
        )

    def backward(self, ops: Operations, x: Array, dy: Array, dx: Array, accumulate: bool) -> None:
        """All three gradients."""
        self.grad_bias(ops, dy, accumulate)
        self.grad_weight(ops, dy, x, accumulate)
        self.grad_input(ops, dy, dx)


class LayerNorm(NamedTuple):
    norm: Norm
    dgain: Array | None = None
    dshift: Array | None = None

    def backward(self, ops: Operations, dout: Array, total: Array, stats: Array, **rest: Any) -> None:
        """`Operations.add_norm_backward` through this norm, whose input was `total`."""
        ops.add_norm_backward(
            dout, norm=self.norm, total=total, stats=stats, dgain=self.dgain, dshift=self.dshift, **rest
        )


_NO_NORM = LayerNorm(Norm(None, None, 0))  # of a block that does not norm its input


class HeadNorms(NamedTuple):
    norm: HeadNorm
    dquery_gain: Array | None = None
    dkey_gain: Array | None = None

    def backward(
        self, ops: Operations, dqkv: Array, unnormed: Array, spec: Attention, accumulate: bool
    ) -> None:
        ops.head_norm_backward(dqkv, unnormed, spec, self.norm, self.dquery_gain, self.dkey_gain, accumulate)


class BlockWeights(NamedTuple):
    qkv: Linear
    attention_output: Linear
    middle_norm: LayerNorm  # between the two branches
    inner: Linear
    output: Linear
    outer_norm: LayerNorm  # first in a pre-norm block, and last in a post-norm one
    head_norms: HeadNorms | None = None


class Tensors(NamedTuple):
    """Arrays by name, from which records are made. A record's two names are a stem and "w" or "b"."""

    weights: Mapping[str, Array]
    grads: Mapping[str, Array]  # empty for inference, and without the matrices that are frozen

    def linear(self, stem: str) -> Linear:
        weight, bias = f"{stem}w", f"{stem}b"
        return Linear(
            self.weights[weight], self.weights.get(bias), self.grads.get(weight), self.grads.get(bias)
        )

    def layer_norm(self, stem: str, eps: float, kind: NormKind = "layer") -> LayerNorm:
        gain, shift, dgain, dshift, _ = self.linear(stem)
        return LayerNorm(Norm(gain, shift, eps, centred=kind != "rms"), dgain, dshift)

    def _head_norms(self, prefix: str, eps: float) -> HeadNorms:
        query, key = (self.linear(f"{prefix}attn_{part}_norm_") for part in "qk")
        return HeadNorms(HeadNorm(query.weight, key.weight, eps), query.dweight, key.dweight)

    def block(self, block: Block, prefix: str = "") -> BlockWeights:
        outer_norm = _NO_NORM
        if f"{prefix}norm_w" in self.weights:
            outer_norm = self.layer_norm(f"{prefix}norm_", block.eps, block.norm)
        return BlockWeights(
            self.linear(f"{prefix}attn_qkv"),
            self.linear(f"{prefix}attn_o"),
            self.layer_norm(f"{prefix}attn_n", block.eps, block.norm),
            self.linear(f"{prefix}inter_"),
            self.linear(f"{prefix}output_"),
            outer_norm,
            self._head_norms(prefix, block.eps) if block.attention.head_norm else None,
        )
