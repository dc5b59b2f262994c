"""Intervals for counts, against SciPy's Poisson distribution and simulated policies."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest
from scipy.stats import poisson
from table_cases import QUICK

import dagnorm as dn
from dagnorm.tabular.targets.tweedie import Poisson

pytestmark = pytest.mark.filterwarnings("ignore::dagnorm.DagnormWarning")


def policies(rows, seed):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"bonus": rng.uniform(0, 1, rows), "years": rng.uniform(0.05, 1, rows)})
    return X, rng.poisson(0.04 * np.exp(1.6 * X["bonus"]) * X["years"])


def fit(X, y):
    return dn.PathNormRegressor(loss="poisson", exposure="years", holdout=0.2, **QUICK).fit(X, y)


@pytest.fixture(scope="module")
def model():
    return fit(*policies(8000, 0))


@pytest.mark.parametrize("coverage", [0.5, 0.9, 0.999])
def test_the_narrowest_interval_holds_a_poisson_count_and_little_more(coverage):
    means = np.geomspace(1e-4, 1e6, 3000)[:, None]
    target, in_scope = Poisson(lowest=0.0, whole=True), np.zeros((1, 1), bool)
    low, high = target.cover(means, np.ones((1, 2)), np.zeros(1), in_scope, coverage).T
    counts = poisson(means[:, 0])
    assert (counts.cdf(high) - counts.cdf(low - 1) >= coverage).all()
    least, most = counts.interval(coverage)
    assert (low >= least - 1).all() and (high <= most + 1).all()


def test_intervals_are_whole_and_cover_the_risky_rows(model):
    X, y = policies(40_000, 1)
    intervals, risk = model.predict_interval(X), model.predict(X)
    assert not (intervals % 1).any() and not np.signbit(intervals).any()
    covered = (intervals[:, 0] <= y) & (y <= intervals[:, 1])
    assert covered[risk > np.quantile(risk, 0.95)].mean() > 0.88


def test_a_model_file_and_an_export_give_the_same_whole_intervals(model, tmp_path):
    X = policies(500, 1)[0]
    X.loc[0, "years"] = 1000  # far more exposure than any calibration row had
    model.save(tmp_path / "m.dagnorm")
    dn.load(tmp_path / "m.dagnorm").to_onnx(tmp_path / "m.onnx", coverage=0.9)
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    ends = session.run(["lower", "upper"], {name: X[[name]].to_numpy() for name in X})
    np.testing.assert_array_equal(np.hstack(ends), model.predict_interval(X))
    assert set(ends[1].ravel()) == {0, 1, np.inf}


def test_labels_with_fractions_keep_intervals_with_fractions():
    X, y = policies(1000, 0)
    assert (fit(X, y / 2).predict_interval(X)[:, 1] % 1).all()


def test_a_fraction_among_whole_counts_is_not_taken_as_covered():
    X, y = policies(1000, 1)
    calibrated = fit(*policies(1000, 0)).calibrate(X, y + 0.5)
    assert (calibrated.predict_interval(X)[:, 1] == np.inf).all()
