import numpy as np
import pandas as pd
import pytest
from table_cases import QUICK, houses

import dagnorm as dn
from dagnorm.tabular.training.spec import ARCHITECTURES

pytestmark = pytest.mark.filterwarnings("ignore:Some values lie outside")


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_each_row_adds_up_to_the_prediction_even_where_that_is_clipped(architecture):
    X, y = houses()
    model = dn.PathNormRegressor(architecture, lam=1e-3, width=12, y_range=(250, 600)).fit(X, y)
    X = houses(300, seed=1)[0].set_index(np.arange(300) * 2)
    parts, predicted = model.explain(X), model.predict(X)
    assert list(parts) == ["baseline", *X] and parts.index.equals(X.index)
    assert (predicted == 600).any()
    np.testing.assert_allclose(parts.sum(axis=1), predicted, rtol=1e-12)


def test_an_additive_target_is_split_into_its_terms():
    X, y = houses(2000)
    model, X = dn.PathNormRegressor(**QUICK | {"steps": 200}).fit(X, y), X.dropna()
    parts = model.explain(X)
    terms = {
        "area": 3 * X.area,
        "age": 4 * (X.age - 40).abs(),
        "heating": -60 * (X.heating == "None"),
    }
    for name, term in terms.items():
        assert (parts[name] - term).std() < 0.2 * term.std()
    assert parts.noise.abs().max() < 5


@pytest.mark.parametrize("classes", [2, 3, 6])
def test_a_classifiers_rows_add_up_to_a_probability(classes):
    X, y = houses()
    model = dn.PathNormClassifier(lam=3e-3, width=16).fit(X, pd.qcut(y, classes, labels=False))
    probabilities = model.predict_proba(X)
    np.testing.assert_allclose(model.explain(X).sum(axis=1), probabilities.max(axis=1), atol=1e-12)
    cheapest = model.explain(X, label=0)
    np.testing.assert_allclose(cheapest.sum(axis=1), probabilities[:, 0], atol=1e-12)
    assert np.corrcoef(cheapest.area, X.area)[0, 1] < -0.5
    assert model.feature_importances_.argmax() == 0


def test_importances_follow_the_effect_where_path_mass_follows_the_levels():
    rng = np.random.default_rng(0)
    x, shop, effect = rng.normal(size=3000), rng.integers(60, size=3000), rng.choice([-1, 1], 60)
    X = pd.DataFrame({"x": x, "shop": pd.Categorical(shop)})
    model = dn.PathNormRegressor(**QUICK | {"steps": 150}).fit(X, 3 * x + effect[shop])
    np.testing.assert_allclose(model.feature_importances_, [0.75, 0.25], atol=0.04)
    assert model.path_shares_[1] > 0.5
