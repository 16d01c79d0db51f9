"""Each head's loss and gradients against PyTorch's, on Transformers' logits."""

import dataclasses

import numpy as np
import pytest
import torch
from support.closeness import assert_close
from support.hardships import poisoned
from support.peers import in_transformers, peer_gradients
from support.tiny_bert import LABELS, gradients, random_batch, tiny_bert
from torch.nn import functional

from rawkernels.model import Bert

WEIGHTS = np.linspace(0.5, 3, LABELS)


def peer_loss(head, peer, ids, mask, labels, weights):
    ids, mask, labels = map(torch.tensor, (ids, mask, labels))
    if weights is None and head != "rerank":  # its own, which the saved problem_type chooses
        return peer(ids, mask, labels=labels.double() if head == "multilabel" else labels).loss
    logits, weights = peer(ids, mask).logits, None if weights is None else torch.tensor(weights)
    if head in ("classify", "tag"):
        return functional.cross_entropy(logits.reshape(-1, LABELS), labels.reshape(-1), weights)
    targets = labels.double().reshape(logits.shape)
    return functional.binary_cross_entropy_with_logits(logits, targets, pos_weight=weights)


@pytest.mark.parametrize(
    ("head", "weights"),
    [(head, None) for head in ("multilabel", "regress", "tag", "rerank")]
    + [(head, WEIGHTS) for head in ("classify", "multilabel", "tag")],
)
def test_loss_and_every_gradient(backend, tmp_path, head, weights):
    batch = random_batch(head, (13, 4, 9, 11, 2))
    with poisoned(backend):
        bert = tiny_bert(backend, head).eval()
        if weights is not None:
            bert._use_loss(dataclasses.replace(bert._network.loss, class_weights=weights))
        evaluated, loss = float(bert.evaluate(*batch)), float(bert(*batch))
        bert.backward()
    peer = in_transformers(bert, tmp_path)
    expected = peer_loss(head, peer, *batch, weights)
    expected.backward()
    assert loss == pytest.approx(expected.item(), 1e-4) and evaluated == pytest.approx(loss, 1e-6)
    expected_gradients = peer_gradients(bert, peer)
    for name, gradient in gradients(bert).items():
        assert_close(name, gradient, expected_gradients[name], 1e-3)


def test_a_cell_without_a_label_is_left_out_of_the_mean():
    bert, (ids, mask, labels) = tiny_bert("numpy", "multilabel").eval(), random_batch("multilabel")
    cells = np.logaddexp(0, bert(ids, mask)) - labels * bert(ids, mask)
    labels[0, 1] = labels[2] = -100
    assert float(bert(ids, mask, labels)) == pytest.approx(cells[labels >= 0].mean(), 1e-5)


@pytest.mark.parametrize(
    ("head", "labels", "message"),
    [
        ("multilabel", [0, 1, 2], r"shape \[3\], expected \[3, 5\]"),
        ("multilabel", np.full((3, 5), 2), "2.0, expected values from 0 to 1"),
        ("rerank", [0, 1, np.nan], "nan"),
        ("regress", [0, 1, 1e300], "1e.300, expected finite"),
        ("regress", [0, 1], r"shape \[2\], expected \[3\]"),
        ("regress", np.array(["1", "2", "3"]), ""),
        ("tag", [0, 1, 2], r"shape \[3\], expected \[3, 13\]"),
    ],
)
def test_bad_labels(head, labels, message):
    with pytest.raises((TypeError, ValueError), match=f"^labels: got {message}"):
        tiny_bert("numpy", head)(*random_batch(head)[:2], labels)


@pytest.mark.parametrize(
    ("saved", "asked", "labels", "kept", "problem_type"),
    [
        ("multilabel", "auto", LABELS, True, "multi_label_classification"),
        ("multilabel", "classify", LABELS, True, None),
        ("classify", "regress", 1, False, "regression"),
        ("regress", "auto", 1, True, "regression"),
        ("regress", "rerank", 1, True, None),
        ("tag", "tag", LABELS, True, None),
        ("tag", "classify", 2, False, None),
        ("classify", "tag", 2, False, None),
    ],
)
def test_what_another_head_takes_over(tmp_path, saved, asked, labels, kept, problem_type):
    tiny_bert("numpy", saved).save_pretrained(tmp_path / "first")
    bert = Bert.from_pretrained(tmp_path / "first", asked, backend="numpy")
    assert (bert.num_labels, "head.out_w" not in bert.initialized) == (labels, kept)
    assert in_transformers(bert, tmp_path / "second").config.problem_type == problem_type
