"""Rare levels are named only where they matter."""

import numpy as np
import pandas as pd
import pytest

import dagnorm as dn
from dagnorm.tabular.training.levels import agreement

pytestmark = pytest.mark.filterwarnings("ignore::dagnorm.DagnormWarning")

QUICK = {"lam": 1e-3, "width": 8, "n_jobs": 1}
ROUTES = [{"steps": 40, "n_jobs": 1}, QUICK, {"select": "certificate", "n_jobs": 1}]


def customers(people=200, visits=3):
    """The label depends on x and on the fuel, but not on the email address."""
    rng, person = np.random.default_rng(0), np.repeat(np.arange(people), visits)
    X = pd.DataFrame(
        {"x": rng.random(len(person)), "fuel": rng.choice(["gas", "oil"], len(person))}
    )
    X["email"] = [f"person{i}@example.org" for i in person]
    return X, 3 * X.x + (X.fuel == "gas") + rng.normal(0, 0.3, len(X)), person


@pytest.mark.parametrize("estimator", [dn.PathNormRegressor, dn.PathNormClassifier])
@pytest.mark.parametrize("route", ROUTES, ids=str)
def test_no_file_holds_an_address_without_effect(estimator, route, tmp_path):
    X, y, _ = customers()
    y = y if estimator is dn.PathNormRegressor else np.digitize(y, [1.5, 2.5])
    model = estimator(holdout=0.2, **route)
    dn.evaluate(model, X, y).save(tmp_path / "report.html")
    model.save(tmp_path / "model")
    model.to_onnx(tmp_path / "model.onnx")
    assert set(model.categories_) == {"fuel"}
    assert not any(b"example.org" in path.read_bytes() for path in tmp_path.iterdir())


def test_what_the_rows_of_a_group_share_does_not_name_the_group():
    X, y, person = customers(people=40, visits=25)
    y += np.random.default_rng(1).normal(size=40)[person]
    assert "email" in dn.PathNormRegressor(**QUICK).fit(X, y).categories_
    assert "email" not in dn.PathNormRegressor(**QUICK).fit(X, y, groups=person).categories_


def test_an_address_gets_no_credit_for_its_postcode():
    X, y, person = customers(people=400)
    X["postcode"] = [f"P{i}" for i in person // 3]
    y += np.random.default_rng(1).normal(size=400)[person // 3]
    assert set(dn.PathNormRegressor(**QUICK).fit(X, y).categories_) == {"fuel", "postcode"}


def test_one_rare_level_is_kept_if_it_stands_out():
    X, y, _ = customers()
    X.loc[:4, "fuel"], X.loc[5, "fuel"] = "peat", "coal"
    y = 3 * X.x + 5 * (X.fuel == "peat") + np.random.default_rng(1).normal(0, 0.3, len(X))
    model = dn.PathNormRegressor(**QUICK).fit(X, y)
    assert set(model.categories_["fuel"]) == {"gas", "oil", "peat"}


def test_a_table_of_addresses_alone_gives_a_constant():
    X, y, _ = customers()
    model = dn.PathNormRegressor(**QUICK).fit(X[["email"]], y)
    np.testing.assert_allclose(model.predict(X[["email"]]), y.mean(), atol=0.1)


@pytest.mark.filterwarnings("error")
def test_only_more_unknown_categories_than_in_training_get_a_notice(tmp_path):
    X, y, _ = customers()
    X = X.drop(columns="email")
    X.loc[:2, "fuel"] = ["peat", "coal", "wood"]
    dn.PathNormRegressor(**QUICK).fit(X, y).save(tmp_path / "model")
    model = dn.load(tmp_path / "model")
    model.predict(X)
    with pytest.warns(dn.DagnormWarning, match="rare or unseen category in 600 rows"):
        model.predict(X.assign(fuel="gaz"))


@pytest.mark.parametrize("outputs", [1, 3])
def test_the_agreement_of_noise_is_about_standard_normal(outputs):
    rng, codes, folds = np.random.default_rng(0), np.arange(900) // 3, np.arange(900) % 5
    scores = [agreement(codes, folds, rng.standard_t(4, (900, outputs))) for _ in range(300)]
    assert abs(np.mean(scores)) < 0.2 and 0.7 < np.std(scores) < 1.15


@pytest.mark.parametrize("route", ROUTES[:2], ids=str)
def test_an_ordered_category_follows_its_constraint(route, tmp_path):
    grades, codes = ["poor", "fair", "unused", "good", "best"], np.tile([0, 1, 3, 4, -1], 60)
    X = pd.DataFrame({"grade": pd.Categorical.from_codes(codes, grades, ordered=True)})
    y = np.array([0.0, 3, 0, 2, 6, 9])[codes]
    model = dn.PathNormRegressor(monotonic_cst={"grade": 1}, **route).fit(X, y)
    model.save(tmp_path / "model")
    model = dn.load(tmp_path / "model")
    predicted = model.predict(pd.DataFrame({"grade": [*grades, None]}))
    assert model.monotone_ == {"grade": 1} and (np.diff(predicted[:5]) >= -1e-12).all()
    np.testing.assert_allclose(predicted, [0, 2.5, 2.5, 2.5, 6, 9], atol=1)  # isotonic regression
    found = model.output_range({"grade": grades})
    np.testing.assert_allclose([found.low[0], found.high[0]], predicted[[0, 4]], atol=1e-3)
