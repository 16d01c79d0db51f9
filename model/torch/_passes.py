"""The two passes of the operator, on real tensors. PyTorch allocates all their memory."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from rawkernels._backend import Backend
from rawkernels._checks import as_compute_dtype, check_shape

from .._adapters.binding import Layout, block_slots, parse_block, table_shape
from .._core.layout import gap_after
from .._layers.block import Block
from .._layers.masks import mask_form
from .._layers.memory import Sizes
from ._header import Extras, Header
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
    sequences, length = x.shape[:2] if offsets is None else (math.prod(offsets.shape) - 1, max_length)
    table = math.prod(table_shape(block, length))
    table += gap_after(table)
    layers = max(1, (weights.shape.numel() - table) // layer_size)
    for name, given, expected, shape in (
        ("weights", weights, x.dtype, (layers * layer_size + table,)),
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
    header = Header(block, layers, sizes.tokens, sequences, length)
    return Problem(layout, form, sizes.tokens, length, header, key is not None)


def _check_extra(problem: Problem, name: str, given: Tensor | None, dtype: torch.dtype) -> None:
    count = problem.header.counts.get(name)
    expected = None if count is None else f"{count} values of {dtype}"
    if (None if given is None else f"{given.numel()} values of {given.dtype}") != expected:
        got = "None" if given is None else f"shape {list(given.shape)} of {given.dtype}"
        raise ValueError(f"{name}: got {got}, expected {expected}")


@functools.cache
def _has_gaps(block: Block) -> bool:
    return any(gap_after(slot.size) for slot in block_slots(block)[0].values())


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
    positions: Tensor | None = None,
    frequencies: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The output, and the bytes that backward needs.

    `x` is [batch, sequence, hidden], or [tokens, hidden] with the `offsets` and `max_length` of
    `Attention`, whose values are trusted. `key` is int32[2]; None turns dropout off.

    A block with rotary positions takes the `positions` and `frequencies` of `Rotary`. With relative ones,
    the table of `table_shape` follows the layers in `weights`, and for a `RelativeTable`, `positions` has
    the row of each distance. A row outside the table counts as the nearest.
    """
    problem = prepare(x, weights, mask, offsets, key, config, max_length, for_backward)
    if problem is None:
        return x.new_empty(x.shape), x.new_empty(0, dtype=torch.uint8)
    _check_extra(problem, "positions", positions, torch.int32)
    _check_extra(problem, "frequencies", frequencies, torch.float32)
    extras, size = Extras(offsets, key, positions, frequencies), problem.saved_size
    cleared = 0 < size <= _CLEARED_BYTES
    try:
        y, saved = x.new_empty(x.shape), (x.new_zeros if cleared else x.new_empty)(size, dtype=torch.uint8)
        tensors = plain("hidden_states", x), plain("weights", weights), saved, y
        launch(problem, mask, extras, tensors, read=range(3 if cleared else 2), written=(2, 3))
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
    has_gaps = frozen or _has_gaps(problem.layout.block) or gap_after(math.prod(problem.layout.table_shape))
    try:
        dx = x.new_empty(x.shape)
        dweights = (weights.new_zeros if has_gaps else weights.new_empty)(weights.shape)
        inputs = plain("hidden_states", x), plain("weights", weights), plain("saved", saved)
        tensors = *inputs, plain("dy", dy.to(x.device, x.dtype)), dx, dweights
        read = (0, 1, 2, 3, 5) if has_gaps else (0, 1, 2, 3)
        launch(problem._replace(frozen=frozen), mask, Extras(offsets, key), tensors, read, written=(4, 5))
    except (RuntimeError, MemoryError) as error:
        _explain(error, problem, "backward", x.nbytes + weights.nbytes)
        raise
    return dx, dweights
