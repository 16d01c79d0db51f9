"""From a user's ids and mask to a checked `Batch` without padding."""

import numpy as np

from rawkernels._backend import Backend
from rawkernels._checks import as_lengths, check_shape, host_integers, locate

from .._core.limits import check_batch
from .architecture import Architecture
from .batch import Batch, Integers, check_range


def _offsets(lengths: Integers) -> Integers:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def _kept_places(backend: Backend, attention_mask: object, shape: tuple[int, ...]) -> Integers:
    mask, _ = locate(backend, "attention_mask", attention_mask)
    if mask.ndim > 2:
        raise ValueError(
            f"attention_mask: got shape {list(mask.shape)}, expected {list(shape)}: Bert drops the tokens"
            " that its mask hides, and only TransformerLayer and Encoder take a mask of scores"
        )
    check_shape("attention_mask", mask, shape)
    return np.flatnonzero(host_integers(backend, "attention_mask", mask, allow_bool=True) != 0)


def _check_no_gaps(kept: Integers, offsets: Integers, width: int) -> None:
    starts, ends = offsets[:-1], offsets[1:]
    first, last = starts[starts < ends], ends[starts < ends] - 1
    if (gaps := kept[last] - kept[first] != last - first).any():
        raise ValueError(
            f"attention_mask: got a 0 between two 1s in row {kept[first[gaps][0]] // width}, expected padding"
            " only at the ends, since this model's attention depends on the distance between tokens"
        )


def _prompt_lengths(backend: Backend, given: object, sequences: int, limit: int) -> Integers:
    counts = host_integers(backend, "prompt_lengths", given)
    if counts.ndim:
        check_shape("prompt_lengths", counts, (sequences,))
    check_range("prompt_lengths", counts.reshape(-1), limit + 1)
    return counts if counts.ndim else np.full(sequences, counts)


def pack(
    backend: Backend,
    architecture: Architecture,
    input_ids: object,
    attention_mask: object,
    token_type_ids: object,
    lengths: object,
    prompt_lengths: object = None,
) -> Batch:
    embeddings, heads = architecture.embeddings, architecture.most_heads
    ids = host_integers(backend, "input_ids", input_ids)
    check_shape("input_ids", ids, ("batch", "sequence") if lengths is None else ("tokens",))
    given_shape, kept, types = ids.shape, None, None
    if lengths is None:
        check_batch("input_ids", heads, ids.size, *given_shape)
        spans = np.full(*given_shape)
    elif attention_mask is not None:
        raise ValueError("attention_mask: got one with lengths, expected None for packed tokens")
    else:
        spans = as_lengths(backend, lengths, ids.size, "input_ids")
        check_batch("input_ids", heads, ids.size, len(spans), int(spans.max(initial=0)))
    if token_type_ids is not None:
        types = host_integers(backend, "token_type_ids", token_type_ids)
        check_shape("token_type_ids", types, given_shape)
        types = None if embeddings.ignores_types else types.reshape(-1)

    ids, offsets = ids.reshape(-1), _offsets(spans)
    if embeddings.positions_skip_padding:
        real = ids != embeddings.pad
        counts = _offsets(real)
        positions = (counts[1:] - counts[offsets[:-1]].repeat(spans)) * real + (embeddings.first_position - 1)
    else:
        positions = np.arange(ids.size) - offsets[:-1].repeat(spans)

    if attention_mask is not None:
        places = _kept_places(backend, attention_mask, given_shape)
        if places.size < ids.size:
            kept, ids, positions = places, ids[places], positions[places]
            offsets, types = kept.searchsorted(offsets), None if types is None else types[kept]
            if architecture.counts_distances:
                _check_no_gaps(kept, offsets, given_shape[-1])

    check_range("input_ids", ids, embeddings.words)
    if types is not None:
        note = "" if embeddings.types else ", since this model has no token types"
        check_range("token_type_ids", types, embeddings.types or 1, note)
    needed = int(positions.max(initial=0)) + 1 - embeddings.first_position
    if needed > embeddings.max_length:
        raise ValueError(
            f"input_ids: got a sequence of {needed} tokens, expected at most {embeddings.max_length}"
        )
    longest = int((offsets[1:] - offsets[:-1]).max(initial=0))
    prompts = None
    if prompt_lengths is not None:
        prompts = _prompt_lengths(backend, prompt_lengths, len(spans), embeddings.max_length)
    return Batch(ids, positions, types, offsets, longest, given_shape, kept, prompts)
