"""What is done to each head of q and k before attention: an RMS norm, and rotary positions."""

import numpy as np

from .._records import Attention, HeadNorm
from .arrays import Values, load, store


def _queries_and_keys(qkv: Values, spec: Attention) -> Values:
    """A view, [tokens, heads + kv_heads, head size]."""
    return qkv.reshape(len(qkv), -1, spec.head_size(qkv))[:, : spec.heads + spec.kv_heads]


def turn(qkv: Values, spec: Attention, back: bool = False) -> None:
    """In place, on values of the wide type."""
    assert spec.rotary is not None
    positions, frequencies = spec.rotary
    angles = (positions.astype(np.float32)[:, None, None] * frequencies.astype(np.float32)).astype(qkv.dtype)
    cos, sin = np.cos(angles), np.sin(-angles if back else angles)
    u, w = np.split(_queries_and_keys(qkv, spec), 2, axis=-1)
    u[...], w[...] = u * cos - w * sin, w * cos + u * sin


def _gains(spec: Attention, norm: HeadNorm) -> Values:
    return np.repeat([load(norm.query_gain), load(norm.key_gain)], [spec.heads, spec.kv_heads], axis=0)


def _inverse_rms(x: Values, eps: float) -> Values:
    result: Values = 1 / np.sqrt((x * x).mean(axis=-1, keepdims=True) + eps)
    return result


def normalize_heads(qkv: Values, spec: Attention, norm: HeadNorm, unnormed: Values | None) -> None:
    """In place, on values of the wide type."""
    x = _queries_and_keys(qkv, spec)
    store(unnormed, x.reshape(len(x), -1))
    x *= _inverse_rms(x, norm.eps) * _gains(spec, norm)


def head_norm_backward(
    dqkv: Values,
    unnormed: Values,
    spec: Attention,
    norm: HeadNorm,
    dquery_gain: Values,
    dkey_gain: Values,
    accumulate: bool,
) -> None:
    gradient = _queries_and_keys(dqkv, spec)
    dy, x = load(gradient), load(unnormed).reshape(gradient.shape)
    inverse = _inverse_rms(x, norm.eps)
    normed = x * inverse
    dgains = (dy * normed).sum(axis=0)
    store(dquery_gain, dgains[: spec.heads].sum(axis=0), accumulate)
    store(dkey_gain, dgains[spec.heads :].sum(axis=0), accumulate)
    dnormed = dy * _gains(spec, norm)
    store(gradient, (dnormed - normed * (dnormed * normed).mean(axis=-1, keepdims=True)) * inverse)
