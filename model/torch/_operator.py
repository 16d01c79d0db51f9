"""`torch.ops.rawkernels.layers`: one or more transformer layers as one differentiable operator.

All weights arrive as one flat tensor. That keeps dispatch cheap, lets autograd undo the joining and
any cast by itself, and frees the kernels from how the parameters happen to lie in memory.
"""

import functools
import itertools
import reprlib
from collections.abc import Iterable
from typing import Any, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._core.layout import gap_after
from . import _passes
from ._fp8 import lending
from ._tensors import backend_for


def compute_dtype(x: Tensor) -> torch.dtype:
    """Autocast's type where it is on, and otherwise that of `x`."""
    device = x.device.type
    autocast = device != "meta" and torch.is_autocast_enabled(device) and x.dtype != torch.float64
    return torch.get_autocast_dtype(device) if autocast else x.dtype


def flatten_weights(groups: Iterable[Iterable[Tensor]], dtype: torch.dtype) -> Tensor:
    """Join the parameters of each layer, in order. Each is given as its blocks of rows."""
    pieces = []
    for blocks in groups:
        size = 0
        for block in blocks:
            pieces.append(block if block.ndim == 1 else block.reshape(-1))
            size += block.numel()
        if gap_after(size):
            pieces.append(pieces[-1].new_zeros(gap_after(size)))
    return torch.cat(pieces).to(dtype)


def _refuse_forward_mode() -> None:
    """PyTorch would take a custom operator's tangent to be zero."""
    if forward_ad._current_level >= 0:
        raise NotImplementedError("The fused layer has no forward-mode derivative, as in jvp; use backward")


def run_layers(
    x: Tensor,
    weights: Tensor,
    config: str,
    dropout: bool,
    mask: Tensor | None = None,
    offsets: Tensor | None = None,
    max_length: int = 0,
    frozen: str = "",
    positions: Tensor | None = None,
    frequencies: Tensor | None = None,
    fp8_scales: Tensor | None = None,
) -> Tensor:
    """The operator, with a dropout key from PyTorch's generator and autograd's say on what to keep.

    `frozen` names the tensors whose gradients nobody will read, so that an eager backward may skip them.
    Eager passes of FP8 layers start from `fp8_scales`, and leave their own there.
    """
    _refuse_forward_mode()
    if mask is not None and mask.requires_grad and torch.is_grad_enabled():
        raise ValueError("attention_mask: got one that requires a gradient, expected a constant")
    key = torch.randint(-(2**31), 2**31 - 1, (2,), dtype=torch.int32, device=x.device) if dropout else None
    for_backward = torch.is_grad_enabled() and (
        x.requires_grad or weights.requires_grad or torch._C._are_functorch_transforms_active()
    )  # under vmap a tensor does not say whether it requires a gradient
    arguments = x, weights, mask, offsets, key, config, max_length, for_backward, positions, frequencies
    if _is_watched(x, weights):
        return cast("Tensor", layers(*arguments)[0])
    if fp8_scales is not None:
        return cast("Tensor", _DirectFp8.apply(fp8_scales, frozen, *arguments))  # type: ignore[no-untyped-call]
    return cast("Tensor", _Direct.apply(frozen, *arguments))  # type: ignore[no-untyped-call]


def tune_layers(x: Tensor, weights: Tensor, config: str) -> None:
    """Store the fastest kernel for each product at this shape, on a back end that has a choice."""
    tune = getattr(backend_for(x), "tune", None)

    def both_passes() -> None:
        y, saved = layers(x, weights, None, None, None, config, 0, True)
        layers_backward(y, saved, x, weights, None, None, None, config, 0)

    if tune is not None:
        with torch.no_grad():
            tune(both_passes)


@functools.wraps(_passes.forward)
def _checking_offsets(*arguments: Any) -> tuple[Tensor, Tensor]:
    # Anyone can call a registered operator. Reading offsets waits for the device, so `_Direct` does not.
    x, _, _, offsets, _, _, max_length, *_ = arguments
    if offsets is not None and _passes.prepare(*arguments[:8]):
        starts = offsets.tolist()
        lengths = [end - start for start, end in itertools.pairwise(starts)]
        if starts[:1] != [0] or sum(lengths) != len(x) or min(lengths) < 0 or max(lengths) > max_length:
            raise ValueError(
                f"offsets: got {reprlib.repr(starts)}, expected 0 to {len(x)} in steps of 0 to {max_length}"
            )
    return _passes.forward(*arguments)


layers = torch.library.custom_op("rawkernels::layers", _checking_offsets, mutates_args=())
layers_backward = torch.library.custom_op("rawkernels::layers_backward", _passes.backward, mutates_args=())


@layers.register_fake
def _(*arguments: Any) -> tuple[Tensor, Tensor]:
    x, weights, mask, offsets, _, _, max_length, for_backward, *_ = arguments
    sizes = [size for tensor in (x, weights, mask, offsets) if tensor is not None for size in tensor.shape]
    size: int | torch.SymInt
    if not for_backward or x.is_meta:
        size = 0
    elif any(isinstance(size, torch.SymInt) for size in (*sizes, max_length)):
        size = torch.library.get_ctx().new_dynamic_size()  # the planner takes only real numbers
    else:
        problem = _passes.prepare(*arguments[:8])
        size = problem.saved_size if problem else 0
    return x.new_empty(x.shape), x.new_empty((size,), dtype=torch.uint8)


@layers_backward.register_fake
def _(dy: Tensor, saved: Tensor, x: Tensor, weights: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), weights.new_empty(weights.shape)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.set_materialize_grads(False)  # or autograd would make zeros the size of `saved`
    ctx.save_for_backward(output[1], *inputs[:5])
    ctx.options = inputs[5:7]


def _differentiate(ctx: Any, dy: Tensor | None, *unused: None) -> tuple[Tensor | None, ...]:
    if dy is None:
        return (None,) * 10
    _refuse_forward_mode()
    saved, x, *rest = ctx.saved_tensors
    # Only the operator raises if someone goes on to ask for a second derivative.
    backward: Any = layers_backward if torch.is_grad_enabled() or _is_watched(dy, x) else _passes.backward
    return (*backward(dy, saved, x, *rest, *ctx.options), *(None,) * 8)


layers.register_autograd(_differentiate, setup_context=_keep)


def _is_watched(first: Tensor, second: Tensor) -> bool:
    """Whether a compiler, a tracer, a mode or a tensor subclass needs to see the operator."""
    return bool(
        torch.compiler.is_compiling()
        or type(first) is not Tensor
        or type(second) is not Tensor
        or first.is_meta
        or not torch._C._has_storage(first)  # a batch of gradients
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
    )


class _Direct(torch.autograd.Function):
    """The operator without the dispatcher, which costs the host as much as all a layer's launches."""

    @staticmethod
    def forward(ctx: Any, frozen: str, *inputs: Any) -> Tensor:
        output = _passes.forward(*inputs)
        _keep(ctx, inputs, output)
        ctx.options += (frozen,)
        return output[0]

    @staticmethod
    def backward(ctx: Any, *dy: Any) -> tuple[Tensor | None, ...]:
        return None, *_differentiate(ctx, *dy)


class _DirectFp8(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, scales: Tensor, *inputs: Any) -> Tensor:
        ctx.scales = scales
        with lending(scales):
            return _Direct.forward(ctx, *inputs)

    @staticmethod
    def backward(ctx: Any, *dy: Any) -> tuple[Tensor | None, ...]:
        with lending(ctx.scales):
            return None, *_Direct.backward(ctx, *dy)
