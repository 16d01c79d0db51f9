"""Which attention masks users may give, and what `Operations.prepare_mask` makes of each."""

from collections.abc import Sequence
from typing import NamedTuple

from rawkernels._records import MASK_PADDING
from rawkernels._rounding import round_up

from .block import SelfAttention


class MaskForm(NamedTuple):
    given: tuple[int, ...]  # the user's mask as 4-D; its last axis may still be 1
    prepared: tuple[int, ...]
    causal: bool  # the argument of `prepare_mask`


def mask_form(
    name: str, shape: Sequence[int], is_float: bool, attention: SelfAttention, batch: int, length: int
) -> MaskForm:
    """Check a mask's shape against a batch."""
    given, full = tuple(shape), (batch, attention.heads, length, length)
    if len(given) == 2 and is_float:
        raise TypeError(
            f"{name}: got a 2-D float mask, which is ambiguous; expected bools or integers [batch, sequence]"
            " that say which keys to keep, or 4-D floats that are added to the scores"
        )
    if given in ((batch, length), (1, length)):
        given = given[0], 1, 1, length
    if len(given) != 4 or any(size not in (1, whole) for size, whole in zip(given, full, strict=True)):
        raise ValueError(
            f"{name}: got shape {list(shape)}, expected {[batch, length]}"
            f" or one that broadcasts to {list(full)}"
        )
    # Rows are lowered by their maximum, and under `causal` each query has its own.
    causal = attention.causal and is_float
    padded = round_up(length, MASK_PADDING)
    return MaskForm(given, (*given[:2], length if causal else given[2], padded), causal)
