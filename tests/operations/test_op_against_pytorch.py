"""The reference's pooling, losses and attention, to which the other back ends are held, against PyTorch."""

import numpy as np
import pytest
from support.closeness import assert_close
from support.packages import needs

import rawkernels as rk
from rawkernels._records import POOLING_MODES, Attention, Dropout, Spans, dropout_key
from rawkernels.numpy import attention
from rawkernels.numpy.dropout import keep_scores

torch = needs("torch")
functional = torch.nn.functional


@pytest.fixture
def ops():
    with rk.get_backend("numpy").operations() as operations:
        yield operations


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


def assert_follows(function, x, out, dx, dout=1.0):
    leaf = torch.tensor(x, requires_grad=True)
    expected = function(leaf)
    (expected * torch.tensor(dout)).sum().backward()
    assert_close("out", out, expected.detach().numpy().reshape(out.shape), 1e-12)
    assert_close("dx", dx, leaf.grad.numpy(), 1e-12)


def test_pool(ops):
    def pooled(tokens, skipped):
        span, places = tokens[skipped:], torch.arange(skipped, len(tokens), dtype=torch.float64) + 1
        means = span.mean(0), span.sum(0) / len(span) ** 0.5, places @ span / places.sum()
        return torch.cat([span[0], span.max(0).values, *means, span[-1]])

    x, dout, spans = normal(12, 5), normal(2, 30), Spans(np.array([0, 7, 12]), np.array([2, 0]))
    out, dx, argmax = np.empty_like(dout), np.empty_like(x), np.empty((2, 5), np.int32)
    ops.pool(x, spans, POOLING_MODES, out, argmax)
    ops.pool_backward(dout, spans, POOLING_MODES, dx, argmax)
    assert_follows(lambda x: torch.stack([pooled(x[:7], 2), pooled(x[7:], 0)]), x, out, dx, dout)


@pytest.mark.parametrize("size", [1, 1e-13])
def test_l2_normalize(ops, size):
    x, dout = size * normal(4, 9), normal(4, 6)
    out, dx = np.empty_like(dout), np.empty_like(x)
    ops.l2_normalize(x, out, 20)
    ops.l2_normalize_backward(dout, x, dx, 20)
    assert_follows(lambda x: 20 * functional.normalize(x[:, :6]), x, out, dx, dout)


def test_class_weights(ops):
    x, labels, weights = normal(5, 3), np.array([2, 0, -100, 1, 2]), np.array([0.5, 2, 7])
    loss, dx = np.empty(1), np.empty_like(x)
    ops.cross_entropy(x, labels, 3, 1 / weights[labels[labels >= 0]].sum(), loss, dx, None, weights)
    assert_follows(
        lambda x: functional.cross_entropy(x, torch.tensor(labels), torch.tensor(weights)), x, loss, dx
    )


def test_cell_losses(ops):
    x, targets, weights = 4 * normal(5, 3), np.linspace(0, 1, 15).reshape(5, 3), np.array([0.5, 2, 7])
    loss, dx, mean = np.empty(1), np.empty_like(x), np.array([1 / 15])
    y, p = torch.tensor(targets), torch.tensor(weights)
    ops.cell_loss(x, targets, "squared_error", mean, loss, dx)
    assert_follows(lambda x: functional.mse_loss(x, y), x, loss, dx)
    ops.cell_loss(x, targets, "binary_cross_entropy", mean, loss, dx, None, weights)
    assert_follows(lambda x: functional.binary_cross_entropy_with_logits(x, y, pos_weight=p), x, loss, dx)


def test_cosent(ops):
    def cosent(x):
        s = (x[0] * x[1]).sum(1)
        gaps = [s[i] - s[j] for i in range(6) for j in range(6) if targets[i] < targets[j]]
        return torch.stack([torch.zeros(()), *gaps]).logsumexp(0)

    x, targets = normal(2, 6, 4), np.array([0, 1, 0.5, 0.5, 3, -1])
    loss, dx = np.empty(1), np.empty_like(x)
    ops.cosent(*x, targets, np.ones(1), loss, *dx)
    assert_follows(cosent, x, loss, dx)


@pytest.mark.parametrize("option", ["window", "group", "distance_bias", "distance_qk"])
def test_attention_with_dropout(ops, monkeypatch, option):
    monkeypatch.setattr(attention, "_BLOCK_SCORES", 4 * 140 * 50)  # several blocks of queries
    length, heads, size, longest = 140, 4, 6, 150
    dropout, group = Dropout(0.2, dropout_key(1, 2), 3), 2 if option == "group" else 1
    table = normal(2 * longest, 2 * heads * size if option == "distance_qk" else heads)
    value = {"window": 9, "group": group}.get(option, table)
    spec = Attention(np.array([0, length]), longest, heads, dropout=dropout, **{option: value})
    distance = torch.arange(length)[:, None] - torch.arange(length)

    def attend(qkv, table):
        parts = qkv.reshape(length, -1, size).transpose(0, 1).split([heads, *[heads // group] * 2])
        q, k, v = (part.repeat_interleave(heads // len(part), 0) for part in parts)
        scores, rows = q @ k.mT / size**0.5, table[longest + distance]
        if option == "distance_qk":
            by_q, by_k = rows.reshape(length, length, 2, heads, size).unbind(2)
            terms = torch.einsum("hic,ijhc->hij", q, by_k) + torch.einsum("hjc,ijhc->hij", k, by_q)
            scores = (q @ k.mT + terms) / (3 * size) ** 0.5
        scores = scores + (option == "distance_bias") * rows.permute(2, 0, 1)[:heads]
        scores = scores.masked_fill(distance.abs() > (spec.window or length), -torch.inf)
        kept = torch.tensor(keep_scores(dropout, range(heads), range(length), length))
        return (scores.softmax(-1) * kept * dropout.scale @ v).transpose(0, 1).flatten(1)

    qkv, dout = normal(length, (heads + 2 * heads // group) * size), normal(length, heads * size)
    out, lse, dqkv = np.empty_like(dout), np.empty((heads, length)), np.empty_like(qkv)
    dtable = np.zeros_like(table) if value is table else None
    ops.attention(qkv, spec, out, lse, None)
    ops.attention_backward(dout, qkv, out, lse, None, spec, dqkv, None, False, dtable)
    assert_follows(lambda x: attend(x, torch.tensor(table)), qkv, out, dqkv, dout)
    if dtable is not None:
        assert_follows(lambda x: attend(torch.tensor(qkv), x), table, out, dtable, dout)
