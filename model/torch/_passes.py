"""The two passes of the operator, on real tensors. PyTorch allocates all their memory."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rawkernels._backend import Backend
from rawkernels._checks import as_compute_dtype, check_shape

from .._binding import Layout, bind, gap_after, parse_config, weight_offsets, weight_views
from .._layer_core import Tokens
from .._layer_memory import layer_extent
from .._masks import MaskForm, mask_form
from ._tensors import as_array, backend_for, in_order, numpy_dtype, plain

_UINT32 = np.dtype(np.uint32)

# Gaps between saved buffers are never written. Up to this size they are cleared, so that tools which
# compare an operator's outputs see equal bytes; beyond it that would cost real time.
_CLEARED_BYTES = 2**22


class _Kind(NamedTuple):
    """A tensor without its values."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


def prepare(
    x: Tensor,
    weights: Tensor,
    mask: Tensor | None,
    offsets: Tensor | None,
    key: Tensor | None,
    config: str,
    max_length: int,
    for_backward: bool,
) -> tuple[Layout | None, MaskForm | None]:
    """Check the arguments. An empty batch has no layout."""
    kinds = [t if t is None else _Kind(t.shape, t.dtype, t.device) for t in (x, weights, mask, offsets, key)]
    return _prepare(backend_for(x), *kinds, config, max_length, for_backward)  # type: ignore[arg-type]


@functools.lru_cache(256)
def _prepare(
    backend: Backend,
    x: _Kind,
    weights: _Kind,
    mask: _Kind | None,
    offsets: _Kind | None,
    key: _Kind | None,
    text: str,
    max_length: int,
    for_backward: bool,
) -> tuple[Layout | None, MaskForm | None]:
    config, dtype = parse_config(text), as_compute_dtype(backend, numpy_dtype(x.dtype))
    rows = ("batch", "sequence") if offsets is None else ("tokens",)
    check_shape("hidden_states", x, (*rows, config.hidden_size))
    layers = max(1, weights.shape.numel() // weight_offsets(config)[-1])
    for name, given, expected, shape in (
        ("weights", weights, x.dtype, (layers * weight_offsets(config)[-1],)),
        ("offsets", offsets, torch.int32, ("sequences + 1",)),
        ("key", key, torch.int32, (2,)),
        ("attention_mask", mask, None, None),
    ):
        if given is None:
            continue
        if given.device != x.device:
            raise ValueError(f"{name}: got a tensor on {given.device}, expected hidden_states' {x.device}")
        if given.dtype.is_complex or expected not in (None, given.dtype):
            raise TypeError(f"{name}: got dtype {given.dtype}, expected {expected or 'real numbers'}")
        if shape is not None:
            check_shape(name, given, shape)

    form = None
    sequences, length = x.shape[:2] if offsets is None else (offsets.shape[0] - 1, max_length)
    if mask is not None:
        if offsets is not None:
            raise ValueError("attention_mask: got one together with offsets, expected none")
        form = mask_form(
            "attention_mask", mask.shape, mask.dtype.is_floating_point, config, sequences, length
        )
    if not x.shape.numel():
        return None, form
    extent = layer_extent(config, dtype, x.shape.numel() // config.hidden_size, sequences, length)
    return Layout(backend, config, layers, extent, form.prepared if form else (0,), for_backward), form


def _run(
    layout: Layout,
    form: MaskForm | None,
    inputs: tuple[Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None, int],
    saved: Tensor,
    *results: Tensor,
) -> None:
    """Forward into the results (y), or backward with (dy, dx, dweights)."""
    x, weights, mask, offsets, key, length = inputs
    backend, device, x, weights = layout.backend, x.device, plain(x), plain(weights)
    scratch = torch.empty(layout.scratch.size, dtype=torch.uint8, device=device)
    shape = x.numel() // x.shape[-1], x.shape[-1]
    if offsets is None:
        length = x.shape[1]
        offsets = torch.arange(0, shape[0] + 1, length, dtype=torch.int32, device=device)
    if mask is not None and form is not None:
        mask = plain(mask.reshape(form.given).expand(*form.given[:3], length))
    key = None if key is None else plain(key)

    stack, prepared = bind(layout, weights.data_ptr(), saved.data_ptr(), scratch.data_ptr())
    tokens = Tokens(
        as_array(backend, plain(offsets)),
        length,
        None if mask is None else prepared,
        None if key is None else backend.wrap(key.data_ptr(), (2,), _UINT32, key),
    )
    rows = [as_array(backend, tensor, shape) for tensor in (x, *results[:2])]
    with in_order(backend, device):
        if mask is not None and form is not None:
            with backend.operations() as ops:
                ops.prepare_mask(as_array(backend, mask), form.causal, prepared)
        if len(results) == 1:
            stack.forward(tokens, rows[0], rows[1])
        else:
            grads = weight_views(backend, layout.config, layout.layers, layout.dtype, results[2].data_ptr())
            stack.backward(tokens, rows[0], rows[1], rows[2], grads, accumulate=False)


def forward(
    x: Tensor,
    weights: Tensor,
    mask: Tensor | None,
    offsets: Tensor | None,
    key: Tensor | None,
    config: str,
    max_length: int,
    for_backward: bool,
) -> tuple[Tensor, Tensor]:
    """The output, and the bytes that backward needs.

    `x` is [batch, sequence, hidden], or [tokens, hidden] with the `offsets` and `max_length` of
    `Attention`, whose values are trusted. `key` is int32[2]; None turns dropout off.
    """
    layout, form = prepare(x, weights, mask, offsets, key, config, max_length, for_backward)
    y, size = x.new_empty(x.shape), layout.saved.size if layout else 0
    saved = (x.new_zeros if size <= _CLEARED_BYTES else x.new_empty)(size, dtype=torch.uint8)
    if layout:
        _run(layout, form, (x, weights, mask, offsets, key, max_length), saved, y)
    return y, saved


def backward(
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
    layout, form = prepare(x, weights, mask, offsets, key, config, max_length, True)
    check_shape("dy", dy, x.shape)
    dx = x.new_empty(x.shape)
    if layout is None:
        return dx, weights.new_zeros(weights.shape)
    check_shape("saved", saved, (layout.saved.size,))
    has_gaps = gap_after(layout.config.hidden_size) or gap_after(layout.config.intermediate_size)
    dweights = (weights.new_zeros if has_gaps else weights.new_empty)(weights.shape)
    inputs = x, weights, mask, offsets, key, max_length
    _run(layout, form, inputs, plain(saved), plain(dy.to(x.dtype)), dx, dweights)
    return dx, dweights
