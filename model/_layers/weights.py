"""Weights as records: a linear layer or a norm with its gradients, and those that make up a block.

Every product of a pass goes through a `Linear`, which alone knows whether its weight is frozen.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from rawkernels._operations import Operations
from rawkernels._records import Activation, Array, Dropout, Norm

from .block import Block


class Linear(NamedTuple):
    """y = x weightᵀ + bias. The bias's gradient is summed by the kernel that makes dy."""

    weight: Array  # [out, in], in the activations' type
    bias: Array
    dweight: Array | None = None  # None while the weight is frozen
    dbias: Array | None = None

    def forward(self, ops: Operations, x: Array, out: Array) -> None:
        ops.linear(x, self.weight, self.bias, out)

    def forward_activation(
        self, ops: Operations, x: Array, activation: Activation, preactivation: Array | None, out: Array
    ) -> None:
        ops.linear_activation(x, self.weight, self.bias, activation, preactivation, out)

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
        ops.linear_add_norm(x, self.weight, self.bias, dropout, residual, total, norm, out, stats)

    def grad_weight(self, ops: Operations, dy: Array, x: Array, accumulate: bool) -> None:
        if self.dweight is not None:
            ops.linear_grad_weight(dy, x, self.dweight, accumulate)

    def grad_input(self, ops: Operations, dy: Array, out: Array, add: Array | None = None) -> None:
        ops.linear_grad_input(dy, self.weight, out, add)

    def grad_activation(
        self,
        ops: Operations,
        dy: Array,
        preactivation: Array,
        activation: Activation,
        out: Array,
        dbias: Array,
        accumulate: bool,
        rebuilt: Array | None,
    ) -> None:
        """`grad_input`, and on through the activation before this layer, whose linear layer has `dbias`."""
        ops.linear_grad_activation(
            dy, self.weight, preactivation, activation, out, dbias, accumulate, rebuilt
        )

    def backward(self, ops: Operations, x: Array, dy: Array, dx: Array, accumulate: bool) -> None:
        """All three gradients, where no other kernel has summed the bias's."""
        ops.column_sum(dy, self.dbias, accumulate)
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


class BlockWeights(NamedTuple):
    qkv: Linear
    attention_output: Linear
    middle_norm: LayerNorm  # between the two branches
    inner: Linear
    output: Linear
    outer_norm: LayerNorm  # first in a pre-norm block, and last in a post-norm one


class Tensors(NamedTuple):
    """Arrays by name, from which records are made. A record's two names are a stem and "w" or "b"."""

    weights: Mapping[str, Array]
    grads: Mapping[str, Array]  # empty for inference, and without the matrices that are frozen

    def linear(self, stem: str) -> Linear:
        weight, bias = f"{stem}w", f"{stem}b"
        return Linear(self.weights[weight], self.weights[bias], self.grads.get(weight), self.grads.get(bias))

    def layer_norm(self, stem: str, eps: float) -> LayerNorm:
        gain, shift, dgain, dshift = self.linear(stem)
        return LayerNorm(Norm(gain, shift, eps), dgain, dshift)

    def block(self, block: Block, prefix: str = "") -> BlockWeights:
        return BlockWeights(
            self.linear(f"{prefix}attn_qkv"),
            self.linear(f"{prefix}attn_o"),
            self.layer_norm(f"{prefix}attn_n", block.eps),
            self.linear(f"{prefix}inter_"),
            self.linear(f"{prefix}output_"),
            self.layer_norm(f"{prefix}norm_", block.eps),
        )
