"""Testing whether an earlier certificate held on new rows.

Each claim gets a one-sided test. Half of δ is split among the saved claims. The totals take the
other half, since their margins hold together at δ and a total fails at one end of its margin. So
claims that are all true are called broken with probability at most δ.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from dagnorm._common.arrays import Floats, Mask
from dagnorm._common.wording import quote_text
from dagnorm.bounds.bets import LOG_WEIGHTS, RATES
from dagnorm.bounds.means import divergence
from dagnorm.bounds.rounding import text_above, text_below
from dagnorm.certificates.certificate import Certificate
from dagnorm.certificates.display import as_number, as_percent
from dagnorm.certificates.monitoring import ratio_text
from dagnorm.certificates.records import QUANTILE, TOTAL_CLAIM, Check, Outcome, Total, worst_total


class _Test(NamedTuple):
    """A claim, the figure on the new rows, and whether that figure meets the claim."""

    claim: str
    measured: str
    met: bool
    p_value: float


@dataclass(frozen=True)
class Coverage:
    """Which new rows lay in their interval or set, at a ``share`` calibrated on ``rows`` rows.

    ``unbounded`` counts the rows that were left out, as their interval or set holds every label.
    """

    covered: Mask
    unbounded: int
    share: float
    rows: int


def with_checks(
    new: Certificate, saved: Certificate, pairs: Floats | None, coverage: Coverage | None
) -> Certificate:
    """Return the ``new`` certificate, with a check of each claim of the ``saved`` one.

    The totals of ``new`` and of its segments are checked too.
    For a regressor, the two rows of ``pairs`` are its new predictions and their labels.
    """
    tests = [*(_class_tests(new, saved) if pairs is None else _value_tests(saved, pairs))]
    if coverage is not None:
        tests.append(_coverage_test(coverage, "sets" if pairs is None else "intervals"))
    level = new.delta / 2 / len(tests) if tests else 0.0
    checks = [Check(it.claim, it.measured, _outcome(it, level), it.p_value) for it in tests]
    checks += _total_checks(TOTAL_CLAIM, new.totals)
    in_segments = [total for part in new.segments.values() for total in part.totals]
    checks += _total_checks(f"{TOTAL_CLAIM} in each segment", in_segments)
    segments = {
        level: replace(part, checks=tuple(_total_checks(TOTAL_CLAIM, part.totals)))
        for level, part in new.segments.items()
    }
    return replace(new, checks=tuple(checks), segments=segments)


def _total_checks(claim: str, totals: Sequence[Total]) -> Iterator[Check]:
    """Yield one check for all the totals that can be tested, with the figure of the worst."""
    for outcome in "broken", "within chance", "held":
        worst = worst_total([total for total in totals if total.outcome == outcome])
        if worst is not None and worst.p_value is not None:
            yield Check(claim, ratio_text(worst), outcome, worst.p_value)
            return


def _outcome(test: _Test, level: float) -> Outcome:
    if test.met:
        return "held"
    return "broken" if test.p_value <= level else "within chance"


def _value_tests(saved: Certificate, pairs: Floats) -> Iterator[_Test]:
    if saved.error_quantile is not None and not saved.quantile_says_nothing:
        claim = f"9 in 10 predictions are within {as_number(saved.error_quantile, text_above)}"
        within = np.abs(pairs[0] - pairs[1]) <= saved.error_quantile
        yield _share_test(claim, int(within.sum()), len(within), QUANTILE)
    if saved.y_range is None:
        return
    errors = np.ptp(pairs.clip(*saved.y_range), axis=0)
    means = ("mean absolute error", saved.mae, 1), ("RMSE", saved.rmse if saved.best else None, 2)
    for name, bound, power in means:
        if bound:
            claim = f"the clipped {name} is at most {as_number(bound, text_above)}"
            ratios = (errors / bound) ** power
            found = bound * float(ratios.mean()) ** (1 / power)
            yield _Test(claim, as_number(found), bool(ratios.mean() <= 1), _mean_test(ratios))


def _class_tests(new: Certificate, saved: Certificate) -> Iterator[_Test]:
    if saved.best:
        claim = f"at most {as_percent(saved.risk, text_above)} of predictions are wrong"
        right = new.n - round(new.empirical_risk * new.n)
        test = _share_test(claim, right, new.n, 1 - saved.risk)
        yield test._replace(measured=as_percent(new.empirical_risk))
    rare = new.rare_class
    if rare is None or saved.rare_class is None or saved.rare_class.name != rare.name:
        return
    for name, least, rows in (
        ("recall", saved.recall, rare.rows),
        ("precision", saved.precision, rare.flagged),
    ):
        if least and rows:
            claim = (
                f"the {name} of {quote_text(rare.name)} is at least {as_percent(least, text_below)}"
            )
            yield _share_test(claim, rare.found, rows, least)
    if saved.auc is not None and saved.auc > 0.5 and rare.auc is not None:
        pairs = min(rare.rows, new.n - rare.rows)
        p = math.exp(-pairs * divergence(min(rare.auc, saved.auc), saved.auc))  # Chernoff's bound
        claim = f"the AUC is at least {as_number(saved.auc, text_below)}"
        yield _Test(claim, as_number(rare.auc), rare.auc >= saved.auc, p)


def _share_test(claim: str, successes: int, n: int, least: float) -> _Test:
    """The exact binomial test that a rate of success is ``least`` or more."""
    from scipy.special import bdtr

    p = float(bdtr(successes, n, least))
    return _Test(claim, as_percent(successes / n), successes / n >= least, p)


def _mean_test(values: Floats) -> float:
    """Return a p-value for the claim that values which are never negative have a mean of 1 or less.

    Bets that the mean is larger do not gain on average if the claim is true. By Markov's
    inequality, they multiply their stake by ``1/p`` with probability at most p.
    """
    gains = [np.log1p(rate * (values - 1)).sum() for rate in RATES]
    return math.exp(min(-np.logaddexp.reduce(LOG_WEIGHTS + gains), 0))


def _coverage_test(coverage: Coverage, what: str) -> _Test:
    """The true coverage varies with the calibration rows, so the count is beta-binomial."""
    from scipy.stats import betabinom

    covered, n = int(coverage.covered.sum()), len(coverage.covered)
    rank = coverage.share * (coverage.rows + 1)
    p = float(betabinom.cdf(covered, n, rank, coverage.rows + 1 - rank))
    claim = f"the {what} cover {as_percent(coverage.share)} of the labels"
    measured = as_percent(covered / n)
    if coverage.unbounded:
        measured += f", leaving out {coverage.unbounded:,} unbounded"
    return _Test(claim, measured, covered / n >= coverage.share, p)
