"""Each loss against scikit-learn's metric and its own derivative, and in a whole fit."""

import numpy as np
import pandas as pd
import pytest
from sklearn import linear_model, metrics
from sklearn.utils import get_tags

import dagnorm as dn
from dagnorm.tabular.targets import TARGETS
from dagnorm.tabular.training.problem import loss_gradient

pytestmark = pytest.mark.filterwarnings("ignore:Some values lie outside", "ignore:The calibration")
FAST = {"lam": 0.01, "width": 8, "steps": 150, "n_jobs": 1}
POWERS = {"poisson": 1, "tweedie": 1.5, "gamma": 2}


def policies(rows, loss="poisson", seed=0):
    """Return the columns, labels that suit the loss, and their true means."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"age": rng.uniform(18, 80, rows), "town": rng.choice(["a", "b"], rows)})
    X["years"] = rng.uniform(0.1, 1, rows)
    means = X.years * np.exp(1.5 - 0.04 * X.age + 0.7 * (X.town == "a"))
    counts = rng.poisson(means)
    labels = {
        "poisson": counts,
        "tweedie": rng.gamma(2 * counts, 0.5),
        "gamma": rng.gamma(2, means / 2),
    }
    return X, pd.Series(labels[loss], name="claims"), means


@pytest.mark.parametrize("name", TARGETS)
def test_the_gradient_is_the_derivative_of_the_loss_and_the_constant_is_its_minimum(name):
    rng, loss = np.random.default_rng(0), TARGETS[name]().loss
    width = 3 if name == "softmax" else 1
    outputs, targets = rng.normal(size=(201, width)), rng.gamma(1, size=(201, 1))
    if TARGETS[name].kind == "classification":
        targets = np.eye(3)[rng.integers(3, size=201), :width]
    slopes = [
        (loss.losses(outputs + step, targets) - loss.losses(outputs - step, targets)) / 2e-6
        for step in 1e-6 * np.eye(width)
    ]
    found = loss_gradient(loss, outputs, targets)
    np.testing.assert_allclose(found, np.transpose(slopes), rtol=1e-4, atol=1e-5)
    weights = rng.random(201)
    best = np.tile(loss.constant(targets, weights), (201, 1))
    risks = [
        loss.losses(best + move * np.eye(width)[0], targets) @ weights for move in (0, 0.01, -0.01)
    ]
    assert 0 < risks[0] < min(risks[1:])


@pytest.mark.parametrize("loss", POWERS)
def test_a_log_link_finds_the_means_and_keeps_the_total(loss, tmp_path):
    (X, y, _), (X_new, y_new, means) = policies(4000, loss), policies(10_000, loss, seed=1)
    weights = 1 + np.arange(4000) % 2
    model = dn.PathNormRegressor(loss=loss, exposure="years", **FAST).fit(X, y, weights)
    assert model.predict(X) @ weights == pytest.approx(y @ weights, rel=1e-9)
    model.calibrate(*policies(3000, loss, seed=2)[:2]).save(tmp_path / "m")
    model = dn.load(tmp_path / "m")
    predicted = model.predict(X_new)
    assert predicted.min() > 0 and np.abs(np.log(predicted / means)).mean() < 0.1
    np.testing.assert_allclose(model.predict(X_new.assign(years=X_new.years / 2)), predicted / 2)
    np.testing.assert_allclose(model.explain(X_new).sum(axis=1), predicted)
    older = np.log(model.predict(X_new.assign(age=X_new.age + 1)) / predicted)
    assert 0.02 < np.abs(older).max() <= model.lipschitz_bounds_[0]
    assert model.feature_importances_[2] == 0

    low, high = model.predict_interval(X_new, 0.9).T
    covered = (low <= y_new) & (y_new <= high)
    most = 0.97 if loss == "poisson" else 0.92  # whole ends cover more than was asked
    assert low.min() >= 0 and 0.88 < covered.mean() < most
    assert np.mean(high - predicted) > 1.2 * np.mean(predicted - low)
    assert covered.groupby(pd.qcut(means, 4), observed=True).mean().min() > 0.8


@pytest.mark.parametrize("loss", POWERS)
def test_the_report_scores_the_deviance_beside_a_glm(loss):
    X, y, _ = policies(3000, loss)
    model = dn.PathNormRegressor(loss=loss, exposure="years", holdout=0.3, **FAST)
    found, power = dn.evaluate(model, X, y), POWERS[loss]
    new, x = X.index.isin(found.X.index), np.c_[X.age / 20, X.town == "a"]
    glm = linear_model.TweedieRegressor(power=power, alpha=1e-4)
    glm.fit(x[~new], (y / X.years)[~new], X.years[~new])
    wanted = {
        "network": model.predict(found.X),
        "linear": glm.predict(x[new]) * X.years[new],
        "constant": X.years[new] * y[~new].sum() / X.years[~new].sum(),
    }
    for name, predictions in wanted.items():
        deviance = metrics.mean_tweedie_deviance(y[new], predictions, power=power)
        assert found.scores[name].deviance == pytest.approx(
            deviance, rel=1e-9 + 0.01 * (name == "linear")
        )
    ratio = wanted["network"].sum() / y[new].sum()
    assert found.to_json()["scores"]["network"]["predicted_over_actual"] == pytest.approx(ratio)
    assert f"{ratio:.1%}" in str(found) and "deviance" in str(found)


@pytest.mark.parametrize("quantile", [0.1, 0.9])
def test_the_quantile_loss_finds_the_quantile(quantile):
    X, y, means = policies(5000, "gamma")
    model = dn.PathNormRegressor(loss="quantile", quantile=quantile, holdout=0.3, **FAST)
    found = dn.evaluate(model, X, y)
    rows, score = found.X.index, found.scores["network"]
    X_new, y_new, _ = policies(20_000, "gamma", seed=1)
    assert np.mean(y_new <= model.predict(X_new)) == pytest.approx(quantile, abs=0.02)
    assert score.share_below == np.mean(y[rows] <= model.predict(found.X))
    pinball = metrics.mean_pinball_loss(y[rows], model.predict(found.X), alpha=quantile)
    best = metrics.mean_pinball_loss(
        y[rows], (means * np.quantile(y / means, quantile))[rows], alpha=quantile
    )
    assert score.pinball_loss == pytest.approx(pinball) and pinball < 1.05 * best
    assert max(pinball, found.scores["linear"].pinball_loss) < found.scores["constant"].pinball_loss


def test_under_the_squared_error_intervals_for_counts_start_at_zero():
    (X, y, _), (X_new, y_new, _) = policies(4000), policies(10_000, seed=1)
    model = dn.PathNormRegressor(holdout=0.3, **FAST).fit(X, y)
    low, high = model.predict_interval(X_new, 0.9).T
    assert low.min() == 0 and (low <= y_new)[y_new == 0].mean() > 0.97
    assert np.mean((low <= y_new) & (y_new <= high)) == pytest.approx(0.9, abs=0.025)


@pytest.mark.parametrize("loss", [*POWERS, None])
def test_the_default_fit_points_to_the_loss_that_suits_the_labels(loss):
    X, y, _ = policies(500, loss or "poisson")
    y = y if loss else X.age.round()
    advice = dn.evaluate(dn.PathNormRegressor(lam=0.01, width=2, steps=5), X, y).advice
    assert f"loss='{loss}'" in advice if loss else not advice


@pytest.mark.parametrize(
    ("options", "change", "cause"),
    [
        ({"loss": "poisson"}, {"claims": -1}, "at least 0, and row 107 has -1"),
        ({"loss": "gamma"}, {"claims": 0}, "above 0, and row 107 has 0.*tweedie"),
        ({"loss": "gamma", "exposure": "years"}, {"years": 0}, "'years' must be above 0.*row 107"),
        ({"loss": "gamma", "exposure": "years"}, {"years": np.nan}, "row 107 has none"),
        ({"loss": "gamma", "exposure": "year"}, {}, "Did you mean 'years'"),
        ({"exposure": "years"}, {}, "needs a loss with a log link"),
        ({"loss": "poison"}, {}, "Did you mean 'poisson'"),
        ({"loss": "tweedie", "power": 0.5}, {}, "from 1"),
        ({"loss": "quantile", "quantile": 90}, {}, "between 0 and 1"),
        ({"loss": "gamma", "select": "certificate"}, {}, "holdout"),
    ],
)
def test_bad_input_names_the_row_or_the_remedy(options, change, cause):
    X, y, _ = policies(30, "gamma")
    rows = X.assign(claims=y).set_axis(range(100, 130))
    for column, value in change.items():
        rows.loc[107, column] = value
    with pytest.raises(dn.DagnormError, match=cause):
        dn.PathNormRegressor(**options).fit(rows[X.columns], rows.claims)


def test_a_threshold_moves_the_predictions_the_scores_and_the_certificate(tmp_path):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(6000, 2))
    y = np.where(rng.random(6000) < 1 / (1 + np.exp(4 - 2 * X[:, 0])), "default", "paid")
    found = dn.evaluate(model := dn.PathNormClassifier(threshold=0.05, holdout=0.4, **FAST), X, y)
    model.save(tmp_path / "m")
    flagged = dn.load(tmp_path / "m").predict(found.X) == "default"
    assert (flagged == (model.predict_proba(found.X)[:, 0] > 0.05)).all()
    actual, score = y[found.X.index] == "default", found.scores["network"]
    assert score.recall == metrics.recall_score(actual, flagged) > model.certificate_.recall > 0.65
    assert score.precision == metrics.precision_score(actual, flagged)
    assert "AUC" in str(found).split("\n\n")[1] and "no better" not in str(found)
    with pytest.raises(dn.DagnormError, match="two classes"):
        dn.PathNormClassifier(threshold=0.1).fit(X[:30], np.arange(30) % 3)


def test_a_file_holds_the_arguments_that_are_in_effect(tmp_path):
    X, y, _ = policies(600)
    model = dn.PathNormClassifier(**FAST).fit(X[:300], y[:300] > 1)
    model.set_params(threshold=0.05, base=2, monotonic_cst={"age": 1})
    with pytest.warns(UserWarning, match="threshold is not in use"):
        model.save(tmp_path / "m")
    loaded = dn.load(tmp_path / "m")
    assert (loaded.threshold, loaded.base, loaded.monotonic_cst) == (None, 3, None)
    loaded.set_params(threshold=0.05).calibrate(X[300:], y[300:] > 1).save(tmp_path / "m")
    loaded = dn.load(tmp_path / "m")
    assert loaded.threshold == 0.05
    assert (loaded.predict(X) == (loaded.predict_proba(X)[:, 1] > 0.05)).all()


@pytest.mark.parametrize("classes", [(0, 1), (0.5, 1.5), (1, "other")])
def test_score_takes_any_labels_that_fit_takes(classes):
    X, y, _ = policies(200)
    labels = pd.Series([classes[int(count > 0)] for count in y], dtype=object)
    model = dn.PathNormClassifier(**FAST).fit(X, labels)
    right = model.predict(X) == labels
    assert model.score(X, labels, X.years) == pytest.approx(np.average(right, weights=X.years))


@pytest.mark.parametrize("loss", [*POWERS, "quantile", "squared_error"])
def test_only_a_log_link_tells_scikit_learn_that_labels_are_positive(loss):
    assert get_tags(dn.PathNormRegressor(loss=loss)).target_tags.positive_only == (loss in POWERS)
