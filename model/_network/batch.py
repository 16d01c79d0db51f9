"""A batch on the host: checked, packed, rounded up to a shared shape, and laid out for one upload.

Rounding up adds sequences of token 0 that no loss looks at, so their gradient is exactly zero. The
shape depends on the batch alone, and so results do not depend on which batches came before.
"""

import functools
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from rawkernels._backend import Backend
from rawkernels._checks import as_lengths, as_number, check_shape, host_integers, locate
from rawkernels._dtypes import DType
from rawkernels._rounding import ceil_div, round_up

from .._core.limits import check_batch
from .config import BertConfig, Head

UNSCORED = -100

Integers: TypeAlias = NDArray[Any]

#: How far a pass goes: to the hidden states, the logits, the loss, or on to the gradients.
Goal: TypeAlias = Literal["hidden", "logits", "loss", "gradients"]


class Batch(NamedTuple):
    """The real tokens, one sequence after another."""

    ids: Integers
    positions: Integers
    types: Integers | None
    offsets: Integers
    longest: int
    given_shape: tuple[int, ...]  # of `input_ids`
    kept: Integers | None  # each token's place in the flattened `input_ids`; None if all were kept

    @property
    def sequences(self) -> int:
        return len(self.offsets) - 1


class Rows(NamedTuple):
    """The tokens that reach the head or the output; -1 stands for a row of zeros."""

    tokens: Integers
    labels: Integers | None = None
    weight: float = 0.0


class Shape(NamedTuple):
    goal: Goal
    tokens: int
    sequences: int
    max_length: int
    rows: int


def _check_range(name: str, values: Integers, limit: int, note: str = "") -> None:
    if values.size and not (values.min() >= 0 and values.max() < limit):
        wrong = values[(values < 0) | (values >= limit)][0]
        raise ValueError(f"{name}: got {wrong}, expected values from 0 to {limit - 1}{note}")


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


def pack(
    backend: Backend,
    config: BertConfig,
    input_ids: object,
    attention_mask: object,
    token_type_ids: object,
    lengths: object,
) -> Batch:
    ids = host_integers(backend, "input_ids", input_ids)
    check_shape("input_ids", ids, ("batch", "sequence") if lengths is None else ("tokens",))
    given_shape, kept, types = ids.shape, None, None
    if lengths is None:
        check_batch("input_ids", config.num_attention_heads, ids.size, *given_shape)
        spans = np.full(*given_shape)
    elif attention_mask is not None:
        raise ValueError("attention_mask: got one with lengths, expected None for packed tokens")
    else:
        spans = as_lengths(backend, lengths, ids.size, "input_ids")
        check_batch("input_ids", config.num_attention_heads, ids.size, len(spans), int(spans.max(initial=0)))
    if token_type_ids is not None:
        types = host_integers(backend, "token_type_ids", token_type_ids)
        check_shape("token_type_ids", types, given_shape)
        types = types.reshape(-1)

    # Positions follow Transformers: BERT counts columns, RoBERTa the tokens that are not padding.
    ids, offsets = ids.reshape(-1), _offsets(spans)
    if config.is_roberta:
        real = ids != config.pad_token_id
        counts = _offsets(real)
        positions = (counts[1:] - counts[offsets[:-1]].repeat(spans)) * real + (config.first_position - 1)
    else:
        positions = np.arange(ids.size) - offsets[:-1].repeat(spans)

    if attention_mask is not None:
        places = _kept_places(backend, attention_mask, given_shape)
        if places.size < ids.size:
            kept, ids, positions = places, ids[places], positions[places]
            offsets, types = kept.searchsorted(offsets), None if types is None else types[kept]

    _check_range("input_ids", ids, config.vocab_size)
    if types is not None:
        _check_range("token_type_ids", types, config.type_vocab_size)
    needed = int(positions.max(initial=0)) + 1 - config.first_position
    if needed > config.max_length:
        raise ValueError(
            f"input_ids: got a sequence of {needed} tokens, expected at most {config.max_length}"
        )
    longest = int((offsets[1:] - offsets[:-1]).max(initial=0))
    return Batch(ids, positions, types, offsets, longest, given_shape, kept)


def all_rows(batch: Batch) -> Rows:
    """One for each place in `input_ids`."""
    tokens = np.arange(len(batch.ids))
    if batch.kept is None:
        return Rows(tokens)
    rows = np.full(batch.given_shape, -1).reshape(-1)
    rows[batch.kept] = tokens
    return Rows(rows)


def first_rows(batch: Batch) -> Rows:
    """Each sequence's first token."""
    starts = batch.offsets[:-1]
    return Rows(np.where(starts < batch.offsets[1:], starts, -1))


def scored_rows(
    backend: Backend, batch: Batch, head: Head, classes: int, labels: object, loss_weight: object
) -> Rows:
    if head is None:
        raise ValueError("labels: got some for a model without a head, expected head='classify' or 'mlm'")
    if classes == 1:
        raise ValueError("labels: got some for a model with one class, expected two or more to choose from")
    given = host_integers(backend, "labels", labels)
    check_shape("labels", given, (batch.sequences,) if head == "classify" else batch.given_shape)
    given = given.reshape(-1)
    scored = np.flatnonzero(given != UNSCORED)
    _check_range("labels", given[scored], classes, f", or {UNSCORED} for no score")
    if head == "classify":
        tokens = first_rows(batch).tokens
    else:
        tokens, given = scored if batch.kept is None else all_rows(batch).tokens[scored], given[scored]
        if tokens.min(initial=0) < 0:
            raise ValueError(f"labels: got one where attention_mask is 0, expected {UNSCORED} on padding")
    weight = 1 / max(len(scored), 1) if loss_weight is None else as_number("loss_weight", loss_weight)
    return Rows(tokens, given, weight)


def _granule(count: int) -> int:
    """Small batches are bound by launches and take coarse steps. Large ones waste under 1/16."""
    power = 1 << max(count.bit_length() - 1, 0)
    return max(8, min(power // 2, 128), power // 16)


@functools.lru_cache(4096)
def _bucket(count: int) -> int:
    return round_up(max(count, 1), _granule(count))


def shape_of(goal: Goal, tokens: int, sequences: int, longest: int, rows: int) -> Shape:
    padded, max_length = _bucket(tokens), _bucket(round_up(max(longest, 1), 128))
    if not padded == tokens == sequences * max_length:
        sequences = round_up(sequences + ceil_div(_granule(padded), max_length), 8)  # room for the filling
    return Shape(goal, padded, sequences, max_length, _bucket(rows))


@functools.lru_cache(256)
def sections(shape: Shape) -> tuple[dict[str, slice], int]:
    """Where each input lies in the uploaded int32 array, and that array's size."""
    sizes = {"weight": 2, "key": 2, "ids": 3 * shape.tokens, "offsets": shape.sequences + 1}
    sizes |= {"rows": shape.rows, "labels": shape.rows}
    if shape.goal == "gradients":
        sizes |= {"row_of_token": shape.tokens, "grad_ids": 3 * shape.tokens, "order": 3 * shape.tokens}
    places, end = {}, 0
    for name, size in sizes.items():
        places[name] = slice(end, end + size)
        end += round_up(size, 4)  # 16 bytes
    return places, end


def lay_out(
    config: BertConfig, shape: Shape, batch: Batch, rows: Rows, key: NDArray[np.uint32], wide: DType
) -> NDArray[np.int32]:
    places, size = sections(shape)
    host = np.zeros(size, np.int32)
    part = {name: host[place] for name, place in places.items()}
    count, used = len(batch.ids), len(rows.tokens)
    part["weight"].view(wide)[0] = rows.weight
    part["key"].view(np.uint32)[:] = key

    ids = part["ids"].reshape(3, -1)
    ids[0, :count], ids[1, :count] = batch.ids, batch.positions
    if batch.types is not None:
        ids[2, :count] = batch.types
    filling = count + shape.max_length * np.arange(1, shape.sequences - batch.sequences + 1)
    part["offsets"][: batch.sequences + 1] = batch.offsets
    part["offsets"][batch.sequences + 1 :] = np.minimum(filling, shape.tokens)
    part["rows"][:used], part["rows"][used:] = rows.tokens, -1
    if rows.labels is not None:
        part["labels"][:used], part["labels"][used:] = rows.labels, -1
    if shape.goal != "gradients":
        return host

    present = np.flatnonzero(rows.tokens >= 0)
    part["row_of_token"][:] = -1
    part["row_of_token"][rows.tokens[present]] = present
    grad_ids = part["grad_ids"].reshape(3, -1)
    grad_ids[:, :count], grad_ids[:, count:] = ids[:, :count], -1
    if config.pad_token_id is not None:  # as in Transformers, padding's embeddings learn nothing as inputs
        padded = grad_ids[: 1 + config.is_roberta]
        padded[padded == config.pad_token_id] = -1
    # NumPy sorts 16-bit keys by radix, ten times as fast.
    short = max(config.vocab_size, config.max_position_embeddings, config.type_vocab_size) < 2**16
    keys = (grad_ids + 1).astype(np.uint16) if short else grad_ids
    part["order"].reshape(3, -1)[:] = keys.argsort(kind="stable")
    return host
