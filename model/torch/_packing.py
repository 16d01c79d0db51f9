"""Taking the padding out of a batch, and putting it back."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rawkernels._rounding import round_up

from ._tensors import capturing

IGNORED_LABEL = -100


class Packing(NamedTuple):
    """The real tokens of a batch, then a sequence of filler that rounds their number up."""

    rows: Tensor  # where each packed token comes from among batch · sequence; filler repeats the first
    real: int  # how many are not filler
    offsets: Tensor
    max_length: int

    def pack(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1).index_select(0, self.rows)

    def unpack(self, packed: Tensor, shape: torch.Size) -> Tensor:
        """Padding becomes zeros. Filler is dropped, so it adds nothing to any gradient."""
        padded = packed.new_zeros(shape[0] * shape[1], shape[2])
        return padded.index_copy_(0, self.rows[: self.real], packed[: self.real]).view(shape)


class Batch(NamedTuple):
    """How the layers will see a batch: packed, or dense under `mask`."""

    packing: Packing | None = None
    mask: Tensor | None = None
    scored: Tensor | None = None  # where the labelled tokens are among batch · sequence, if that is known


def read_batch(
    mask: Tensor | None,
    token_labels: Tensor | None,
    skip_padding: bool,
    reads_first: bool,
    counts_distances: bool,
) -> Batch:
    """Pack unless that would change a result that is read. This waits for the device at most once.

    With `reads_first`, a pooler or classifier may read position 0. Attention that `counts_distances` would
    take the tokens on both sides of a gap for neighbours.
    """
    if mask is not None and mask.ndim == 2:
        mask = mask != 0
    can_pack = skip_padding and mask is not None and mask.ndim == 2
    device = next((tensor.device for tensor in (mask, token_labels) if tensor is not None), None)
    if device is None or capturing(device):
        return Batch(mask=mask)
    flags = [mask] if can_pack and mask is not None else []
    if token_labels is not None:
        flags.append((token_labels != IGNORED_LABEL).to(device))
    if not flags or not flags[0].numel():
        return Batch(mask=mask)

    host = torch.stack(flags).cpu().numpy()
    real, labelled = host[0], host[-1]

    def upload(values: object, dtype: torch.dtype = torch.int64) -> Tensor:
        return torch.tensor(values, dtype=dtype).to(device, non_blocking=True)

    scored = None if token_labels is None else upload(np.flatnonzero(labelled))
    if can_pack and real.all():
        return Batch(scored=scored)
    if (
        not can_pack
        or not (real[:, 0].all() if reads_first else real.any())
        or (labelled & ~real).any()
        or (counts_distances and (real[:, 1:] & ~real[:, :-1]).any())
    ):
        return Batch(mask=mask, scored=scored)

    # Few distinct sizes mean that plans, views and the choice of products are found in their caches.
    step = 64 if device.type == "cuda" else 4
    rows, lengths = np.flatnonzero(real), real.sum(axis=1)
    filler = -len(rows) % step
    offsets = upload(np.cumsum([0, *lengths, filler]), torch.int32)
    longest = round_up(int(lengths.max()), step)
    return Batch(Packing(upload(np.pad(rows, (0, filler))), len(rows), offsets, longest), None, scored)
