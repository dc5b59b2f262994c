"""A number whose exact value identifies an item is also read as a category."""

import numpy as np
import onnxruntime
import pandas as pd
import pytest

import dagnorm as dn
from dagnorm.tabular.features.columns import Categorical, Numeric
from dagnorm.tabular.features.encoding import Encoding
from dagnorm.tabular.training.items import Items, remove_twins
from dagnorm.tabular.training.spec import NetworkSpec
from dagnorm.tabular.training.weights import Weights

pytestmark = pytest.mark.filterwarnings("ignore::dagnorm.DagnormWarning")

ROUTES = 200
QUICK = {"architecture": "two_layer", "steps": 100, "width": 16, "n_jobs": 1}


def fares(spread):
    """Each route has its own even distance, and a fare that differs from the trend by chance."""
    rng, route = np.random.default_rng(0), np.tile(np.arange(ROUTES), 10)
    distances = 2.0 * rng.choice(np.arange(50, 1000), ROUTES, replace=False)
    X = pd.DataFrame({"distance": distances[route], "load": rng.random(len(route))})
    mean = X.distance / 500 + X.load + spread * rng.normal(size=ROUTES)[route]
    return X, mean + 0.2 * rng.normal(size=len(X)), mean, route


def distance_features(model, X):
    """Count the features that move with the distance."""
    return np.count_nonzero(np.ptp(model.encode(X.assign(load=0.5)), axis=0))


@pytest.fixture(scope="module")
def model():
    X, y, _, _ = fares(spread=1)
    return dn.PathNormRegressor(**QUICK).fit(X, y)


def test_each_item_gets_its_own_effect_and_a_new_one_gets_the_trend(model):
    X, _, mean, _ = fares(spread=1)
    assert np.mean((model.predict(X) - mean) ** 2) < 0.1  # the trend alone leaves 1
    new = X.assign(distance=X.distance + 1)
    assert np.mean((model.predict(new) - X.distance / 500 - X.load) ** 2) < 0.2


def test_the_file_the_export_and_the_explanations_know_the_items(model, tmp_path):
    X = fares(spread=1)[0][:ROUTES]
    predictions = model.predict(X)
    model.save(tmp_path / "model")
    np.testing.assert_array_equal(dn.load(tmp_path / "model").predict(X), predictions)
    np.testing.assert_allclose(model.explain(X).sum(axis=1), predictions, atol=1e-8)
    model.to_onnx(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(str(tmp_path / "model.onnx"))
    (served,) = session.run(None, {name: X[[name]].to_numpy() for name in X})
    np.testing.assert_allclose(served[:, 0], predictions, atol=1e-3)


def test_the_output_range_covers_every_item(model):
    X = fares(spread=1)[0][:ROUTES].assign(load=0.5)
    found, predictions = model.output_range({"load": 0.5}), model.predict(X)
    assert found.low[0] <= predictions.min() and predictions.max() <= found.high[0]


def test_values_without_effect_or_within_one_group_get_no_peaks():
    X, y, _, _ = fares(spread=0)
    assert distance_features(dn.PathNormRegressor(**QUICK).fit(X, y), X) < 100
    X, y, _, route = fares(spread=1)
    assert distance_features(dn.PathNormRegressor(**QUICK).fit(X, y, groups=route), X) < 100


def test_a_constrained_number_stays_monotone():
    X, y, _, _ = fares(spread=1)
    model = dn.PathNormRegressor(monotonic_cst={"distance": 1}, **QUICK).fit(X, y)
    grid = pd.DataFrame({"distance": np.arange(100.0, 2000), "load": 0.5})
    assert (np.diff(model.predict(grid)) >= -1e-12).all()


def test_peaks_give_the_outputs_that_the_twin_gave():
    number = Numeric("x", 0, 10, fill=4, flagged=True, knots=(0, 4, 7, 10))
    items = Items(0, values=np.array([3.0, 4, 8]), reaches=np.full(3, 1 / 3))
    with_twin = Encoding((number, Categorical("x", ("3", "4", "8"))))
    spec = NetworkSpec("densenet", with_twin.size, (3, 2), outputs=2)
    network = Weights(spec, np.random.default_rng(0).normal(size=spec.size))
    x, codes = np.array([0, 3, 3.5, 4, np.nan, 7, 8, 10]), np.array([-1.0, 0, -1, 1, 1, -1, 2, -1])
    encoding, converted = remove_twins(with_twin, network, [items])
    expected = network.predict(with_twin.features([x, codes]))
    np.testing.assert_allclose(converted.predict(encoding.features([x])), expected)
