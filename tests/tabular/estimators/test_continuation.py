"""Predictions past the training range: the values, the proofs about them, and the report."""

import html
import warnings

import numpy as np
import pandas as pd
import pytest

import dagnorm as dn
from dagnorm.report import forecast

pytestmark = pytest.mark.filterwarnings("ignore::dagnorm.DagnormWarning")
QUICK = {"lam": 1e-3, "width": 8, "n_jobs": 1}


def growing_sales(n):
    X = pd.DataFrame({"date": pd.date_range("2020-01-01", periods=n)})
    return X, 100 + 0.2 * np.arange(n) + np.random.default_rng(0).normal(0, 2, n)


def notices(work, *arguments):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        work(*arguments)
    return [str(it.message) for it in caught if it.category is dn.DagnormWarning]


@pytest.fixture(scope="module")
def sales_report():
    X, y = growing_sales(1180)
    model = dn.PathNormRegressor(holdout=0.2, n_jobs=1)
    return dn.evaluate(model, X[:1000], y[:1000], order=X.date[:1000])


@pytest.fixture(scope="module")
def curved():
    """A model with ramps, an extreme value and gaps, which must rise with ``a``."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.random((400, 3)), columns=list("abc"))
    y = 4 * X.a**2 + np.sin(5 * X.b) + X.c + rng.normal(0, 0.05, 400)
    X.loc[0, "b"], X.loc[1:20, "c"] = 30, np.nan
    return dn.PathNormRegressor(monotonic_cst={"a": 1}, holdout=0.2, n_jobs=1).fit(X, y)


def wide_rows(n=2000):
    X = pd.DataFrame(np.random.default_rng(1).uniform(-0.5, 1.5, (n, 3)), columns=list("abc"))
    X.loc[:50, "b"] += 30
    return X


def test_a_slope_is_continued_for_a_fifth_of_the_range():
    X = np.random.default_rng(0).random((300, 2))
    model = dn.PathNormRegressor(n_jobs=1).fit(X, 10 * X[:, 0] + X[:, 1] + 5)
    at = np.array([-9, -0.1, 1.1, 1.3, 1e300])
    expected = 10 * at.clip(-0.2, 1.2) + 5.5
    assert model.predict(np.column_stack([at, at * 0 + 0.5])) == pytest.approx(expected, abs=0.4)


def test_a_curve_that_levels_off_is_not_continued_steeply():
    x = np.linspace(0, 1, 400)[:, None]
    model = dn.PathNormRegressor(n_jobs=1).fit(x, np.minimum(x[:, 0], 0.85))
    assert model.predict([[1.2]]) == pytest.approx(0.85, abs=0.03)  # the outer half's slope: 0.99


def test_features_go_on_at_their_mean_slope_from_the_anchor(curved):
    a = curved._model.encoding.columns[0]
    for end, anchor, stop in zip(a.ends, a.anchors, a.stops, strict=True):
        rows = pd.DataFrame({"a": [anchor, end, stop], "b": 0.5, "c": 0.5})
        slopes = np.diff(curved.encode(rows), axis=0) / np.diff(rows.a)[:, None]
        np.testing.assert_allclose(slopes[1], slopes[0], atol=1e-9)


@pytest.mark.parametrize(
    "settings", [QUICK | {"x_range": {0: (0, 1)}}, {"select": "certificate", "n_jobs": 1}]
)
def test_a_declared_range_and_a_coded_model_still_clip(settings):
    X = np.random.default_rng(0).random((200, 1))
    model = dn.PathNormRegressor(**settings).fit(X, 10 * X[:, 0])
    assert model.predict([[1.0]]) == model.predict([[1.2]]) > 8
    assert np.abs(model.encode([[-1.0], [2.0]])).max() == pytest.approx(1)


def test_the_direction_and_the_lipschitz_bounds_hold_past_the_range(curved):
    X = wide_rows()
    assert curved.monotone_["a"] == 1
    for name, bound in zip(X, curved.lipschitz_bounds_, strict=True):
        moves = curved.predict(X.assign(**{name: X[name] + 0.01})) - curved.predict(X)
        assert np.abs(moves).max() <= 0.01 * bound
        assert name != "a" or moves.min() >= -1e-12


def test_the_output_range_covers_the_continuation(curved):
    X = wide_rows()
    found = curved.output_range({name: (X[name].min(), X[name].max()) for name in X})
    assert found.low <= curved.predict(X).min() and curved.predict(X).max() <= found.high
    line = curved.output_range({"a": (0.5, 9), "b": 0.5, "c": 0.5})
    at_end, at_stop = curved.predict(pd.DataFrame({"a": [1, 9], "b": 0.5, "c": 0.5}))
    assert at_end + 0.5 < at_stop <= line.high


def test_the_file_the_export_and_the_explanations_agree_past_the_range(curved, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    X = wide_rows(300)
    expected = curved.predict(X)
    np.testing.assert_allclose(curved.explain(X).sum(axis=1), expected, atol=1e-9)
    curved.save(tmp_path / "m.dagnorm")
    np.testing.assert_array_equal(dn.load(tmp_path / "m.dagnorm").predict(X), expected)
    curved.to_onnx(tmp_path / "m.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    (exported,) = session.run(["prediction"], {name: X[[name]].to_numpy() for name in X})
    np.testing.assert_allclose(exported[:, 0], expected, atol=1e-9)


def test_only_far_values_or_many_rows_get_a_notice(curved):
    def rows(a):
        return pd.DataFrame({"a": a, "b": 0.5, "c": 0.5})

    assert not notices(curved.predict, rows([1.05]))
    assert "'a' in 1 row" in notices(curved.predict, rows([1.4]))[0]
    assert "'a' in 50 rows" in notices(curved.predict, rows([1.05] * 50))[0]


def test_an_ordered_fit_continues_a_straight_trend(sales_report):
    X, y = growing_sales(1180)
    model = sales_report.estimator
    assert np.abs(model.predict(X[1000:]) - y[1000:]).mean() < 5  # a fitted line gives 1.6
    assert not notices(model.predict, X[1000:])
    far = pd.DataFrame({"date": pd.to_datetime(["1990-01-01", "2030-01-01"])})
    assert "is continued up to 2023-04-14" in notices(model.predict, far)[0]
    assert np.ptp(model.predict(far)) <= model.lipschitz_bounds_[0]


@pytest.mark.parametrize("architecture", ["two_layer", "resnet", "densenet", "fully_connected"])
def test_a_falling_trend_is_continued_too(architecture):
    """The cheapest ReLU for a falling line bends at the last row, and is flat from there."""
    X = pd.DataFrame({"week": np.arange(235.0)})
    y = 500 - X.week
    model = dn.PathNormRegressor(architecture=architecture, monotonic_cst=[-1], **QUICK)
    model.fit(X[:200], y[:200], order=X.week[:200])
    assert np.diff(model.predict(X[200:])) == pytest.approx(-1, abs=0.2)
    assert model.monotone_ == {"week": -1}


def test_a_year_is_continued_as_far_as_a_large_holdout_reached():
    X = pd.DataFrame({"year": np.repeat(np.arange(2000, 2020), 5)})
    model = dn.PathNormRegressor(holdout=0.5, **QUICK).fit(X, 3.0 * (X.year - 2000), order=X.year)
    before, last, after = model.encode(pd.DataFrame({"year": [2028, 2029, 2030]}))[:, 0]
    assert before < last == after


def test_a_short_series_is_calibrated_on_its_latest_errors():
    X, y = growing_sales(100)
    report = dn.evaluate(dn.PathNormRegressor(holdout=0.2, **QUICK), X, y, order=X.date)
    errors = np.sort(np.abs(report.y - report.predictions["network"][:, 0])[10:])
    for coverage, rank in (0.5, 6), (0.8, 9), (0.9, 10), (0.95, 10):
        low, high = report.estimator.predict_interval(X[-1:], coverage=coverage)[0]
        assert (high - low) / 2 == pytest.approx(errors[rank - 1])


def test_the_linear_baseline_is_a_real_line(sales_report):
    assert sales_report.scores["linear"].mae < 3


def test_an_ordered_report_draws_the_forecast_with_its_band(sales_report, tmp_path):
    sales_report.save(tmp_path / "r.html")
    text = " ".join(html.unescape((tmp_path / "r.html").read_text()).split())
    assert "before the dotted line" in text and "independent" not in text
    assert "for dates up to 2023-04-14" in text and "clipped" not in text

    X, y = growing_sales(1180)
    (panel,) = forecast.over_time(sales_report).axes
    actual, predicted = panel.lines[:2]
    np.testing.assert_array_equal(actual.get_xdata(), X.date[:1000])
    np.testing.assert_allclose(actual.get_ydata(), y[:1000])
    np.testing.assert_allclose(predicted.get_ydata(), sales_report.predictions["network"][:, 0])
    low, high = sales_report.timeline.band[100:].T
    assert np.mean((low <= y[900:1000]) & (y[900:1000] <= high)) == pytest.approx(0.9, abs=0.03)


def test_classes_in_an_order_that_is_no_column_are_drawn_as_shares():
    x = np.random.default_rng(0).normal(size=(1000, 1))
    model = dn.PathNormClassifier(holdout=0.2, **QUICK)
    report = dn.evaluate(model, x, x[:, 0] > 1, order=np.arange(1000))
    shares = forecast.over_time(report).axes[0].lines[0].get_ydata()
    np.testing.assert_allclose(shares, (x > 1).reshape(20, 50).mean(axis=1))
