"""Losses that compare each logit with a target of its own."""

import numpy as np

from .._records import CellLoss
from .arrays import Values, load


def cell_loss(
    logits: Values,
    targets: Values,
    kind: CellLoss,
    loss_weight: Values,
    loss: Values,
    dlogits: Values | None = None,
    loss_scale: Values | None = None,
    positive_weights: Values | None = None,
) -> None:
    classes, counted = targets.shape[1], ~np.isnan(targets)
    x = load(logits[:, :classes])
    if kind == "squared_error":
        terms, slopes = (x - targets) ** 2, 2 * (x - targets)
    else:
        positive = targets if positive_weights is None else targets * positive_weights
        log_yes, log_no = -np.logaddexp(0, -x), -np.logaddexp(0, x)  # log σ(x) and log σ(-x)
        terms = -positive * log_yes - (1 - targets) * log_no
        slopes = (1 - targets) * np.exp(log_yes) - positive * np.exp(log_no)
    loss[...] = loss_weight.item() * terms[counted].sum()
    if dlogits is not None:
        factor = loss_weight.item() * (1 if loss_scale is None else loss_scale.item())
        dlogits[:, :classes] = np.where(counted, slopes * factor, 0)
        dlogits[:, classes:] = 0
