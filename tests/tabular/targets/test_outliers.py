"""Long tails and stray labels: quantiles ignore them, and the losses for a mean name them."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

import dagnorm as dn
from dagnorm._common.errors import DagnormWarning

pytestmark = pytest.mark.filterwarnings("ignore:Some values lie outside", "ignore:The calibration")
FAST = {"lam": 0.01, "width": 8, "steps": 150, "n_jobs": 1}


def normal_rows(rows, seed=0):
    """Return a column x, and labels that are x plus standard normal noise."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"x": rng.uniform(-1, 1, rows)})
    return X, X.x.to_numpy() + rng.normal(size=rows)


@pytest.mark.parametrize("quantile", [0.25, 0.9])
@pytest.mark.parametrize(
    "rising",
    [
        lambda z: np.exp(3 * z),
        lambda z: -np.exp(-8 * z),
        lambda z: 1000 + np.exp(3 * z),
        lambda z: np.sinh(3 * z),
        lambda z: np.exp(3 * z) * (z > -1),
    ],
    ids=["log-normal", "negative", "shifted", "two tails", "zeros"],
)
def test_the_quantile_of_a_rising_map_is_the_map_of_the_quantile(rising, quantile):
    X, z = normal_rows(3000)
    model = dn.PathNormRegressor(loss="quantile", quantile=quantile, **FAST).fit(X, rising(z))
    new = pd.DataFrame({"x": [-0.7, 0, 0.7]})
    truth, found = new.x.to_numpy() + norm.ppf(quantile), model.predict(new)
    assert (rising(truth - 0.4) <= found).all() and (found <= rising(truth + 0.4)).all()


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("y_range", [None, (-1e3, 1e3)])
def test_a_quantile_does_not_depend_on_how_far_out_a_label_lies(sign, y_range):
    (X, y), intervals = normal_rows(500), []
    for far in 1e6, 1e308:
        y[6] = sign * far
        model = dn.PathNormRegressor(loss="quantile", y_range=y_range, **FAST).fit(X, y)
        intervals.append(model.calibrate(*normal_rows(300, seed=1)).predict_interval(X))
    np.testing.assert_allclose(*intervals, atol=0.05)


def test_a_model_with_the_asinh_link_does_all_that_others_do(tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    (X, z), (new, new_z) = normal_rows(3000), normal_rows(5000, seed=1)
    options = {"loss": "quantile", "holdout": 0.4, "monotonic_cst": {"x": 1}}
    dn.PathNormRegressor(**options, **FAST).fit(X, np.exp(3 * z)).save(tmp_path / "m")
    model = dn.load(tmp_path / "m")
    predicted, intervals = model.predict(new), model.predict_interval(new, 0.9)
    covered = (intervals[:, 0] <= np.exp(3 * new_z)) & (np.exp(3 * new_z) <= intervals[:, 1])
    assert covered.mean() == pytest.approx(0.9, abs=0.04)
    np.testing.assert_allclose(model.explain(new).sum(axis=1), predicted)

    grid = np.linspace(-0.9, 0.9, 100)
    curve = model.predict(pd.DataFrame({"x": grid}))
    slopes, proved = np.diff(curve) / np.diff(grid), model.output_range({"x": (-0.9, 0.9)})
    assert slopes.min() >= -1e-9 and slopes.max() <= model.lipschitz_bounds_[0]
    assert proved.low <= curve.min() and curve.max() <= proved.high < 2 * curve.max()

    model.to_onnx(tmp_path / "m.onnx", coverage=0.9)
    served = onnxruntime.InferenceSession(tmp_path / "m.onnx").run(None, {"x": new.to_numpy()})
    np.testing.assert_allclose(np.hstack(served), np.c_[predicted, intervals], 1e-8, 1e-9)


@pytest.mark.parametrize("loss", ["squared_error", "poisson", "gamma"])
@pytest.mark.parametrize("rows", [[106], [106, 150, 151]])
def test_labels_that_dominate_a_mean_are_named_by_the_users_own_row(loss, rows):
    X, z = normal_rows(300)
    y = pd.Series(10 + z, index=range(100, 400))
    y[rows] = 999_999
    with pytest.warns(DagnormWarning, match="row 106, 999,999, is an outlier"):
        report = dn.evaluate(dn.PathNormRegressor(loss=loss, **FAST), X.set_axis(y.index), y)
    assert "row 106" in str(report).split("\n\n")[0]


def test_rare_counts_and_clipped_labels_are_no_outliers():
    X, z = normal_rows(300)
    assert not dn.evaluate(
        dn.PathNormRegressor(loss="poisson", **FAST), X, 1.0 * (z >= np.sort(z)[-2])
    ).outlier
    z[6] = 1e308
    assert not dn.evaluate(dn.PathNormRegressor(y_range=(-4, 4), **FAST), X, z).outlier


@pytest.mark.parametrize("loss", ["squared_error", "tweedie"])
@pytest.mark.parametrize("row", [5, 6])
def test_a_mean_of_labels_that_floats_cannot_tell_apart_is_refused(loss, row):
    X, z = normal_rows(300)
    y = 10 + z
    y[row] = 1e308
    with pytest.raises(dn.DagnormError, match=f"row {row}, 1e\\+308"):
        dn.PathNormRegressor(loss=loss, holdout=0.2).fit(X, y)
