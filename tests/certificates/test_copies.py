"""Copies of rows and a model's own training rows are found, and rows equal by chance are not."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from dagnorm import DagnormError, DagnormWarning
from dagnorm.certificates import certify, collect, conclude
from dagnorm.certificates.copies import KnownRows
from dagnorm.certificates.copy_detector import find_copies

pytestmark = pytest.mark.filterwarnings("error::dagnorm.DagnormWarning")


def noise(rows, columns=6, seed=0):
    return np.random.default_rng(seed).random((rows, columns))


def grid(rows, levels, columns, seed=0):
    return np.random.default_rng(seed).integers(levels, size=(rows, columns)).astype(float)


def resampled(table, rows):
    return table[np.random.default_rng(1).integers(len(table), size=rows)]


def parts(table):
    return list(table[:, :-1].T), table[:, -1]


def zero(rows):
    return np.zeros(np.shape(rows)[0])


def collected(X, y):
    return collect(zero, X, y, sample="holdout", task="regression", y_range=(-99, 99))


CELLS, TOWNS = grid(3000, 6, 3), resampled(noise(80), 3000)
ONE_HOT = np.eye(6)[CELLS.astype(int)].reshape(3000, 18)
COPIED = {
    "appended to itself": np.tile(noise(100), (30, 1)),
    "discrete, twice": np.random.default_rng(0).permutation(np.tile(grid(2000, 4, 4), (2, 1))),
    "a fifth entered twice": noise(500)[np.r_[100:500, :100, :100]],
    "resampled": resampled(noise(300), 1000),
    "a few rows resampled": resampled(noise(15), 1000),
    "resampled digits": resampled(grid(200, 10, 9), 1000),
    "one continuous input": resampled(noise(60, 2), 3000),
    "beside a category": resampled(np.c_[noise(50, 1), grid(50, 2, 2)], 1000),
    "only the label is continuous": resampled(np.c_[grid(50, 2, 3), noise(50, 1)], 1000),
    "wide rows": resampled(noise(100, 300), 400),
    "more rows than the sample holds": resampled(noise(80_000, 3), 80_000),
}
HONEST = {
    "continuous": noise(1000),
    "a few entered twice": noise(1000)[np.r_[20:1000, :20, :20]],
    "one rounded input": np.c_[(AREA := (160 * noise(400, 1)).round(1)), AREA > 50],
    "wages heaped on round figures": np.c_[
        grid(400, 2, 1), np.r_[noise(330, 1), grid(70, 24, 1, seed=2) / 24]
    ],
    "a crowded centre and a sparse edge": np.r_[
        np.pad(grid(300, 2, 6), ((0, 0), (14, 0))), resampled(grid(2000, 2, 20), 700)
    ],
    "one row": np.ones((500, 3)),
    "binary": grid(5000, 2, 4),
    "sparse grid": grid(5000, 5, 6),
    "an exact function on a grid": np.c_[CELLS, np.sin(CELLS @ [1, 2.1, 3.3])],
    "an exact function of one-hot codes": np.c_[ONE_HOT, np.sin(CELLS @ [1, 2.1, 3.3])],
    "a table to look up": resampled(np.c_[np.arange(100.0), noise(100, 1)], 2000),
    "facts about towns": np.c_[TOWNS, grid(3000, 2, 1, seed=2)],
    "a rare event in towns": np.c_[TOWNS, noise(3000, 1, seed=2) < 0.005],
    "a sensor at rest": noise(1000) * (noise(1000, 1, seed=2) < 0.5),
    "different rows whose labels cycle": np.c_[noise(900), np.arange(900) % 30],
    "wide rows that differ in one column": np.c_[np.eye(300), np.arange(300) % 20],
    "more cells than the sample holds": grid(150_000, 7, 6),
}


@pytest.mark.parametrize("name", [*COPIED, *HONEST])
def test_every_route_finds_copies_and_leaves_discrete_data_alone(name):
    table = (COPIED | HONEST)[name]
    X, y = table[:, :-1], table[:, -1]
    stream = zip(np.array_split(X, 7), np.array_split(y, 7), strict=True)
    assert bool(find_copies(*parts(table))) == (name in COPIED)
    for rows in (X, y), (stream, None):
        if name in HONEST:
            assert conclude(collected(*rows)).guaranteed
            continue
        with pytest.warns(DagnormWarning, match="are copies"):
            cert = conclude(collected(*rows))
        assert not cert.guaranteed and cert.n == len(y)


def test_the_reason_counts_the_copies():
    assert find_copies(*parts(COPIED["a fifth entered twice"])).startswith("100 of the 600 rows")


@pytest.mark.parametrize(
    "form",
    [
        lambda X: pd.DataFrame(X).assign(kind=np.where(X[:, 0] < 0.5, "low", None)),
        lambda X: sparse.csr_array(np.tile(X, 50)),
        lambda X: [f"A review of some length, which gives {row} stars" for row in X],
    ],
    ids=["frame", "sparse", "texts"],
)
def test_copies_are_found_in_any_kind_of_input(form):
    table = np.c_[noise(200, 1), grid(200, 2, 1)]
    assert conclude(collected(form(table[:, :1]), table[:, 1])).guaranteed
    table = resampled(table, 600)
    with pytest.warns(DagnormWarning, match="are copies"):
        collected(form(table[:, :1]), table[:, 1])


@pytest.mark.parametrize("batch_size", [5, 2003, 4096])
def test_a_second_pass_over_discrete_rows_shows_in_their_order(batch_size):
    table = grid(2000, 4, 4)[np.r_[:2000, :700]] / 4
    with pytest.warns(DagnormWarning, match="start over after the first 2,000"):
        cert = certify(zero, table[:, 1:], table[:, 0], sample="holdout", batch_size=batch_size)
    assert not cert.guaranteed and cert.n == 2700


def test_shards_that_overlap_are_refused_and_discrete_ones_are_not():
    table = noise(3000)
    with pytest.raises(DagnormError, match="same rows twice"):
        collected(table[:2000], table[:2000, 0]) + collected(table[1500:], table[1500:, 0])
    shards = np.split(grid(6000, 5, 6), [100, 3000])
    assert conclude(sum(collected(rows, rows[:, 0]) for rows in shards)).guaranteed


def test_copies_that_show_only_when_shards_are_merged():
    table = np.random.default_rng(0).permutation(np.tile(noise(1500), (2, 1)))
    with pytest.warns(DagnormWarning):
        shards = [collected(rows, rows[:, 0]) for rows in np.split(table, 100)]
        collected(table, table[:, 0])
    assert "occur 2 times" in conclude(sum(it for it in shards if not it.facts.copies)).doubt


def remembered(table, held=None):
    return KnownRows.fit(*parts(table), held)


def saved(known):
    return KnownRows.from_json(json.loads(json.dumps(known.with_noise().to_json())))


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(
    "draw",
    [lambda seed: noise(12, seed=seed), lambda seed: grid(3000, 3, 4, seed) / 7],
    ids=["tiny", "discrete"],
)
def test_the_whole_table_is_known_in_any_order_and_a_fresh_one_is_not(draw, dtype):
    table = draw(0)
    held = np.arange(len(table)) % 5 == 0
    for known in (exact := remembered(table, held)), saved(exact):
        assert known.among(*parts(table[::-1].astype(dtype)))
        assert known.among(*parts(table[~held].astype(dtype)))
        assert not known.among(*parts(table[held])) and not known.among(*parts(draw(1)))


@pytest.mark.parametrize(
    "draw",
    [
        lambda seed: noise(200, seed=seed),
        lambda seed: noise(400_000, 2, seed),
        lambda seed: grid(5000, 6, 6, seed),
        lambda seed: np.tile(noise(500, seed=seed), (2, 1)),
    ],
    ids=["small", "large", "sparse grid", "doubled"],
)
def test_any_part_of_the_table_is_known(draw):
    table, fresh = draw(0), draw(1)
    known = remembered(table)
    for start in range(0, len(table) - 40, len(table) // 10):
        assert known.among(*parts(table[start : start + 40].astype(np.float32)))
        assert not known.among(*parts(fresh[start : start + 40]))
    assert not known.among(*parts(fresh))
    assert known.among(*parts(np.r_[table[:100], fresh[:200]]))
    assert len(known.bits) <= max(2**16, len(table) / 4)


@pytest.mark.parametrize("rows", [500, 20_000])
@pytest.mark.parametrize("from_an_older_file", [False, True])
def test_noisy_bits_know_400_rows_together(rows, from_an_older_file):
    found = false_alarms = 0
    for seed in range(20):
        known = remembered(table := noise(rows, seed=seed))
        known = saved(replace(known, noisy_bits=b"") if from_an_older_file else known)
        found += known.among(*parts(table[:400]))
        fresh = noise(2000, seed=100 + seed)
        false_alarms += known.among(*parts(fresh)) + known.among(*parts(fresh[[0, 1, 2] * 300]))
    assert found >= 19 and false_alarms == 0
