"""The statistics of the dropout bits. The operations' tests show that every back end draws these."""

import numpy as np
import pytest

from rawkernels._records import Dropout, dropout_key
from rawkernels.numpy.dropout import keep_rows, keep_scores


def site(probability, seed=0, step=0, number=1):
    return Dropout(probability, dropout_key(seed, step), number)


def assert_independent(first, second):
    correlation = np.corrcoef(first.ravel(), second.ravel())[0, 1]
    assert abs(correlation) < 4.5 / np.sqrt(first.size)


@pytest.mark.parametrize("probability", [0.001, 0.1, 0.3, 0.5, 0.9])
def test_the_right_share_is_kept_in_every_row_and_column(probability):
    for kept in (
        keep_rows(site(probability), 2048, 2048),
        keep_scores(site(probability), range(1), range(2048), 2048)[0],
    ):
        variance = probability * (1 - probability)
        assert abs(kept.mean() - (1 - probability)) < 4.5 * np.sqrt(variance / kept.size)
        for axis in (0, 1):
            assert kept.mean(axis=axis).var() == pytest.approx(variance / 2048, rel=0.15)


@pytest.mark.parametrize("probability", [0.1, 0.5])
@pytest.mark.parametrize(
    "other", [{"seed": 1}, {"step": 1}, {"number": 2}, {"number": 4}], ids=["seed", "step", "site", "layer"]
)
def test_streams_are_independent(probability, other):
    assert_independent(
        keep_rows(site(probability), 512, 768), keep_rows(site(probability, **other), 512, 768)
    )


@pytest.mark.parametrize("probability", [0.1, 0.5])
def test_neighbours_are_independent(probability):
    for kept in (
        keep_rows(site(probability), 512, 768),
        keep_scores(site(probability), range(4), range(256), 384),
    ):
        for axis, size in enumerate(kept.shape):
            for distance in (d for d in (1, 2, 8, 32, 128) if d < size):
                along = np.moveaxis(kept, axis, 0)
                assert_independent(along[distance:], along[:-distance])
