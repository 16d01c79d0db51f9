"""Attention over packed sequences, a block of queries at a time so that long ones fit in memory."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from .._fp8 import Fp8
from .._records import Attention
from . import distances
from .arrays import Values, load, store
from .dropout import keep_scores
from .fp8 import quantize, store_operand
from .heads import turn

_BLOCK_SCORES = 2**20  # scores that are held at once
_SHORT = 128  # up to this length the bits cost the same for any sequence, so all are drawn together


class _Block(NamedTuple):
    """Some queries of one sequence, with all heads."""

    queries: slice  # among all tokens
    keys: slice
    scores: Values  # [heads, queries, keys], scaled and masked
    dropout: Values | float  # 0 where a weight is dropped, and 1 / (1 - p) elsewhere


def _by_head(array: Values, heads: int) -> Values:
    """[tokens, heads · head size] as [heads, tokens, head size]"""
    return array.reshape(len(array), heads, -1).transpose(1, 0, 2)


def _parts(qkv: Values, spec: Attention) -> list[Values]:
    """Views of q, k and v by head."""
    return np.split(_by_head(qkv, spec.heads + 2 * spec.kv_heads), [spec.heads, spec.heads + spec.kv_heads])


def _inputs(qkv: Values, spec: Attention) -> list[Values]:
    """q, and for each of its heads k and v."""
    q, *shared = _parts(load(qkv), spec)
    return [q, *(part.repeat(spec.group, axis=0) if spec.group > 1 else part for part in shared)]


def _scale(spec: Attention, head_size: int) -> float:
    return 1 / math.sqrt(head_size * (1 if spec.distance_qk is None else 3))


def _scores(q: Values, k: Values, spec: Attention, sequence: int, queries: slice, keys: slice) -> Values:
    """`queries` and `keys` say where `q` and `k` are in their sequence."""
    scale, band = _scale(spec, q.shape[-1]), distances.band(spec, queries, keys)
    scores: Values = (q * scale) @ k.mT
    if spec.distance_qk is not None:
        scores += distances.products(spec, band, q, k) * scale
    if spec.distance_bias is not None:
        scores += distances.bias(spec, band, q.shape[1], k.shape[1])
    if spec.mask is not None:
        mask = spec.mask[sequence % len(spec.mask), :, :, keys]
        scores += mask if mask.shape[1] == 1 else mask[:, queries]
    if spec.causal or spec.window is not None:
        distance = np.arange(queries.start, queries.stop)[:, None] - np.arange(keys.start, keys.stop)
        if spec.causal:
            np.copyto(scores, -np.inf, where=distance < 0)
        if spec.window is not None:
            np.copyto(scores, -np.inf, where=np.abs(distance) > spec.window)
    return scores


def _blocks(q: Values, k: Values, spec: Attention) -> Iterator[_Block]:
    heads, tokens, _ = q.shape
    dropout, all_kept = spec.dropout, None
    if dropout and spec.max_length <= _SHORT:
        all_kept = keep_scores(dropout, range(heads), range(tokens), spec.max_length)
    for sequence, (start, end) in enumerate(itertools.pairwise(spec.offsets.tolist())):
        length = end - start
        step = max(1, _BLOCK_SCORES // max(1, heads * length))
        reach = length if spec.window is None else spec.window
        for first in range(0, length, step):
            last = min(first + step, length)
            seen = slice(max(first - reach, 0), min(last + reach, length))
            queries, keys = slice(start + first, start + last), slice(start + seen.start, start + seen.stop)
            scores = _scores(q[:, queries], k[:, keys], spec, sequence, slice(first, last), seen)
            if dropout is None:
                yield _Block(queries, keys, scores, 1.0)
                continue
            if all_kept is None:
                kept = keep_scores(dropout, range(heads), range(tokens)[queries], seen.stop)[..., seen]
            else:
                kept = all_kept[:, queries, seen]
            yield _Block(queries, keys, scores, kept * scores.dtype.type(dropout.scale))


def attention(qkv: Values, spec: Attention, out: Values | Fp8, lse: Values, bits: Values | None) -> None:
    """`lse` gets each query's log Σ exp(scores), or 0 if it sees no key."""
    q, k, v = _inputs(qkv, spec)
    values: Any = out.values if isinstance(out, Fp8) else out
    context = _by_head(values, spec.heads)
    for queries, keys, scores, dropout in _blocks(q, k, spec):
        highest = scores.max(axis=-1, keepdims=True)
        highest[highest == -np.inf] = 0
        weights = np.exp(scores - highest)
        total = np.maximum(weights.sum(axis=-1, keepdims=True), 1)  # below 1 only if no key is seen
        context[:, queries] = (weights * dropout) @ v[:, keys] / total
        lse[:, queries] = (highest + np.log(total))[..., 0]
    if isinstance(out, Fp8):
        quantize([out])


def attention_bits(spec: Attention, tokens: int, bits: Values) -> None:
    """This back end keeps no bits, so there are none to draw."""


def attention_backward(
    dout: Values,
    qkv: Values,
    out: Values,
    lse: Values,
    bits: Values | None,
    spec: Attention,
    dqkv: Values | Fp8,
    dbias: Values | None,
    accumulate: bool,
    d_distance: Values | None = None,
) -> None:
    q, k, v = _inputs(qkv, spec)
    dcontext = _by_head(load(dout), spec.heads)
    delta = (dcontext * _by_head(load(out), spec.heads)).sum(axis=-1, keepdims=True)
    dq, dk, dv = np.zeros((3, *q.shape), q.dtype)
    by_distance = np.zeros(0 if d_distance is None else d_distance.shape, q.dtype)
    for queries, keys, scores, dropout in _blocks(q, k, spec):
        weights = np.exp(scores - lse[:, queries, None])
        dropped = weights * dropout
        dv[:, keys] += dropped.mT @ dcontext[:, queries]
        dscores = dropped * (dcontext[:, queries] @ v[:, keys].mT)
        dscores -= weights * delta[:, queries]
        dq[:, queries] = dscores @ k[:, keys]
        dk[:, keys] += dscores.mT @ q[:, queries]
        band = distances.band(spec, queries, keys)
        if spec.distance_bias is not None:
            distances.add_bias_gradient(dscores, band, by_distance)
        if spec.distance_qk is not None:
            gradients = dq[:, queries], dk[:, keys], by_distance
            distances.add_product_gradients(spec, band, q[:, queries], k[:, keys], dscores, *gradients)

    scale, gradient = _scale(spec, q.shape[-1]), np.empty(qkv.shape, q.dtype)
    for part, by_head in zip(_parts(gradient, spec), (dq * scale, dk * scale, dv), strict=True):
        part[...] = by_head.reshape(len(part), -1, *part.shape[1:]).sum(axis=1)  # over each group
    if spec.rotary is not None:
        turn(gradient, spec, back=True)
    if spec.distance_qk is None:
        store(d_distance, by_distance, accumulate=True)
    else:
        store(d_distance, by_distance * scale)
    store_operand(dqkv, gradient)
    store(dbias, gradient.sum(axis=0), accumulate)
