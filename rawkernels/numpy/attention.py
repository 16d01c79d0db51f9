"""Attention over packed sequences, a block of queries at a time so that long ones fit in memory."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .._records import Attention
from .arrays import Values, load, store
from .dropout import keep_scores

_BLOCK_SCORES = 2**20  # scores that are held at once
_SHORT = 128  # up to this length the bits cost the same for any sequence, so all are drawn together


class _Block(NamedTuple):
    """Some queries of one sequence, with all heads."""

    queries: slice  # among all tokens
    keys: slice
    scores: Values  # [heads, queries, keys], scaled and masked
    dropout: Values | float  # 0 where a weight is dropped, and 1 / (1 - p) elsewhere


def _by_head(array: Values, parts: int, heads: int) -> Values:
    """[tokens, parts · hidden] as [parts, heads, tokens, head size]"""
    return array.reshape(len(array), parts, heads, -1).transpose(1, 2, 0, 3)


def _blocks(q: Values, k: Values, spec: Attention) -> Iterator[_Block]:
    heads, tokens, head_size = q.shape
    dropout, all_kept = spec.dropout, None
    if dropout and spec.max_length <= _SHORT:
        all_kept = keep_scores(dropout, range(heads), range(tokens), spec.max_length)
    for sequence, (start, end) in enumerate(itertools.pairwise(spec.offsets.tolist())):
        length = end - start
        step = max(1, _BLOCK_SCORES // max(1, heads * length))
        for first in range(0, length, step):
            last = min(first + step, length)
            queries, keys = slice(start + first, start + last), slice(start, end)
            scores = (q[:, queries] * (1 / math.sqrt(head_size))) @ k[:, keys].mT
            if spec.mask is not None:
                mask = spec.mask[sequence % len(spec.mask), :, :, :length]
                scores += mask if mask.shape[1] == 1 else mask[:, first:last]
            if spec.causal:
                np.copyto(scores, -np.inf, where=np.arange(length) > np.arange(first, last)[:, None])
            if dropout is None:
                yield _Block(queries, keys, scores, 1.0)
                continue
            if all_kept is None:
                kept = keep_scores(dropout, range(heads), range(tokens)[queries], length)
            else:
                kept = all_kept[:, queries, :length]
            yield _Block(queries, keys, scores, kept * scores.dtype.type(dropout.scale))


def attention(qkv: Values, spec: Attention, out: Values, lse: Values, bits: Values | None) -> None:
    """`lse` gets each query's log Σ exp(scores), or 0 if it sees no key."""
    q, k, v = _by_head(load(qkv), 3, spec.heads)
    (context,) = _by_head(out, 1, spec.heads)
    for queries, keys, scores, dropout in _blocks(q, k, spec):
        highest = scores.max(axis=-1, keepdims=True)
        highest[highest == -np.inf] = 0
        weights = np.exp(scores - highest)
        total = np.maximum(weights.sum(axis=-1, keepdims=True), 1)  # below 1 only if no key is seen
        context[:, queries] = (weights * dropout) @ v[:, keys] / total
        lse[:, queries] = (highest + np.log(total))[..., 0]


def attention_bits(spec: Attention, tokens: int, bits: Values) -> None:
    """This back end keeps no bits, so there are none to draw."""


def attention_backward(
    dout: Values,
    qkv: Values,
    out: Values,
    lse: Values,
    bits: Values | None,
    spec: Attention,
    dqkv: Values,
    dbias: Values,
    accumulate: bool,
) -> None:
    q, k, v = _by_head(load(qkv), 3, spec.heads)
    (dcontext,) = _by_head(load(dout), 1, spec.heads)
    delta = (dcontext * _by_head(load(out), 1, spec.heads)[0]).sum(axis=-1, keepdims=True)
    gradient = np.zeros(qkv.shape, q.dtype)
    dq, dk, dv = _by_head(gradient, 3, spec.heads)
    for queries, keys, scores, dropout in _blocks(q, k, spec):
        weights = np.exp(scores - lse[:, queries, None])
        dropped = weights * dropout
        dv[:, keys] += dropped.mT @ dcontext[:, queries]
        dscores = dropped * (dcontext[:, queries] @ v[:, keys].mT)
        dscores -= weights * delta[:, queries]
        dq[:, queries] = dscores @ k[:, keys]
        dk[:, keys] += dscores.mT @ q[:, queries]
    gradient[:, : 2 * dout.shape[1]] *= 1 / math.sqrt(q.shape[-1])
    store(dqkv, gradient)
    store(dbias, gradient.sum(axis=0), accumulate)
