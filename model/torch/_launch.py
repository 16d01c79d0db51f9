"""Queueing one pass of the operator with little of the host's time.

Launching a layer's kernels from Python can take longer than running them. So a pass whose addresses
recur is replayed as a graph, and two things make them recur:

- The dropout key, the offsets and the mask are small, and their addresses wander. Each pass writes them
  beside its scratch.
- In a small batch everything wanders, and copies are cheap. Its tensors are staged beside the scratch
  too, which leaves a single address.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._binding import Layout, bind, weight_views
from .._layer_core import Tokens
from .._masks import MaskForm
from .._planner import ALIGNMENT
from .._replay import Replays, Work
from ._tensors import as_array, in_order, plain

_INT32, _UINT32 = np.dtype(np.int32), np.dtype(np.uint32)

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


def _work(problem: Problem, addresses: Sequence[int]) -> Work:
    scratch, key, offsets, x, weights, saved, *results = addresses
    layout, backend = problem.layout, problem.layout.backend
    stack, mask = bind(layout, weights, saved, scratch)
    tokens = Tokens(
        backend.wrap(offsets, (problem.sequences + 1,), _INT32, None),
        problem.max_length,
        mask if problem.form else None,
        backend.wrap(key, (2,), _UINT32, None) if problem.dropout else None,
    )
    shape = problem.tokens, layout.config.hidden_size
    rows = [backend.wrap(address, shape, layout.dtype, None) for address in (x, *results[:2])]
    if len(results) == 1:
        return lambda: stack.forward(tokens, rows[0], rows[1])
    grads = weight_views(backend, layout.config, layout.layers, layout.dtype, results[2])
    return lambda: stack.backward(tokens, rows[0], rows[1], rows[2], grads, accumulate=False)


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
    capturing = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    sizes = [tensor.nbytes for tensor in tensors]
    staged = not capturing and sum(sizes) <= layout.layers * STAGED_BYTES.get(device.type, 0)

    sizes = [layout.scratch.size, 8, 4 * (problem.sequences + 1), *(sizes if staged else ())]
    starts = [0, *itertools.accumulate(size + -size % ALIGNMENT for size in sizes)]
    block = torch.empty(starts.pop() // 4, dtype=torch.int32, device=device)
    base = block.data_ptr()
    addresses = (*(base + start for start in starts), *(() if staged else map(Tensor.data_ptr, tensors)))

    def part(index: int, dtype: torch.dtype = torch.int32) -> Tensor:
        first, whole = starts[index] // dtype.itemsize, block if dtype == block.dtype else block.view(dtype)
        return whole[first : first + sizes[index] // dtype.itemsize]

    if key is not None:
        part(1).copy_(key)
    if offsets is None:
        torch.arange(0, problem.tokens + 1, length, out=part(2))
    else:
        part(2).copy_(offsets)
    for i in read if staged else ():
        part(3 + i, tensors[i].dtype).copy_(tensors[i].view(-1))
    if mask is not None and form is not None:
        mask = plain(mask.reshape(form.given).expand(*form.given[:3], length))

    if capturing:  # a graph cannot be launched into another
        work = _work(problem, addresses)
    else:
        work = _REPLAYS.get(backend, (problem, addresses), lambda: _work(problem, addresses))
    with in_order(backend, device):
        if mask is not None and form is not None:
            _, prepared = bind(layout, addresses[4], addresses[5], base)
            with backend.operations() as ops:
                ops.prepare_mask(as_array(backend, mask), form.causal, prepared)
        work()
    for i in written if staged else ():
        tensors[i].view(-1).copy_(part(3 + i, tensors[i].dtype))
