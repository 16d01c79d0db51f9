"""CoSENT: a pair with a lower target should have a lower similarity."""

import numpy as np

from .arrays import Values


def cosent(
    first: Values,
    second: Values,
    targets: Values,
    loss_weight: Values,
    loss: Values,
    dfirst: Values | None = None,
    dsecond: Values | None = None,
    loss_scale: Values | None = None,
) -> None:
    similarities = (first * second).sum(axis=1)
    terms = np.where(targets[:, None] < targets, np.exp(similarities[:, None] - similarities), 0)
    total = terms.sum()
    loss[...] = loss_weight.item() * np.log1p(total)
    if dfirst is not None and dsecond is not None:
        factor = loss_weight.item() * (1 if loss_scale is None else loss_scale.item())
        slopes = (terms.sum(axis=1) - terms.sum(axis=0)) / (1 + total) * factor
        counted = ~np.isnan(targets)[:, None]
        dfirst[...] = np.where(counted, slopes[:, None] * second, 0)
        dsecond[...] = np.where(counted, slopes[:, None] * first, 0)
