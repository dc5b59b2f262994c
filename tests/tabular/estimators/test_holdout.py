"""Choosing the rows to hold out."""

import numpy as np
import pandas as pd
import pytest

from dagnorm import DagnormError, PathNormRegressor
from dagnorm.tabular.estimators.holdout import held_rows


def noise(rows, columns=6, seed=0):
    return np.random.default_rng(seed).random((rows, columns))


def grid(rows, levels, columns, seed=0):
    return np.random.default_rng(seed).integers(levels, size=(rows, columns)).astype(float)


def test_a_random_split_is_fixed_by_its_seed():
    assert np.flatnonzero(held_rows(20, 0.2, 0)).tolist() == [3, 6, 10, 18]
    assert not held_rows(3, 0, 0).any()


@pytest.mark.parametrize("seed", range(5))
def test_groups_stay_whole(seed):
    groups = np.random.default_rng(0).integers(20, size=1000)
    held = held_rows(1000, 0.2, seed, groups=groups)
    assert not {*groups[held]} & {*groups[~held]} and 160 < held.sum() < 240


def test_the_latest_rows_are_held_and_a_tie_is_not_split():
    days = pd.Series(pd.to_datetime(grid(500, 12, 1)[:, 0], unit="D"), index=np.arange(500)[::-1])
    held = held_rows(500, 0.25, 0, order=pd.factorize(days, sort=True)[0])
    assert days[held].min() > days[~held].max() and days[held].nunique() == 3


@pytest.mark.parametrize(
    ("share", "options", "message"),
    [
        (1, {}, "share"),
        (0.9, {}, "Training needs 10"),
        (0.2, {"groups": [1] * 50}, "only one value"),
        (0.2, {"groups": [1, 2]}, "each row"),
        (0.2, {"order": [np.nan, *range(49)]}, "missing in 1"),
        (0.2, {"order": range(50), "groups": range(50)}, "not by both"),
    ],
)
def test_a_split_that_cannot_be_made_is_refused(share, options, message):
    with pytest.raises(DagnormError, match=message):
        PathNormRegressor(holdout=share).fit(noise(50), noise(50)[:, 0], **options)
