"""The split, the search for copies, and the memory of the training rows."""

import json

import numpy as np
import pandas as pd
import pytest

from dagnorm import DagnormError, PathNormRegressor
from dagnorm.estimators.holdout import find_copies, held_rows
from dagnorm.estimators.seen import Seen


def noise(rows, columns=6, seed=0):
    return np.random.default_rng(seed).random((rows, columns))


def grid(rows, levels, columns, seed=0):
    return np.random.default_rng(seed).integers(levels, size=(rows, columns)).astype(float)


def parts(table):
    return list(table[:, :-1].T), table[:, -1]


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


COPIED = {
    "appended to itself": np.tile(noise(100), (30, 1)),
    "one column, twice": np.tile(noise(100, 2), (2, 1)),
    "discrete, twice": np.tile(grid(2000, 4, 4), (2, 1)),
    "a fifth entered twice": noise(500)[np.r_[:500, :100]],
    "resampled": noise(300)[grid(1000, 300, 1)[:, 0].astype(int)],
    "resampled digits": grid(200, 10, 9)[grid(1000, 200, 1)[:, 0].astype(int)],
}
CELLS = grid(3000, 6, 3)
TOWNS = noise(80)[grid(3000, 80, 1)[:, 0].astype(int)]
HONEST = {
    "continuous": noise(1000),
    "a few entered twice": noise(1000)[np.r_[:1000, :20]],
    "binary": grid(5000, 2, 4),
    "sparse grid": grid(5000, 5, 6),
    "an exact function on a grid": np.c_[CELLS, np.sin(CELLS @ [1, 2.1, 3.3])],
    "one-hot levels": np.c_[np.eye(6)[CELLS[:, 0].astype(int)], CELLS[:, 0]],
    "facts about towns": np.c_[TOWNS, grid(3000, 2, 1, seed=1)],
}


@pytest.mark.parametrize("share", [0, 0.2])
@pytest.mark.parametrize("name", [*COPIED, *HONEST])
def test_copies_are_found_and_discrete_data_is_not_punished(name, share):
    table = np.random.default_rng(0).permutation((COPIED | HONEST)[name])
    found = find_copies(*parts(table), held_rows(len(table), share, 0))
    assert (found is not None) == (name in COPIED)
    if found:
        assert f"{len(table) - len(np.unique(table, axis=0)):,} of the" in found.notice
        assert ("also training rows" in found.notice) == bool(share)


def test_a_few_copies_count_when_they_fill_the_hold_out():
    table = noise(1000)[np.r_[:1000, :30]]
    assert find_copies(*parts(table)) is None
    assert "30 of the 50 held" in find_copies(*parts(table), np.arange(1030) >= 980).notice


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(
    "draw",
    [lambda seed: noise(12, seed=seed), lambda seed: grid(3000, 3, 4, seed) / 7],
    ids=["tiny", "discrete"],
)
def test_the_whole_table_is_recognised_in_any_order_and_a_fresh_one_is_not(draw, dtype):
    table = draw(0)
    held = np.arange(len(table)) % 5 == 0
    seen = Seen.from_json(json.loads(json.dumps(Seen.fit(*parts(table), held).to_json())))
    assert seen.among(*parts(table[::-1].astype(dtype)))
    assert seen.among(*parts(table[~held].astype(dtype)))
    assert not seen.among(*parts(table[held])) and not seen.among(*parts(draw(1)))


def test_training_rows_are_recognised_among_new_ones_as_float32():
    table = noise(3000)
    seen = Seen.fit(*parts(table[:2000]))
    assert seen.among(*parts(table[1800:].astype(np.float32)))
    assert not seen.among(*parts(table[2000:]))
