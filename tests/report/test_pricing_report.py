"""The report on counts, costs and rare events."""

import re

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss
from table_cases import QUICK

import dagnorm as dn
from dagnorm.report import accuracy, expected

pytestmark = pytest.mark.filterwarnings("ignore::dagnorm.DagnormWarning")


def first_line(report):
    return report.document().verdict.removeprefix(report.outlier).strip().splitlines()[0]


@pytest.fixture(scope="module")
def counts():
    """The rate is 0.1 exp(2 x), and twice that in town. The exposure varies far more than it."""
    rng, n = np.random.default_rng(0), 8000
    X = pd.DataFrame({"x": rng.random(n), "area": rng.choice(["town", "land"], n)})
    X["years"] = rng.lognormal(-0.5, 1, n)
    y = rng.poisson(X["years"] * 0.1 * np.exp(2 * X["x"]) * np.where(X["area"] == "town", 2, 1))
    model = dn.PathNormRegressor(
        loss="poisson", exposure="years", holdout=0.4, monotonic_cst={"x": 1}, **QUICK
    )
    return dn.evaluate(model, X, pd.Series(y, name="claims"))


def costs(large_at):
    """Report on costs that grow with x, where the held-out row nearest ``large_at`` is huge."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"x": rng.random(1500)})
    y = rng.gamma(2, 100 * np.exp(3 * X["x"]))
    model = dn.PathNormRegressor(loss="gamma", holdout=0.3, **QUICK)
    held = dn.evaluate(model, X, y).X
    y[(held["x"] - large_at).abs().idxmin()] = 2e6
    return dn.evaluate(model, X, y)


def test_the_lift_takes_no_credit_for_the_exposure(counts):
    # The best tenth is the town's top fifth of x, which is 2/3 of the rate times this integral.
    truth = 2 / 3 * (np.exp(2) - np.exp(1.6)) / (np.exp(2) - 1)
    claimed = re.search(r"exposure that it ranks highest holds (\d+)%", first_line(counts))
    assert int(claimed[1]) / 100 == pytest.approx(truth, abs=0.04)


def test_the_ratio_of_the_totals_has_about_a_poisson_margin(counts):
    found = re.search(r"margin of error from (\d+)% to (\d+)%", counts.document().verdict)
    assert int(found[2]) - int(found[1]) == pytest.approx(400 / counts.y.sum() ** 0.5, abs=2)


def test_the_deciles_are_rates_on_equal_exposure(counts):
    bars = [bar.get_height() for bar in expected.deciles(counts).axes[0].patches]
    assert np.mean(bars) == pytest.approx(counts.y.sum() / counts.X["years"].sum(), rel=0.01)
    assert bars[0] == pytest.approx(0.12, abs=0.05) and bars[-1] == pytest.approx(1.22, abs=0.2)


def test_each_level_shows_its_actual_and_expected_rate(counts):
    rows = counts.X.assign(actual=counts.y, expected=counts.estimator.predict(counts.X))
    totals = rows.groupby("area", observed=True).sum()
    (panel,) = expected.by_level(counts, "area").axes
    totals = totals.loc[[label.get_text() for label in panel.get_yticklabels()]]
    bars = [bar.get_width() for bar in panel.containers[0]]
    np.testing.assert_allclose(bars, totals["actual"] / totals["years"])
    np.testing.assert_allclose(panel.lines[0].get_xdata(), totals["expected"] / totals["years"])


def test_effects_are_factors_on_the_rate_and_the_exposure_is_none(counts):
    number, category = dn.plots.effects(counts.estimator, counts.X).axes
    x, factors = number.lines[-1].get_data()
    assert np.polyfit(x, np.log(factors), 1)[0] == pytest.approx(2, abs=0.3)
    land, town = (bar.get_x() + bar.get_width() for bar in category.patches)
    assert town / land == pytest.approx(2, abs=0.3)
    assert "reads 2 of 2 columns, and multiplies the rate by 'years'" in str(counts)


def test_a_monotone_column_is_drawn_monotone_beside_one_that_opposes_it():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"x": rng.random(1000)})
    X["other"] = np.sin(9 * X["x"]) + rng.normal(0, 0.3, 1000)
    y = X["x"] * np.exp(X["other"]) + rng.normal(0, 0.1, 1000)
    model = dn.PathNormRegressor(monotonic_cst={"x": 1}, **QUICK).fit(X, y)
    curve = dn.plots.effects(model, X, "x").axes[0].lines[-1].get_ydata()
    assert np.diff(curve).min() >= -1e-9 and np.ptp(curve) > 0.5


def test_what_says_nothing_about_counts_is_left_out(counts, tmp_path):
    counts.save(tmp_path / "page.html")
    shown, folded = (tmp_path / "page.html").read_text().split("<details>")
    assert "Actual by area" in shown and "Predicted against actual" not in shown
    assert "9 in 10" not in shown + folded + str(counts)
    assert "Not drawn" not in shown + folded


def test_a_certificate_for_counts_keeps_its_quantile_out_of_print(counts, tmp_path):
    assert np.mean(counts.y == 0) < 0.85  # so it is not just that 9 in 10 labels are equal
    counts.estimator.save(tmp_path / "counts.dagnorm")
    model = dn.load(tmp_path / "counts.dagnorm")
    for certificate in model.certificate_, model.certify(counts.X, counts.y, by="area"):
        assert certificate.error_quantile > 0 and "9 in 10" not in str(certificate)


def test_a_large_claim_that_the_model_saw_coming_turns_and_flattens_nothing():
    report = costs(large_at=0.95)
    assert "clearly better than a constant" in first_line(report)
    assert expected.deciles(report).axes[0].get_ylim()[1] < 8000  # the top tenth's mean is 3,500
    assert accuracy.predicted_against_actual(report).axes[0].get_xscale() == "log"


def test_a_large_claim_that_decides_the_scores_is_named_as_the_cause():
    report = costs(large_at=0.05)
    assert report.scores["network"].deviance > report.scores["constant"].deviance
    assert re.search("a few rows .* decide the scores.* other rows .* better", first_line(report))


def test_under_class_weights_the_constant_is_the_base_rate():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"x": rng.normal(size=3000)})
    y = pd.Series(rng.random(3000) < 1 / (1 + np.exp(4 - 1.5 * X["x"])))
    model = dn.PathNormClassifier(holdout=0.3, class_weight="balanced", **QUICK)
    report = dn.evaluate(model, X, y)
    base_rate = np.full(len(report.y), y.drop(report.X.index).mean())
    assert report.scores["constant"].log_loss == pytest.approx(log_loss(report.y, base_rate))
    assert re.search("better than chance.*log loss is worse than a constant's", first_line(report))


def test_a_flawless_classifier_is_not_called_worse_than_another():
    rng = np.random.default_rng(0)
    lost = rng.random(1500) < 0.33
    X = pd.DataFrame({"status": np.where(lost, "closed", "open"), "x": rng.normal(size=1500)})
    report = dn.evaluate(dn.PathNormClassifier(holdout=0.2, **QUICK), X, lost)
    assert "about as well as a linear model" in first_line(report)


def test_the_loss_that_a_weighted_verdict_goes_by_is_shown():
    rng = np.random.default_rng(0)
    X, weights = pd.DataFrame({"x": rng.random(600)}), rng.uniform(0, 1, 600) ** 4
    y = X["x"] + rng.normal(0, 0.3, 600)
    report = dn.evaluate(dn.PathNormRegressor(holdout=0.3, **QUICK), X, y, weights)
    ours, constant = (
        (report.predictions[name][:, 0] - report.y) ** 2 @ weights[report.X.index]
        for name in ("network", "constant")
    )
    assert re.search(rf"this model .* {ours / constant:.1%}", str(report))


@pytest.mark.parametrize("case", ["one claim", "an array", "groups", "no hold-out"])
def test_an_awkward_table_of_counts_still_gets_its_whole_page(case, tmp_path):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"x": rng.random(80), "years": rng.uniform(0.1, 1, 80)})
    y, groups = rng.poisson(5 * X["x"] * X["years"]), None
    model = dn.PathNormRegressor(loss="poisson", exposure="years", holdout=0.1, **QUICK)
    if case == "one claim":
        y, model = np.eye(80)[0], model.set_params(holdout=0.02)
    elif case == "an array":
        X, model = X.to_numpy(), model.set_params(exposure=1)
    elif case == "groups":
        groups = np.arange(80) // 4
    else:
        X["sold"] = pd.Timestamp("2020") + pd.to_timedelta(X.pop("x").where(y < 4) * 99, "D")
        model.set_params(holdout=0)
    dn.evaluate(model, X, y, groups=groups).save(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "Actual against expected" in page and "Not drawn" not in page
    assert ("19 bars in 20" in page) == (case in ("one claim", "an array"))
