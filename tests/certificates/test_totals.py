"""Actual over predicted: its margin, and how often a right total is called wrong."""

import math

import numpy as np
import pytest
from scipy import stats

from dagnorm.certificates.totals import EarlierLabels, amount_totals, class_total


def test_a_class_has_the_exact_binomial_margin():
    total = class_total("default", np.arange(500) < 40, np.full(500, 0.04), 0.05)
    exact = stats.binomtest(40, 500).proportion_ci(0.95)
    assert (total.actual, total.ratio, total.outcome) == (40, pytest.approx(2), "broken")
    assert total.ratio_margin == pytest.approx((exact.low / 0.04, exact.high / 0.04))
    assert total.p_value == pytest.approx(stats.binom.sf(39, 500, 0.05))


def test_counts_have_about_the_poisson_margin():
    y = np.random.default_rng(0).poisson(0.02, 10_000).astype(float)
    (total,) = amount_totals(y, np.full(10_000, 0.02), 0.05)
    exact = stats.chi2.ppf([0.025, 0.975], [2 * y.sum(), 2 * y.sum() + 2]) / 2
    assert total.margin == pytest.approx(exact, rel=0.02)


@pytest.mark.parametrize("scale", [1, 1e-200, 1e200])
def test_labels_of_both_signs_get_students_margin_and_no_ratio(scale):
    rng = np.random.default_rng(0)
    predictions = rng.normal(size=50)
    y = predictions + rng.normal(size=50)
    (total,) = amount_totals(scale * y, scale * predictions, 0.05)
    mean_error = np.array(stats.ttest_1samp(y - predictions, 0).confidence_interval())
    assert total.ratio is None and total.outcome is None
    assert np.array(total.margin) / scale == pytest.approx(predictions.sum() + 50 * mean_error)


def test_no_claims_fail_only_if_their_size_is_known():
    y, predictions = np.zeros(2000), np.full(2000, 0.05)
    assert amount_totals(y, predictions, 0.05)[0].margin[1] == math.inf
    assert amount_totals(y, predictions, 0.05, EarlierLabels(3, 5000))[0].outcome == "broken"
    assert amount_totals(y, predictions, 0.05, EarlierLabels(90, 5000))[0].outcome != "broken"


def test_one_large_claim_is_no_failure():
    y = np.append(np.ones(999), 5000)
    assert amount_totals(y, np.ones(1000), 0.05)[0].outcome == "within chance"


@pytest.mark.parametrize("ratio", [0.75, 1.25])
def test_long_tailed_costs_a_quarter_off_seldom_fail(ratio):
    rng, failures = np.random.default_rng(0), 0

    def costs(rows, rate):
        return (rng.random(rows) < rate) * rng.lognormal(-(1.5**2) / 2, 1.5, rows)

    for _ in range(200):
        earlier = EarlierLabels(costs(4000, 0.05).max(), 4000)
        (total,) = amount_totals(costs(1000, 0.05 * ratio), np.full(1000, 0.05), 0.05, earlier)
        failures += total.outcome == "broken"
    assert failures <= stats.binom.ppf(0.99, 200, 0.025)
