"""The scores and baselines, against scikit-learn's."""

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from sklearn.linear_model import LinearRegression, LogisticRegression
from table_cases import QUICK, houses

import dagnorm as dn


def test_the_scores_of_numbers_are_the_usual_ones():
    X, y = houses()
    found = dn.evaluate(regressor := dn.PathNormRegressor(holdout=0.25, **QUICK), X, y)
    pair, score = (y[found.X.index], regressor.predict(found.X)), found.scores["network"]
    wanted = metrics.r2_score, metrics.root_mean_squared_error, metrics.mean_absolute_error
    assert [score.r2, score.rmse, score.mae] == pytest.approx([it(*pair) for it in wanted])
    assert found.predictions["constant"][0] == pytest.approx(y.drop(found.X.index).mean())


def test_the_scores_of_classes_are_the_usual_ones():
    X, y = houses()
    y = y + 200 * X["noise"] > 500
    found = dn.evaluate(classifier := dn.PathNormClassifier(holdout=0.25, **QUICK), X[["area"]], y)
    truth, chance = y[found.X.index], classifier.predict_proba(found.X)[:, 1]
    score, wanted = found.scores["network"], (metrics.log_loss, metrics.roc_auc_score)
    assert [score.log_loss, score.auc] == pytest.approx([it(truth, chance) for it in wanted])
    assert score.accuracy == classifier.score(found.X, truth)
    assert found.scores["constant"].auc == 0.5


@pytest.mark.parametrize("levels", [3, 100])  # dense features, and sparse ones
def test_the_linear_baselines_are_as_good_as_fits_on_the_true_features(levels):
    rng, n = np.random.default_rng(0), 4000
    X = pd.DataFrame(
        {"x": rng.lognormal(size=n), "k": pd.Categorical(rng.integers(levels, size=n))}
    )
    truth = np.c_[X["x"], rng.normal(size=levels)[X["k"]]]
    y, rough = truth @ [0.5, 1] + rng.normal(size=n), {"lam": 0.01, "steps": 5, "holdout": 0.25}
    found = dn.evaluate(dn.PathNormRegressor(**rough), X, y)
    new = X.index.isin(found.X.index)
    best = LinearRegression().fit(truth[~new], y[~new]).predict(truth[new])
    assert found.scores["linear"].rmse ** 2 < 1.08 * metrics.mean_squared_error(y[new], best)
    y = np.digitize(y, [0, 2])
    found = dn.evaluate(dn.PathNormClassifier(**rough), X, y)
    best = LogisticRegression().fit(truth[~new], y[~new]).predict_proba(truth[new])
    assert found.scores["linear"].log_loss < 1.1 * metrics.log_loss(y[new], best)


@pytest.mark.parametrize(
    ("signal", "verdict"),
    [
        (lambda x: 0 * x, "not shown to predict better"),
        (lambda x: x, "about as well as a linear model"),
        (np.abs, "constant guess, and better than a linear model"),
    ],
)
def test_the_first_line_says_whether_the_model_is_of_use(signal, verdict):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(600, 2))
    y = 2 * signal(X[:, 0]) + rng.normal(size=600)
    found = dn.evaluate(dn.PathNormRegressor(holdout=0.3, **QUICK), X, y)
    assert verdict in found.document().verdict.splitlines()[0]


@pytest.mark.parametrize("seed", range(3))
def test_weights_do_not_make_noise_look_useful(seed):
    rng = np.random.default_rng(seed)
    model = dn.PathNormClassifier(holdout=0.2, class_weight="balanced", lam=1e-3, width=16)
    found = dn.evaluate(model, rng.normal(size=(1000, 5)), rng.random(1000) < 0.1)
    assert found.lead_over("constant") <= 0


def test_a_lucky_group_does_not_count_as_many_lucky_rows():
    X, y = houses(900)
    groups = np.arange(900) // 100
    y = y + 1000 * np.random.default_rng(0).normal(size=9)[groups]
    found = dn.evaluate(dn.PathNormRegressor(holdout=0.3, **QUICK), X, y, groups=groups)
    assert len(found.losses["network"]) == 3 and found.lead_over("constant") == 0


def test_another_library_s_estimator_is_sent_to_certify():
    with pytest.raises(dn.DagnormError, match=r"use dn\.certify"):
        dn.evaluate(LinearRegression(), *houses())
