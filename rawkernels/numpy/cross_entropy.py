"""Softmax cross-entropy on the rows that have a label."""

import numpy as np

from .arrays import Values, load


def cross_entropy(
    logits: Values,
    labels: Values,
    classes: int,
    loss_weight: Values,
    loss: Values,
    dlogits: Values | None = None,
    loss_scale: Values | None = None,
    class_weights: Values | None = None,
) -> None:
    scored = labels >= 0
    scores = load(logits[scored, :classes])
    targets = np.arange(len(scores)), labels[scored]
    scores -= scores.max(axis=1, keepdims=True)
    exponentials = np.exp(scores)
    totals = exponentials.sum(axis=1)
    row_weights = np.ones_like(totals) if class_weights is None else class_weights[labels[scored]]
    loss[...] = loss_weight.item() * (row_weights * (np.log(totals) - scores[targets])).sum()
    if dlogits is not None:
        gradient = exponentials / totals[:, None]
        gradient[targets] -= 1
        gradient *= row_weights[:, None]
        dlogits[...] = 0
        dlogits[scored, :classes] = gradient * (
            loss_weight.item() * (1 if loss_scale is None else loss_scale.item())
        )
