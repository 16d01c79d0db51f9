"""The operator's FP8 scales, on their way from pass to pass.

A pass works on a copy in its scratch. Forward's go into `saved`, since other calls may come before backward.
The operator itself keeps nothing, so its caller lends it the last step's. Without them the result is as
right, but each operand is written twice.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from .._layers.fp8 import GRADIENTS, scales_shape

_LENT: ContextVar[Tensor | None] = ContextVar("fp8_scales", default=None)
_OF_BACKWARD = slice(None), slice(-len(GRADIENTS), None)


def scales_of(owner: Any, layers: int, device: torch.device) -> Tensor:
    """They are no buffer of the module, so that its `state_dict` stays as it was."""
    scales: Tensor | None = vars(owner).get("_fp8_scales")
    if scales is None or (len(scales), scales.device) != (layers, device):
        with torch.inference_mode(False):
            scales = vars(owner)["_fp8_scales"] = torch.zeros(
                scales_shape(layers), dtype=torch.float32, device=device
            )
    return scales


@contextmanager
def lending(scales: Tensor | None) -> Iterator[None]:
    token = _LENT.set(scales)
    try:
        yield
    finally:
        _LENT.reset(token)


def begin(own: Tensor, kept: Tensor | None, is_forward: bool) -> None:
    """Fill the pass's `own`. `kept` is their place in `saved`, if there is one."""
    lent = _LENT.get()
    if is_forward:
        own[...] = 0 if lent is None else lent
        return
    assert kept is not None
    own.copy_(kept.view_as(own))
    if lent is not None:
        own[_OF_BACKWARD] = lent[_OF_BACKWARD]


def end(own: Tensor, kept: Tensor | None, is_forward: bool) -> None:
    if is_forward and kept is not None:
        kept.view_as(own).copy_(own)
    if (lent := _LENT.get()) is not None:
        part = ... if is_forward else _OF_BACKWARD
        lent[part] = own[part]
