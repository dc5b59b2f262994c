"""Each part of the search is used on the kind of table that it is meant for.

How much a part gains varies from run to run, so `benchmarks/ablations.py` measures that.
"""

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import make_friedman1, make_friedman2
from sklearn.linear_model import RidgeCV

import dagnorm as dn
from dagnorm.architectures import ShortcutNetwork, TwoLayer
from dagnorm.tabular.losses import SquaredError
from dagnorm.tabular.training import candidates, search
from dagnorm.tabular.training.problem import Problem
from dagnorm.tabular.training.validation import CVResult, blend

pytestmark = pytest.mark.filterwarnings("ignore:Some values lie outside")


def error(X, y, rows, architecture="auto", **options):
    """Fit on the first rows, and return the mean squared error on the others."""
    model = dn.PathNormRegressor(architecture, **{"folds": 2, "n_jobs": 1} | options)
    return np.mean((model.fit(X[:rows], y[:rows]).predict(X[rows:]) - y[rows:]) ** 2)


def spy(monkeypatch, name):
    """Return a list that receives each result of one of the candidates' functions."""
    results, function = [], getattr(candidates, name)

    def recording(*arguments, **options):
        results.append(function(*arguments, **options))
        return results[-1]

    monkeypatch.setattr(candidates, name, recording)
    return results


def dense_linear(rows, columns, noise=1.0):
    rng = np.random.default_rng(0)
    X = rng.uniform(-2, 2, (rows, columns))
    return X, X @ rng.normal(size=columns) + noise * rng.normal(size=rows)


def shops(levels, spread, rows_each=10):
    rng, shop = np.random.default_rng(0), np.tile(np.arange(levels), rows_each)
    means = spread * rng.normal(size=levels)
    X = pd.DataFrame({"shop": [f"shop {i}" for i in shop], "x": rng.random(len(shop))})
    return X, means[shop] + X.x + 0.3 * rng.normal(size=len(shop)), means


@pytest.mark.parametrize("architecture", ["auto", "fully_connected"])
def test_dense_linear_signal_is_learnt_as_well_as_by_ridge(architecture):
    X, y = dense_linear(2200, 40)
    ridge = np.mean((RidgeCV().fit(X[:200], y[:200]).predict(X[200:]) - y[200:]) ** 2)
    assert error(X, y, 200, architecture, folds=3) < 1.15 * ridge


def test_relus_build_on_the_linear_model_when_its_signal_is_dense(monkeypatch):
    sharp, (X, y) = spy(monkeypatch, "sharp"), dense_linear(600, 60)
    y = 0.3 * y + 3 * X[:, 0] * X[:, 1]
    dn.PathNormRegressor("two_layer", folds=2, steps=100).fit(X, y)
    assert sharp[0].stage.options[0].ridge is not None
    assert sharp[0].members[0].spec.has_shortcuts


def test_depth_is_kept_and_trained_longer_where_it_pays(monkeypatch):
    deep, longer = spy(monkeypatch, "deep"), spy(monkeypatch, "train_longer")
    X = np.random.default_rng(0).random((4000, 4))
    y = np.minimum(X[:, :2].max(axis=1), X[:, 2:].max(axis=1))
    model = dn.PathNormRegressor(folds=2, width=32).fit(X[:2000], y[:2000])
    assert isinstance(model.network_, ShortcutNetwork)
    assert longer[0].stage.steps > deep[0].stage.steps
    assert model.score(X[2000:], y[2000:]) > 0.99


def test_no_time_goes_to_depth_where_a_linear_model_does_as_well(monkeypatch):
    deep, sharp = spy(monkeypatch, "deep"), spy(monkeypatch, "sharp")
    model = dn.PathNormRegressor(folds=2).fit(*dense_linear(400, 4, noise=2))
    assert isinstance(model.network_, TwoLayer)
    assert (len(deep), len(sharp)) == (0, 1)


def test_a_deep_network_that_overfits_is_not_trained_longer(monkeypatch):
    deep, longer = spy(monkeypatch, "deep"), spy(monkeypatch, "train_longer")
    dn.PathNormRegressor(folds=2).fit(*make_friedman1(300, noise=1.5, random_state=0))
    assert (len(deep), len(longer)) == (1, 0)


def test_the_last_training_reads_the_rows_that_the_search_did_not(monkeypatch):
    monkeypatch.setattr(search, "SEARCH_ROWS", 200)
    read, descend = [], search.descend

    def recording(network, problem, *arguments, **options):
        read.append(len(problem.x))
        return descend(network, problem, *arguments, **options)

    monkeypatch.setattr(search, "descend", recording)
    X, y = make_friedman1(300, random_state=0)
    model = dn.PathNormRegressor("densenet", steps=30, holdout=0.2).fit(X, y)
    assert set(read) == {240}
    assert np.isfinite(model.predict_interval(X[:5])).all()


def test_a_small_nearly_noise_free_table_gets_long_runs_with_few_ramps(monkeypatch):
    sharp = spy(monkeypatch, "sharp")
    dn.PathNormRegressor("two_layer", folds=2).fit(*make_friedman2(300, noise=1, random_state=0))
    usual, longer = sharp
    assert longer.stage.steps > 2 * usual.stage.steps
    assert longer.problem.is_ramp.sum() < usual.problem.is_ramp.sum()


def test_columns_of_noise_cost_more_than_those_that_matter(monkeypatch):
    sharp = spy(monkeypatch, "sharp")
    X, y = make_friedman1(600, 60, noise=0.5, random_state=0)  # only the first five matter
    dn.PathNormRegressor("two_layer", folds=2, steps=150).fit(X, y)
    problem, prices = sharp[0].problem, sharp[0].stage.options[0].prices
    is_noise = problem.encoding.owners[~problem.is_ramp] >= 5
    prices = prices[~problem.is_ramp]
    assert np.median(prices[is_noise]) > 2 * np.median(prices[~is_noise])


def test_faint_columns_of_a_wide_table_are_left_out_of_the_later_candidates(monkeypatch):
    monkeypatch.setattr(search, "_KEPT_COLUMNS", 3)
    sharp, X = spy(monkeypatch, "sharp"), np.random.default_rng(0).random((1000, 40))
    error(X, np.abs(X[:, 0] - 0.5) + X[:, 1], 900, "two_layer", steps=100)
    assert sum(column.size > 0 for column in sharp[0].problem.encoding.columns) < 10


def test_with_more_columns_than_rows_noise_is_not_taken_for_dense_signal(monkeypatch):
    sharp, X = spy(monkeypatch, "sharp"), np.random.default_rng(0).random((210, 400))
    error(X, X[:, 0] + X[:, 1], 200, "two_layer", steps=60)
    assert sharp[0].stage.options[0].ridge is None


def test_fine_ramps_learn_fine_steps(monkeypatch):
    rng = np.random.default_rng(0)
    X, heights = rng.random((3000, 2)), rng.normal(size=50)
    X[:, 0] = rng.integers(50, size=3000)
    y = heights[X[:, 0].astype(int)] + X[:, 1]
    X[:, 0] += rng.uniform(0, 1e-3, 3000)  # so that no value recurs, and is read as an item
    assert error(X, y, 2000, "two_layer", steps=200) < 0.02 * y.var()
    monkeypatch.setattr(search, "_FINE_RAMPS", (12, 12))
    assert error(X, y, 2000, "two_layer", steps=200) > 0.04 * y.var()


def test_rare_levels_are_kept_when_they_matter(tmp_path):
    X, y, means = shops(600, spread=1)
    model = dn.PathNormRegressor(folds=2, holdout=0.1, width=16, steps=150)
    scores = dn.evaluate(model, X, y).scores
    each = X[:600].assign(x=0.5)
    assert np.abs(model.predict(each) - 0.5 - means).mean() < 0.12
    assert scores["linear"].mae < 0.3  # the noise alone gives 0.24, and pooling 0.55
    model.save(tmp_path / "model")
    np.testing.assert_array_equal(dn.load(tmp_path / "model").predict(each), model.predict(each))


def test_levels_that_do_not_matter_get_no_features():
    X, y, _ = shops(600, spread=0, rows_each=3)
    assert dn.PathNormRegressor(folds=2, steps=30).fit(X, y).encode(X[:1]).shape[1] < 100


def test_a_blend_finds_the_shares_at_which_the_errors_cancel():
    targets, errors = np.random.default_rng(0).normal(size=(2, 50, 1))
    problem = Problem(None, targets, np.ones(50), SquaredError(), 50, 3.0)
    results = [CVResult(problem, None, [], targets + size * errors, None) for size in (1, -3)]
    shares, outputs = blend(problem, results)
    assert shares.tolist() == [0.75, 0.25]
    np.testing.assert_allclose(outputs, targets)
