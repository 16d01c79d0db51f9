"""`torch.ops.rawkernels.layers`: one or more transformer layers as one differentiable operator.

All weights arrive as one flat tensor. That keeps dispatch cheap, lets autograd undo the joining and
any cast by itself, and frees the kernels from how the parameters happen to lie in memory.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rawkernels._checks import as_compute_dtype, check_shape

from .._binding import Layout, bind, cached_layout, gap_after, parse_config, weight_offsets, weight_views
from .._layer_core import Tokens
from .._layer_memory import layer_extent
from .._masks import MaskForm, mask_form
from ._tensors import as_array, backend_for, in_order, numpy_dtype, plain

# Gaps between saved buffers are never written. Up to this size clearing them costs nothing, and lets
# tools that compare an operator's outputs see equal bytes.
_CLEARED_BYTES = 2**23


def compute_dtype(x: Tensor) -> torch.dtype:
    """Autocast's type where it is on, and otherwise that of `x`."""
    device = x.device.type
    autocast = device != "meta" and torch.is_autocast_enabled(device) and x.dtype != torch.float64
    return torch.get_autocast_dtype(device) if autocast else x.dtype


def flatten_weights(groups: Iterable[Iterable[Tensor]], dtype: torch.dtype) -> Tensor:
    """Join the twelve parameters of each layer, in order. Each is given as its blocks of rows."""
    pieces = []
    for blocks in groups:
        size = 0
        for block in blocks:
            pieces.append(block if block.ndim == 1 else block.reshape(-1))
            size += block.numel()
        if gap_after(size):
            pieces.append(pieces[-1].new_zeros(gap_after(size)))
    return torch.cat(pieces).to(dtype)


def run_layers(
    x: Tensor,
    weights: Tensor,
    config: str,
    dropout: bool,
    mask: Tensor | None = None,
    offsets: Tensor | None = None,
    max_length: int = 0,
) -> Tensor:
    """The operator, with a dropout key from PyTorch's generator and autograd's say on what to keep."""
    if mask is not None and mask.requires_grad and torch.is_grad_enabled():
        raise ValueError("attention_mask: got one that requires a gradient, expected a constant")
    key = torch.randint(-(2**31), 2**31 - 1, (2,), dtype=torch.int32, device=x.device) if dropout else None
    for_backward = torch.is_grad_enabled() and (x.requires_grad or weights.requires_grad)
    y: Tensor = layers(x, weights, mask, offsets, key, config, max_length, for_backward)[0]
    return y


def tune_layers(x: Tensor, weights: Tensor, config: str) -> None:
    """Store the fastest kernel for each product at this shape, on a back end that has a choice."""
    tune = getattr(backend_for(x), "tune", None)

    def both_passes() -> None:
        y, saved = layers(x, weights, None, None, None, config, 0, True)
        layers_backward(y, saved, x, weights, None, None, None, config, 0)

    if tune is not None:
        with torch.no_grad():
            tune(both_passes)


class _Call(NamedTuple):
    """The operator's arguments."""

    x: Tensor  # [batch, sequence, hidden], or [tokens, hidden] with `offsets`
    weights: Tensor
    mask: Tensor | None
    offsets: Tensor | None  # as in `Attention`; their values are trusted
    key: Tensor | None  # int32[2]; None turns dropout off
    config: str
    max_length: int  # with `offsets`
    for_backward: bool

    def check(self) -> tuple[int, MaskForm | None]:
        """The number of layers and the form of the mask."""
        x, weights, mask, offsets, key = self[:5]
        config = parse_config(self.config)
        check_shape(
            "hidden_states",
            x,
            (*(("batch", "sequence") if offsets is None else ("tokens",)), config.hidden_size),
        )
        given = {"weights": (weights, x.dtype), "offsets": (offsets, torch.int32), "key": (key, torch.int32)}
        for name, (tensor, dtype) in (given | {"attention_mask": (mask, None)}).items():
            if tensor is not None and tensor.device != x.device:
                raise ValueError(
                    f"{name}: got a tensor on {tensor.device}, expected {x.device} like hidden_states"
                )
            if tensor is not None and (tensor.is_complex() or dtype not in (None, tensor.dtype)):
                raise TypeError(f"{name}: got dtype {tensor.dtype}, expected {dtype or 'real numbers'}")
        size = weight_offsets(config)[-1]
        count = max(1, int(weights.numel()) // size)
        check_shape("weights", weights, (count * size,))
        if key is not None:
            check_shape("key", key, (2,))
        if mask is None:
            return count, None
        if offsets is not None:
            raise ValueError("attention_mask: got one together with offsets, expected none")
        return count, mask_form("attention_mask", mask.shape, mask.is_floating_point(), config, *x.shape[:2])

    def layout(self, count: int, form: MaskForm | None) -> Layout:
        x, config, backend = self.x, parse_config(self.config), backend_for(self.x)
        sizes = x.shape[:2] if self.offsets is None else (self.offsets.numel() - 1, self.max_length)
        dtype = as_compute_dtype(backend, numpy_dtype(x.dtype))
        extent = layer_extent(config, dtype, x.numel() // config.hidden_size, *sizes)
        return cached_layout(
            backend, config, count, extent, form.prepared if form else (0,), self.for_backward
        )


def _run(call: _Call, layout: Layout, form: MaskForm | None, saved: Tensor, *results: Tensor) -> None:
    """Forward into the results (y), or backward with (dy, dx, dweights)."""
    backend, x, weights = layout.backend, plain(call.x), plain(call.weights)
    scratch = torch.empty(layout.scratch.size, dtype=torch.uint8, device=x.device)
    length = x.shape[1] if call.offsets is None else call.max_length
    if call.offsets is None:
        offsets = torch.arange(0, x.shape[0] * length + 1, length, dtype=torch.int32, device=x.device)
    else:
        offsets = plain(call.offsets)
    key = None if call.key is None else plain(call.key)
    mask = None
    if call.mask is not None and form is not None:
        mask = plain(call.mask.reshape(form.given).expand(*form.given[:3], length))

    stack, prepared = bind(layout, weights.data_ptr(), saved.data_ptr(), scratch.data_ptr())
    tokens = Tokens(
        as_array(backend, offsets),
        length,
        None if mask is None else prepared,
        None if key is None else backend.wrap(key.data_ptr(), (2,), np.dtype(np.uint32), key),
    )
    shape = x.numel() // x.shape[-1], x.shape[-1]
    rows = [as_array(backend, tensor, shape) for tensor in (x, *results[:2])]
    with in_order(backend, x.device):
        if mask is not None and form is not None:
            with backend.operations() as ops:
                ops.prepare_mask(as_array(backend, mask), form.causal, prepared)
        if len(results) == 1:
            stack.forward(tokens, rows[0], rows[1])
        else:
            grads = weight_views(backend, layout.config, layout.layers, layout.dtype, results[2].data_ptr())
            stack.backward(tokens, rows[0], rows[1], rows[2], grads, accumulate=False)


@torch.library.custom_op("rawkernels::layers", mutates_args=())
def layers(
    x: Tensor,
    weights: Tensor,
    mask: Tensor | None,
    offsets: Tensor | None,
    key: Tensor | None,
    config: str,
    max_length: int,
    for_backward: bool,
) -> tuple[Tensor, Tensor]:
    """The output, and the bytes that backward needs."""
    call = _Call(x, weights, mask, offsets, key, config, max_length, for_backward)
    count, form = call.check()
    y = x.new_empty(x.shape)
    if not x.numel():
        return y, x.new_empty(0, dtype=torch.uint8)
    layout = call.layout(count, form)
    size = layout.saved.size
    saved = (x.new_zeros if size <= _CLEARED_BYTES else x.new_empty)(size, dtype=torch.uint8)
    _run(call, layout, form, saved, y)
    return y, saved


@torch.library.custom_op("rawkernels::layers_backward", mutates_args=())
def layers_backward(
    dy: Tensor,
    saved: Tensor,
    x: Tensor,
    weights: Tensor,
    mask: Tensor | None,
    offsets: Tensor | None,
    key: Tensor | None,
    config: str,
    max_length: int,
) -> tuple[Tensor, Tensor]:
    """The gradients of `x` and `weights`."""
    call = _Call(x, weights, mask, offsets, key, config, max_length, True)
    count, form = call.check()
    check_shape("dy", dy, x.shape)
    dx = x.new_empty(x.shape)
    if not x.numel():
        return dx, weights.new_zeros(weights.shape)
    layout = call.layout(count, form)
    check_shape("saved", saved, (layout.saved.size,))
    has_gaps = gap_after(layout.config.hidden_size) or gap_after(layout.config.intermediate_size)
    dweights = (weights.new_zeros if has_gaps else weights.new_empty)(weights.shape)
    _run(call, layout, form, saved, plain(dy.to(x.dtype)), dx, dweights)
    return dx, dweights


@layers.register_fake
def _(*arguments: Any) -> tuple[Tensor, Tensor]:
    call = _Call(*arguments)
    x, sizes = call.x, [size for tensor in call[:4] if isinstance(tensor, Tensor) for size in tensor.shape]
    size: int | torch.SymInt
    if not call.for_backward or x.is_meta:
        size = 0
    elif any(isinstance(size, torch.SymInt) for size in (*sizes, call.max_length)):
        size = torch.library.get_ctx().new_dynamic_size()  # the planner takes only real numbers
    else:
        size = call.layout(*call.check()).saved.size if x.numel() else 0
    return x.new_empty(x.shape), x.new_empty((size,), dtype=torch.uint8)


@layers_backward.register_fake
def _(dy: Tensor, saved: Tensor, x: Tensor, weights: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), weights.new_empty(weights.shape)


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.set_materialize_grads(False)  # or autograd would make zeros the size of `saved`
    ctx.save_for_backward(output[1], *inputs[:5])
    ctx.options = inputs[5:7]


def _differentiate(ctx: Any, dy: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    gradients = (None, None) if dy is None else layers_backward(dy, *ctx.saved_tensors, *ctx.options)
    return (*gradients, None, None, None, None, None, None)


layers.register_autograd(_differentiate, setup_context=_keep)
