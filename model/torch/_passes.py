"""The two passes of the operator, on real tensors. PyTorch allocates all their memory."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from rawkernels._backend import Backend
from rawkernels._checks import as_compute_dtype, check_shape

from .._adapters.binding import Layout, block_slots, parse_block
from .._core.layout import gap_after
from .._layers.masks import mask_form
from .._layers.memory import Sizes
from ._launch import Problem, launch
from ._tensors import backend_for, explain_lack_of_memory, numpy_dtype, plain

# Gaps between saved buffers are never written. Up to this size they are cleared, so that tools which
# compare an operator's outputs see equal bytes; beyond it that would cost real time.
_CLEARED_BYTES = 2**22

_MASK_TYPES = {
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.uint16, torch.uint32, torch.uint64, torch.float16, torch.bfloat16, torch.float32, torch.float64),
}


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
) -> Problem | None:
    """Check the arguments. An empty batch gives None."""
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
) -> Problem | None:
    block, dtype = parse_block(text), as_compute_dtype(backend, numpy_dtype(x.dtype))
    rows = ("batch", "sequence") if offsets is None else ("tokens",)
    check_shape("hidden_states", x, (*rows, block.hidden))
    _, layer_size = block_slots(block)
    layers = max(1, weights.shape.numel() // layer_size)
    for name, given, expected, shape in (
        ("weights", weights, x.dtype, (layers * layer_size,)),
        ("offsets", offsets, torch.int32, ("sequences + 1",)),
        ("key", key, torch.int32, (2,)),
        ("attention_mask", mask, None, None),
    ):
        if given is None:
            continue
        if given.device != x.device:
            raise ValueError(f"{name}: got a tensor on {given.device}, expected hidden_states' {x.device}")
        if given.dtype not in ({expected} if expected else _MASK_TYPES):
            wanted = expected or "bools, integers, or floats of 16 bits or more"
            raise TypeError(f"{name}: got dtype {given.dtype}, expected {wanted}")
        if shape is not None:
            check_shape(name, given, shape)

    form = None
    sequences, length = x.shape[:2] if offsets is None else (offsets.shape[0] - 1, max_length)
    if mask is not None:
        if offsets is not None:
            raise ValueError("attention_mask: got one together with offsets, expected none")
        form = mask_form(
            "attention_mask", mask.shape, mask.dtype.is_floating_point, block.attention, sequences, length
        )
    if not x.shape.numel():
        return None
    sizes = Sizes(x.shape.numel() // block.hidden, sequences, length, dtype)
    layout = Layout(backend, block, layers, sizes, form.prepared if form else (0,), for_backward)
    return Problem(layout, form, sizes.tokens, sequences, length, key is not None)


def _explain(error: Exception, problem: Problem, which: str, size: int) -> None:
    """`size` is the bytes of the pass's results."""
    layout = problem.layout
    explain_lack_of_memory(
        error,
        f"The {which} pass of {layout.layers} fused layer(s) on {problem.tokens:,} tokens"
        f" needs {size + layout.scratch.size:,} bytes",
        "Lower the batch size or the sequence length, compute in 16 bits, or checkpoint activations",
    )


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
    problem = prepare(x, weights, mask, offsets, key, config, max_length, for_backward)
    if problem is None:
        return x.new_empty(x.shape), x.new_empty(0, dtype=torch.uint8)
    size = problem.saved_size
    cleared = 0 < size <= _CLEARED_BYTES
    try:
        y, saved = x.new_empty(x.shape), (x.new_zeros if cleared else x.new_empty)(size, dtype=torch.uint8)
        tensors = plain("hidden_states", x), plain("weights", weights), saved, y
        launch(problem, mask, offsets, key, tensors, read=range(3 if cleared else 2), written=(2, 3))
    except (RuntimeError, MemoryError) as error:
        _explain(error, problem, "forward", x.nbytes + size)
        raise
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
    frozen: str = "",
) -> tuple[Tensor, Tensor]:
    """The gradients of `x` and `weights`. Matrices named in `frozen`, between spaces, get zeros."""
    problem = prepare(x, weights, mask, offsets, key, config, max_length, True)
    check_shape("dy", dy, x.shape)
    if problem is None:
        return x.new_empty(x.shape), weights.new_zeros(weights.shape)
    if not saved.numel():
        raise RuntimeError("saved: got nothing, as from a graph that was traced without gradients")
    if (saved.shape, saved.dtype, saved.device) != ((problem.saved_size,), torch.uint8, x.device):
        raise ValueError(
            f"saved: got {saved.numel()} values of {saved.dtype} on {saved.device},"
            f" expected the {problem.saved_size} bytes that forward kept on {x.device}"
        )
    block = problem.layout.block
    has_gaps = frozen or gap_after(block.hidden) or gap_after(block.feed_forward.inner)
    try:
        dx = x.new_empty(x.shape)
        dweights = (weights.new_zeros if has_gaps else weights.new_empty)(weights.shape)
        inputs = plain("hidden_states", x), plain("weights", weights), plain("saved", saved)
        tensors = *inputs, plain("dy", dy.to(x.device, x.dtype)), dx, dweights
        read = (0, 1, 2, 3, 5) if has_gaps else (0, 1, 2, 3)
        launch(problem._replace(frozen=frozen), mask, offsets, key, tensors, read, written=(4, 5))
    except (RuntimeError, MemoryError) as error:
        _explain(error, problem, "backward", x.nbytes + weights.nbytes)
        raise
    return dx, dweights
