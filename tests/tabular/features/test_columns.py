"""How each kind of column is encoded, and what the fit makes of it."""

import numpy as np
import pandas as pd
import pytest
from table_cases import QUICK, houses

import dagnorm as dn
from dagnorm.tabular.features.encoding import Encoding
from dagnorm.tabular.training.effects import parts_by_column
from dagnorm.tabular.training.spec import NetworkSpec
from dagnorm.tabular.training.weights import Weights

pytestmark = pytest.mark.filterwarnings("error::dagnorm.DagnormWarning")


def test_sparse_features_match_their_dense_matrix():
    X = pd.DataFrame({"x": [0.0, 1, 2, 4, np.nan], "k": [*"aabcc"]})
    plain = Encoding.fit(X)
    lookup = plain.refine(plain.read(X), [8, 0]).features(
        plain.read(X.assign(x=[0, 0.5, 3, 9, np.nan]))
    )
    expected = [  # the line, three ramps, the flag, and then a, c and b
        [-1, -1, -1, -1, 0, 1, 0, 0],
        [-0.75, 0, -1, -1, 0, 1, 0, 0],
        [0.5, 1, 1, 0, 0, 0, 0, 1],
        [1, 1, 1, 1, 0, 0, 1, 0],
        [0, 1, 1, -1, 1, 0, 1, 0],
    ]
    np.testing.assert_allclose(lookup.dense(), expected)


@pytest.mark.parametrize("ramps", [4, 200], ids=["dense product", "sparse product"])
def test_weights_keep_their_sums_on_a_finer_encoding(ramps):
    X = houses()[0].assign(sold=pd.date_range("2001", periods=400, freq="53h"))
    plain = Encoding.fit(X)
    values = plain.read(X)
    own = plain.refine(values, [3, None, 0, 0, 5])
    finer = plain.merge(own).merge(plain.refine(values, [ramps] * 5))
    weights = np.random.default_rng(0).normal(size=(3, own.size))
    expected = own.features(values).dense() @ weights.T
    np.testing.assert_allclose(finer.features(values) @ own.convert(weights, finer).T, expected)


@pytest.mark.parametrize("options", [{"lam": 0.001}, {"select": "certificate"}, {"folds": 2}])
@pytest.mark.parametrize("huge", [-1e6, 999])
def test_a_few_huge_cells_leave_the_rest_of_a_column_readable(options, huge):
    X = np.random.default_rng(1).random((2000, 2))
    y, spoilt = 2 * X[:, 0] - X[:, 1], X[:1500].copy()
    spoilt[::40, 0] = huge
    model = dn.PathNormRegressor(width=4, steps=80, **options).fit(spoilt, y[:1500])
    assert model.score(X[1500:], y[1500:]) > 0.9


def test_extreme_values_that_matter_are_still_told_apart():
    x = np.r_[np.linspace(0, 1, 980), np.linspace(50, 100, 20)][:, None]
    with pytest.warns(dn.DagnormWarning, match="is an outlier"):
        model = dn.PathNormRegressor(lam=1e-4, width=8).fit(x, x[:, 0])
    np.testing.assert_allclose(model.predict([[60], [90]]), [60, 90], atol=3)


def test_nothing_moves_outside_a_declared_range():
    X = np.random.default_rng(0).uniform(-2, 3, (1000, 2))
    model = dn.PathNormRegressor(x_range={0: (0, 1)}, **QUICK).fit(X, np.cos(4 * X[:, 0]) + X[:, 1])
    with pytest.warns(dn.DagnormWarning, match="'0' in 4 rows, of 6"):
        predicted = model.predict([[x, 0.5] for x in (-2, -0.7, 0, 1, 1.4, 3)]).reshape(2, 3)
    assert np.ptp(predicted, axis=1).max() < 1e-12 < np.ptp(predicted)


def test_only_clipping_that_matters_gets_a_notice():
    X = pd.DataFrame({"year": np.linspace(2000, 2010, 100), "size": np.arange(100.0) % 7})
    model = dn.PathNormRegressor(lam=0.01, width=4).fit(X, X.year)
    model.predict(X.assign(year=X.year + 0.15))  # two rows, just outside
    with pytest.warns(dn.DagnormWarning, match="fitted on: 'year' in 100 rows, of 100"):
        model.predict(X.assign(year=2010.1))


@pytest.mark.parametrize(
    "spell", [lambda d: d, lambda d: d.dt.strftime("%Y-%m-%d"), lambda d: d.dt.date]
)
def test_a_date_gives_its_trend_weekday_and_time_of_year(spell):
    dates = pd.Series(pd.date_range("2010", "2020")).sample(1500, random_state=0)
    y = (dates.dt.weekday > 4) + np.sin(dates.dt.day_of_year / 58.1) + dates.dt.year / 4
    X = spell(dates).to_frame("day")
    model = dn.PathNormRegressor(**QUICK).fit(X[:1000], y[:1000])
    assert model.score(X[1000:], y[1000:]) > 0.98


def test_the_time_of_day_is_read_where_there_is_one():
    X = pd.DataFrame({"at": pd.date_range("2020", periods=600, freq="97min")})
    y = (X["at"].dt.hour - 12).abs()
    assert dn.PathNormRegressor(**QUICK).fit(X[::2], y[::2]).score(X[1::2], y[1::2]) > 0.95


def test_a_column_of_one_value_or_blank_has_a_bound():
    X = pd.DataFrame({"ticked": [1, np.nan] * 50})
    model = dn.PathNormRegressor(lam=0.001, width=4).fit(X, [100, 0] * 50)
    assert 95 < np.ptp(model.predict(X)) <= model.lipschitz_bounds_[0] < 150


@pytest.mark.parametrize("empty", [None, np.nan, pd.NaT])
def test_a_column_that_was_empty_takes_anything(empty):
    X, y = houses()
    model = dn.PathNormRegressor(**QUICK).fit(X.assign(note=empty), y)
    np.testing.assert_array_equal(
        model.predict(X.assign(note="late")), model.predict(X.assign(note=3))
    )


def test_too_many_columns_are_refused_before_any_is_read():
    with pytest.raises(dn.DagnormError, match="10,000 features"):
        dn.PathNormRegressor().fit(np.full((3, 10_001), np.nan), [1, 2, 3])


def test_a_sparse_split_by_column_matches_the_dense_one():
    X = houses()[0].assign(sold=pd.date_range("2001", periods=400, freq="53h"))
    plain = Encoding.fit(X)
    values = plain.read(X)
    values[3][::9] = -1  # an unseen category
    encoding = plain.refine(values, [60, 60, None, 0, 5])
    x, rng = encoding.features(values), np.random.default_rng(0)
    spec = NetworkSpec("densenet", encoding.size, (5, 3), outputs=2)
    network = Weights(spec, rng.normal(size=spec.size))
    centre, direction = x.dense().mean(axis=0), rng.normal(size=(400, 2))
    sparse, dense = (
        parts_by_column(encoding, network, centre, it, network.forward(it).sums, direction)
        for it in (x, x.dense())
    )
    assert not x.is_nearly_dense
    np.testing.assert_allclose(sparse, dense, atol=1e-9)
