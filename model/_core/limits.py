"""The largest sizes that every back end takes, and what to say when memory runs out before them.

docs/python.md lists them. Offsets, ids and attention's count of tiles are int32. Its dropout counter has
16 bits for the head and 14 for the block of 128 keys. A row must fit the registers of one block of threads.
"""

from collections.abc import Sequence

from rawkernels._backend import Backend
from rawkernels._dtypes import DType
from rawkernels._records import Array
from rawkernels._rounding import ceil_div

MAX_TOKENS = 2**26  # in one batch, padding included
MAX_SEQUENCES = 2**24
MAX_LENGTH = 2**21
MAX_TILES = 2**31 - 1  # sequences · heads · ⌈longest / 64⌉
MAX_HIDDEN = 2**15  # and so heads
MAX_INNER = 2**18
MAX_LAYERS = 2**10
MAX_ROWS = 2**22  # of a vocabulary, a set of labels, or a table of positions or token types

#: What ran out, and what to lower, for `allocate`.
FOR_A_RESULT = "That is an input or a result; lower the batch size or the sequence length"
FOR_INFERENCE = "That is the workspace for this batch; lower the batch size or the sequence length"
FOR_TRAINING = (
    f"{FOR_INFERENCE}, add up smaller batches, or set gelu_checkpoint, normalize_invertible and"
    " attn_dropout_checkpoint"
)


def check_batch(name: str, heads: int, tokens: int, sequences: int, longest: int) -> None:
    if tokens > MAX_TOKENS:
        raise ValueError(f"{name}: got {tokens:,} tokens, expected at most {MAX_TOKENS:,} in one batch")
    if sequences > MAX_SEQUENCES:
        raise ValueError(f"{name}: got {sequences:,} sequences, expected at most {MAX_SEQUENCES:,}")
    if longest > MAX_LENGTH:
        raise ValueError(f"{name}: got a sequence of {longest:,} tokens, expected at most {MAX_LENGTH:,}")
    if sequences * heads * ceil_div(longest, 64) > MAX_TILES:
        raise ValueError(
            f"{name}: got {sequences:,} sequences of up to {longest:,} tokens for {heads} heads, expected"
            " fewer than 2³¹ tiles of 64 tokens as if all were that long; batch similar lengths together"
        )


def allocate(
    backend: Backend, shape: int | Sequence[int], dtype: DType, advice: str, zeros: bool = False
) -> Array:
    """A new array, or a MemoryError that adds `advice` to the back end's figures."""
    try:
        return backend.zeros(shape, dtype) if zeros else backend.empty(shape, dtype)
    except MemoryError as error:
        raise MemoryError(f"{error}. {advice}") from None
