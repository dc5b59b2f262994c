"""predict_table holds what the separate methods return."""

import numpy as np
import pandas as pd

import dagnorm as dn

X = pd.DataFrame(np.random.default_rng(0).random((300, 2)), range(5, 305), ["a", "b"])
QUICK = {"lam": 0.01, "steps": 20, "holdout": 0.3, "random_state": 0}


def test_a_regressor_s_table():
    model = dn.PathNormRegressor(**QUICK).fit(X, (X.a + X.b**2).rename("cost"))
    table = model.predict_table(X, coverage=0.8, explain=True)
    assert list(table) == ["predicted_cost", "lower", "upper", "baseline", "effect_a", "effect_b"]
    assert table.index.equals(X.index)
    apart = np.column_stack([model.predict(X), model.predict_interval(X, 0.8), model.explain(X)])
    np.testing.assert_allclose(table, apart)


def test_a_classifier_s_table():
    model = dn.PathNormClassifier(**QUICK).fit(X, np.where(X.a > 0.7, "high", "low"))
    table = model.predict_table(X, coverage=0.8)
    assert model.rarer_class_ == "high"
    assert table.prediction.tolist() == model.predict(X).tolist()
    np.testing.assert_allclose(table.filter(like="probability_"), model.predict_proba(X))
    assert (table[["in_set_high", "in_set_low"]] == model.predict_set(X, 0.8)).all(axis=None)
