"""Queueing one pass of the operator with little of the host's time.

Launching a layer's kernels from Python can take longer than running them. So a pass whose addresses
recur is replayed as a graph, and two things make them recur:

- The dropout key, the offsets and the mask are small, and their addresses wander. Forward writes the
  first two into a header, which backward finds in `saved`, and each pass prepares the mask in its scratch.
- In a small batch everything wanders, and copies are cheap. Its tensors are staged beside the scratch
  too, which leaves a single address.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rawkernels._rounding import round_up

from .._adapters.binding import Layout, bind, bind_weights
from .._adapters.replay import Replays, Work
from .._core.planner import ALIGNMENT
from .._layers.context import Tokens
from .._layers.masks import MaskForm
from ._tensors import as_array, capturing, in_order, plain

_INT32, _UINT32 = np.dtype(np.int32), np.dtype(np.uint32)
_OFFSETS_AT = 4  # in the header's int32 values, so that they are aligned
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
    sequences: int
    max_length: int
    dropout: bool
    frozen: str = ""  # as for `backward`

    @property
    def header_size(self) -> int:
        return 4 * (_OFFSETS_AT + self.sequences + 1)

    @property
    def saved_size(self) -> int:
        """Bytes kept for backward: the layers' buffers, then the header."""
        return self.layout.saved.size + self.header_size if self.layout.stack.for_backward else 0


def _write_header(problem: Problem, memory: Tensor, offsets: Tensor | None, key: Tensor | None) -> None:
    """The dropout key and the offsets, at the end of `memory`."""
    header = memory[-problem.header_size :].view(torch.int32)
    if key is not None:
        header[:2].copy_(key)
    if offsets is None:
        torch.arange(0, problem.tokens + 1, problem.max_length, out=header[_OFFSETS_AT:])
    else:
        header[_OFFSETS_AT:].copy_(offsets)


def _work(problem: Problem, addresses: Sequence[int]) -> Work:
    scratch, header, x, weights, saved, *results = addresses
    layout, backend = problem.layout, problem.layout.backend
    if layout.stack.for_backward:
        header = saved + layout.saved.size
    stack, mask = bind(layout, saved, scratch)
    tokens = Tokens(
        backend.wrap(header + 4 * _OFFSETS_AT, (problem.sequences + 1,), _INT32, None),
        problem.max_length,
        mask if problem.form else None,
        backend.wrap(header, (2,), _UINT32, None) if problem.dropout else None,
    )
    shape = problem.tokens, layout.block.hidden
    rows = [backend.wrap(address, shape, layout.dtype, None) for address in (x, *results[:2])]
    if len(results) == 1:
        records = bind_weights(layout, weights)
        return lambda: stack.forward(records, tokens, rows[0], rows[1])
    records = bind_weights(layout, weights, results[2], problem.frozen.split())
    return lambda: stack.backward(records, tokens, rows[0], rows[1], rows[2], accumulate=False)


def launch(
    problem: Problem,
    mask: Tensor | None,
    offsets: Tensor | None,
    key: Tensor | None,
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

    sizes = [layout.scratch.size, problem.header_size, *(sizes if staged else ())]
    starts = [0, *itertools.accumulate(round_up(size, ALIGNMENT) for size in sizes)]
    block = torch.empty(starts.pop(), dtype=torch.uint8, device=device)
    base = block.data_ptr()
    addresses = (*(base + start for start in starts), *(() if staged else map(Tensor.data_ptr, tensors)))

    def part(index: int, dtype: torch.dtype) -> Tensor:
        return block[starts[index] : starts[index] + sizes[index]].view(dtype)

    for i in read if staged else ():
        part(2 + i, tensors[i].dtype).copy_(tensors[i].view(-1))
    if not layout.stack.for_backward:
        _write_header(problem, part(1, torch.uint8), offsets, key)
    elif _SAVED in written:
        _write_header(problem, part(2 + _SAVED, torch.uint8) if staged else tensors[_SAVED], offsets, key)
    if mask is not None and form is not None:
        mask = plain("attention_mask", mask.reshape(form.given).expand(*form.given[:3], length))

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
