"""Weights, groups, the hold-out, the search and the deep architectures."""

import subprocess
import sys

import numpy as np
import pytest
from table_cases import QUICK, houses

import dagnorm as dn

pytestmark = pytest.mark.filterwarnings("ignore:Some values lie outside")


def objective(model, X, y):
    """Equation 25, from the predictions and the module."""
    norm = float(dn.weighted_path_norm(model.network_))
    return np.mean((model.predict(X) - y) ** 2) / 2 + model.lam_ * norm / len(y) ** 0.5


def test_weights_give_the_weighted_mean():
    X, y = np.tile([[0.0], [0], [1], [1]], (100, 1)), np.tile([0.0, 1, 0, 1], 100)
    model = dn.PathNormRegressor(lam=1e-4, width=4).fit(X, y, np.tile([3, 1, 1, 9], 100))
    np.testing.assert_allclose(model.predict([[0], [1]]), [0.25, 0.9], atol=0.02)


def test_rows_of_weight_zero_change_nothing():
    X, y = houses()
    kept = np.arange(400) < 300
    spoilt = dn.PathNormRegressor(**QUICK).fit(X, y.where(kept, 1e6), sample_weight=kept)
    clean = dn.PathNormRegressor(**QUICK).fit(X[kept], y[kept])
    np.testing.assert_array_equal(spoilt.predict(X), clean.predict(X))


def test_groups_keep_validation_from_rewarding_memory():
    rng, groups = np.random.default_rng(0), np.repeat(np.arange(60), 8)
    X, y = rng.random((60, 8))[groups], rng.random(60)[groups]
    leaky, fair = (dn.PathNormRegressor(**QUICK).fit(X, y, groups=g) for g in (None, groups))
    assert min(leaky.lambda_path_.error) < 0.2 * y.var() / 2
    assert min(fair.lambda_path_.error) > 0.8 * y.var() / 2


def test_intervals_cover_and_widen_with_the_noise():
    def draw(rows, seed):
        rng = np.random.default_rng(seed)
        X = rng.random((rows, 3))
        return X, 5 * X[:, 0] + (0.1 + X[:, 1]) * rng.normal(size=rows)

    model, (X, y) = dn.PathNormRegressor(**QUICK).fit(*draw(2000, 0)), draw(10_000, 2)
    with pytest.raises(dn.DagnormError, match=r"holdout.*calibrate"):
        model.predict_interval(X)
    with pytest.raises(dn.DagnormError, match="trained the model"):
        model.calibrate(*draw(2000, 0))
    low, high = model.calibrate(*draw(3000, 1)).predict_interval(X, coverage=0.8).T
    assert np.mean((low <= y) & (y <= high)) == pytest.approx(0.8, abs=0.025)
    assert (high - low)[X[:, 1] > 0.8].mean() > 2 * (high - low)[X[:, 1] < 0.2].mean()
    assert model.certificate_.n == 3000


def test_the_holdout_chooses_nothing():
    X, y = houses()
    first = dn.PathNormRegressor(holdout=0.25, **QUICK)
    held = X.index.isin(dn.evaluate(first, X, y).X.index)
    X_other = X.assign(area=X.area.mask(held, 1e4))
    second = dn.PathNormRegressor(holdout=0.25, **QUICK).fit(X_other, y.mask(held, -1e6))
    np.testing.assert_array_equal(first.predict(X), second.predict(X))


@pytest.fixture(scope="module")
def ratio():
    X = np.random.default_rng(0).random((800, 70))
    y, options = dn.barron.block_ratio(70)(X), {"width": 12, "x_range": (0, 1), "y_range": (0, 1)}
    return X, y, options | {"steps": 100}


@pytest.mark.parametrize("architecture", ["resnet", "densenet"])
def test_a_shortcut_network_ends_no_higher_than_two_layers_and_meets_assumption_2(
    architecture, ratio
):
    X, y, options = ratio
    deep, shallow = (
        dn.PathNormRegressor(a, lam=0.01, **options).fit(X, y) for a in (architecture, "two_layer")
    )
    assert objective(deep, X, y) <= objective(shallow, X, y) * (1 + 1e-6)
    assert deep.n_relus_ and dn.check_assumption_2(deep.network_)


def test_depth_wins_on_a_composition():
    X = np.random.default_rng(0).uniform(-1, 1, (4000, 3))
    y = np.abs(np.abs(X).sum(axis=1) - 1.5) / 1.5
    deep, shallow = (
        dn.PathNormRegressor(a, lam=1e-3, width=32, y_range=(0, 1)).fit(X, y)
        for a in ("densenet", "two_layer")
    )
    assert objective(deep, X, y) < 0.7 * objective(shallow, X, y)


def test_a_deep_fully_connected_network_learns_or_says_that_it_collapsed(ratio):
    X, y, options = ratio
    assert (
        dn.PathNormRegressor("fully_connected", depth=4, folds=2, **options).fit(X, y).score(X, y)
        > 0.95
    )
    assert (
        dn.PathNormRegressor("fully_connected", depth=4, lam=0.005, **options).fit(X, y).score(X, y)
        > 0.6
    )
    with pytest.warns(dn.DagnormWarning, match="collapsed to a constant.*linear model"):
        dn.PathNormRegressor("fully_connected", depth=4, lam=0.1, **options).fit(X, y)


@pytest.mark.filterwarnings("error::dagnorm.DagnormWarning")
def test_a_constant_on_pure_noise_gets_no_notice():
    rng = np.random.default_rng(0)
    assert dn.PathNormRegressor(lam=0.8).fit(rng.random((500, 20)), rng.random(500)).n_relus_ == 0


def test_loading_and_predicting_import_no_heavy_package(tmp_path):
    X, y = houses()
    dn.PathNormRegressor(holdout=0.2, **QUICK).fit(X, y).save(tmp_path / "m")
    X.to_json(tmp_path / "X.json")
    code = (
        "import sys, pandas, dagnorm; m, X = dagnorm.load('m'), pandas.read_json('X.json');"
        "m.predict_interval(X), m.explain(X), str(m.certificate_);"
        "sys.exit(' '.join({'torch', 'numba', 'matplotlib'} & set(sys.modules)) or 0)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
