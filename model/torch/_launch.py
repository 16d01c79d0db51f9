"""Queueing one pass of the operator with little of the host's time.

Launching a layer's kernels from Python can take longer than running them. So a pass whose addresses
recur is replayed as a graph, and two things make them recur:

- The mask and the `Extras` are small, and their addresses wander. Forward writes the latter into a header,
  which backward finds in `saved`, and each pass prepares the mask in its scratch.
- In a small batch everything wanders, and copies are cheap. Its tensors are staged beside the scratch
  too, which leaves a single address.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rawkernels._records import Array, Rotary
from rawkernels._rounding import round_up

from .._adapters.binding import Layout, bind, bind_table, bind_table_sums, bind_weights
from .._adapters.replay import Replays, Work
from .._core.planner import ALIGNMENT
from .._layers.context import DistanceBias, RelativeTable, Tokens
from .._layers.fp8 import scales_shape
from .._layers.masks import MaskForm
from . import _fp8
from ._header import Extras, Header
from ._tensors import as_array, capturing, in_order, plain

_SAVED = 2  # its position among a pass's tensors

#: The most bytes of tensors for each layer that are staged, by device type. A GPU copies these in a
#: tenth of the time that the host takes to launch a layer.
STAGED_BYTES = {"cuda": 64 << 20}

_REPLAYS = Replays()


class Problem(NamedTuple):
    """All that is fixed by the shapes of the operator's arguments."""

    layout: Layout
    form: MaskForm | None
    tokens: int
    max_length: int
    header: Header
    dropout: bool
    frozen: str = ""  # as for `backward`

    @property
    def saved_size(self) -> int:
        """Bytes kept for backward: the layers' buffers, then the header."""
        return self.layout.saved.size + self.header.size if self.layout.stack.for_backward else 0


def _tokens(problem: Problem, header: int, weights: int, mask: Array, sums: Array | None) -> Tokens:
    layout, attention = problem.layout, problem.layout.block.attention
    parts = problem.header.bind(layout.backend, header)
    key = parts["key"] if problem.dropout else None
    tokens = Tokens(parts["offsets"], problem.max_length, mask if problem.form else None, key)
    if attention.theta is not None:
        return tokens._replace(rotary={attention.theta: Rotary(parts["positions"], parts["frequencies"])})
    if attention.distance_bias:
        return tokens._replace(distance_bias=DistanceBias(bind_table(layout, weights), sums))
    if attention.relative_rows:
        table = RelativeTable(bind_table(layout, weights), parts["positions"], parts["order"], sums)
        return tokens._replace(relative=table)
    return tokens


def _work(problem: Problem, addresses: Sequence[int]) -> Work:
    scratch, header, x, weights, saved, *results = addresses
    layout, backend = problem.layout, problem.layout.backend
    if layout.stack.for_backward:
        header = saved + layout.saved.size
    stack, mask = bind(layout, saved, scratch)
    is_forward = len(results) == 1
    sums = bind_table_sums(layout, scratch) if layout.table_shape[0] and not is_forward else None
    tokens = _tokens(problem, header, weights, mask, sums)
    shape = problem.tokens, layout.block.hidden
    rows = [backend.wrap(address, shape, layout.dtype, None) for address in (x, *results[:2])]
    if is_forward:
        records = bind_weights(layout, weights)
        return lambda: stack.forward(records, tokens, rows[0], rows[1])
    records = bind_weights(layout, weights, results[2], problem.frozen.split())

    def backward() -> None:
        stack.backward(records, tokens, rows[0], rows[1], rows[2], accumulate=False)

    def backward_with_table() -> None:
        with backend.operations() as ops:
            ops.zero(sums)
        backward()
        with backend.operations() as ops:
            ops.copy(sums, bind_table(layout, results[2]))

    return backward if sums is None else backward_with_table


def _fp8_scales(problem: Problem, scratch: Tensor, saved: Tensor) -> tuple[Tensor, Tensor | None]:
    """The pass's own, and those that forward keeps for backward."""
    layout, shape = problem.layout, scales_shape(problem.layout.layers)
    own = scratch.narrow(0, layout.scratch.offsets["scales"], 4 * math.prod(shape))
    kept = problem.header.scales(saved) if layout.stack.for_backward else None
    return own.view(torch.float32).view(shape), kept


def launch(
    problem: Problem,
    mask: Tensor | None,
    extras: Extras,
    tensors: Sequence[Tensor],
    read: Sequence[int],
    written: Sequence[int],
) -> None:
    """Forward on the plain `tensors` (x, weights, saved, y), or backward on (..., saved, dy, dx, dweights).

    `read` and `written` are positions among them.
    """
    layout, form, length = problem.layout, problem.form, problem.max_length
    backend, device = layout.backend, tensors[0].device
    in_graph = capturing(device)
    sizes = [tensor.nbytes for tensor in tensors]
    staged = not in_graph and sum(sizes) <= layout.layers * STAGED_BYTES.get(device.type, 0)

    sizes = [layout.scratch.size, problem.header.size, *(sizes if staged else ())]
    starts = [0, *itertools.accumulate(round_up(size, ALIGNMENT) for size in sizes)]
    block = torch.empty(starts.pop(), dtype=torch.uint8, device=device)
    base = block.data_ptr()
    addresses = (*(base + start for start in starts), *(() if staged else map(Tensor.data_ptr, tensors)))

    def part(index: int, dtype: torch.dtype) -> Tensor:
        return block[starts[index] : starts[index] + sizes[index]].view(dtype)

    for i in read if staged else ():
        part(2 + i, tensors[i].dtype).copy_(tensors[i].view(-1))
    if not layout.stack.for_backward:
        problem.header.write(part(1, torch.uint8), extras)
    elif _SAVED in written:
        problem.header.write(part(2 + _SAVED, torch.uint8) if staged else tensors[_SAVED], extras)
    if mask is not None and form is not None:
        mask = plain("attention_mask", mask.reshape(form.given).expand(*form.given[:3], length))
    scales = _fp8_scales(problem, block, tensors[_SAVED]) if layout.block.fp8 else None
    if scales:
        _fp8.begin(*scales, is_forward=_SAVED in written)

    if in_graph:  # a graph cannot be launched into another
        work = _work(problem, addresses)
    else:
        work = _REPLAYS.get(backend, (problem, addresses), lambda: _work(problem, addresses))
    with in_order(backend, device):
        if mask is not None and form is not None:
            _, prepared = bind(layout, addresses[4], base)
            with backend.operations() as ops:
                ops.prepare_mask(as_array(backend, mask), form.causal, prepared)
        work()
    for i in written if staged else ():
        tensors[i].view(-1).copy_(part(2 + i, tensors[i].dtype))
    if scales:
        _fp8.end(*scales, is_forward=_SAVED in written)
