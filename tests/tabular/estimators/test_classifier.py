import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import make_moons
from table_cases import QUICK, houses

import dagnorm as dn
from dagnorm.tabular.training.spec import ARCHITECTURES

pytestmark = pytest.mark.filterwarnings("ignore:Some values lie outside")


def bands(rows=500, seed=0):
    X, price = houses(rows, seed)
    return X, pd.cut(price, [-np.inf, 320, 500, np.inf], labels=["low", "mid", "high"]).astype(str)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_each_architecture_learns_three_classes_with_its_own_logits(architecture):
    model = dn.PathNormClassifier(architecture, **QUICK | {"width": 16}).fit(*bands())
    X, y = bands(1000, seed=1)
    assert model.score(X, y) > 0.9
    logits = model.network_(torch.tensor(model.encode(X))).detach()
    np.testing.assert_allclose(model.predict_proba(X), logits.softmax(1), atol=1e-12)
    moved = model.predict_proba(X.assign(area=X.area + 0.1)) - model.predict_proba(X)
    assert 0 < np.abs(moved).max() <= 0.1 * model.lipschitz_bounds_[0]


def test_probabilities_are_near_the_true_ones():
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, (4000, 1))
    truth = 1 / (1 + np.exp(2 - 3 * np.abs(x[:, 0])))
    model = dn.PathNormClassifier(**QUICK).fit(x, rng.random(4000) < truth)
    assert np.abs(model.predict_proba(x)[:, 1] - truth).mean() < 0.03


@pytest.mark.parametrize(
    "classes",
    [
        np.array([False, True]),
        np.array([-7, 2**60]),
        np.array(["=a", "ü"]),
        np.array([1, "one"], object),
        np.array(["2020-01-01", "2021-05-05"], "datetime64[D]"),
        pd.Categorical([0.5, 1.5]),
    ],
    ids=str,
)
def test_labels_of_any_type_come_back_as_they_were(classes, tmp_path):
    X, which = make_moons(200, noise=0.05, random_state=0)
    y = classes[which]
    dn.PathNormClassifier(lam=0.003, width=16).fit(X, y).save(tmp_path / "m")
    model = dn.load(tmp_path / "m")
    predicted = model.predict(X)
    assert predicted.dtype == np.asarray(y).dtype and np.mean(predicted == y) > 0.95
    X, which = make_moons(300, noise=0.05, random_state=1)
    assert model.certify(X, classes[which]).empirical_risk < 0.05


@pytest.mark.parametrize(
    ("class_weight", "expected"), [(None, 0.1), ("balanced", 0.5), ({"b": 3}, 0.25)]
)
def test_class_weights_move_the_odds(class_weight, expected):
    X, y = np.zeros((500, 1)), ["a"] * 450 + ["b"] * 50
    model = dn.PathNormClassifier(lam=1e-4, class_weight=class_weight).fit(X, y)
    assert model.predict_proba(X[:1])[0, 1] == pytest.approx(expected, abs=0.02)


def test_sets_and_the_certificate_come_from_the_holdout():
    model = dn.PathNormClassifier(holdout=0.4, **QUICK).fit(*bands(2000))
    X, y = bands(5000, seed=1)
    sets = model.predict_set(X, coverage=0.98)
    assert sets[y.to_numpy()[:, None] == model.classes_].mean() == pytest.approx(0.98, abs=0.015)
    assert model.certificate_.n == 800 and model.certificate_.informative
    assert 1 - model.score(X, y) < model.certificate_.risk < 0.12


@pytest.mark.parametrize(
    ("y", "options", "cause"),
    [
        (["a"] * 20, {}, "one class"),
        (np.linspace(0, 1, 20), {}, "continuous numbers"),
        (["a", None] * 10, {}, "no class in 10"),
        (["a", "b"] * 10, {"class_weight": {"c": 1}}, "names 'c'"),
        (["a", "b"] * 10, {"class_weight": {"a": -1}}, "at least 0"),
    ],
)
def test_bad_labels_get_a_remedy(y, options, cause):
    with pytest.raises(dn.DagnormError, match=cause):
        dn.PathNormClassifier(**options).fit(houses(20)[0], y)
