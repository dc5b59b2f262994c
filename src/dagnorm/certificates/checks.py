"""Testing whether an earlier certificate held on new rows.

Each claim gets a one-sided test. The level δ is split among them, so claims that are all true are
called broken with probability at most δ.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from dagnorm.arrays import Floats, Mask
from dagnorm.bounds.means import divergence
from dagnorm.bounds.rounding import text_above, text_below
from dagnorm.certificates.certificate import Certificate
from dagnorm.certificates.display import as_number, as_percent
from dagnorm.certificates.records import QUANTILE, Check
from dagnorm.wording import shown

_Test = tuple[str, str, bool, float]
"""A claim, the figure on the new rows, whether that figure meets the claim, and the p-value."""


@dataclass(frozen=True)
class Coverage:
    """Which new rows lay in their interval or set, at a ``share`` calibrated on ``rows`` rows."""

    covered: Mask
    unbounded: int
    share: float
    rows: int


def with_checks(
    new: Certificate, saved: Certificate, errors: Floats | None, coverage: Coverage | None
) -> Certificate:
    """Return the ``new`` certificate, with a check of each claim of the ``saved`` one.

    ``errors`` are a regressor's absolute errors on the new rows.
    """
    tests = [*_saved_claims(new, saved, errors)] if saved.guaranteed else []
    if coverage is not None:
        tests.append(_coverage_test(coverage, "intervals" if errors is not None else "sets"))
    checks = [
        Check(claim, figure, "held" if met else _shortfall(p * len(tests), new.delta), p)
        for claim, figure, met, p in tests
    ]
    return replace(new, checks=tuple(checks))


def _shortfall(p_value: float, delta: float) -> str:
    return "broken" if p_value <= delta else "within chance"


def _saved_claims(new: Certificate, saved: Certificate, errors: Floats | None) -> Iterator[_Test]:
    if errors is not None and saved.error_quantile is not None:
        claim = f"9 in 10 predictions are within {as_number(saved.error_quantile, text_above)}"
        yield _share_test(claim, int((errors <= saved.error_quantile).sum()), new.n, QUANTILE)
    if new.y_range is not None and new.y_range == saved.y_range:
        width = new.y_range[1] - new.y_range[0]
        for name, bound, found, power in (
            ("mean absolute error", saved.mae, new.empirical_mae, 1),
            ("RMSE", saved.rmse if saved.best else None, new.empirical_rmse, 2),
        ):
            if bound is not None and found is not None and bound < width:
                claim = f"the clipped {name} is at most {as_number(bound, text_above)}"
                p = _chernoff((found / width) ** power, (bound / width) ** power, new.n)
                yield claim, as_number(found), found <= bound, p
    if new.task == "classification" and saved.best:
        claim = f"at most {as_percent(saved.risk, text_above)} of predictions are wrong"
        right = new.n - round(new.empirical_risk * new.n)
        _, _, met, p = _share_test(claim, right, new.n, 1 - saved.risk)
        yield claim, as_percent(new.empirical_risk), met, p
    rare = new.rare_class
    if rare is None or saved.rare_class is None or saved.rare_class.name != rare.name:
        return
    for name, least, rows in (
        ("recall", saved.recall, rare.rows),
        ("precision", saved.precision, rare.flagged),
    ):
        if least and rows:
            claim = f"the {name} of {shown(rare.name)} is at least {as_percent(least, text_below)}"
            yield _share_test(claim, rare.found, rows, least)
    if saved.auc and rare.auc is not None:
        p = _chernoff(1 - rare.auc, 1 - saved.auc, min(rare.rows, new.n - rare.rows))
        claim = f"the AUC is at least {as_number(saved.auc, text_below)}"
        yield claim, as_number(rare.auc), rare.auc >= saved.auc, p


def _share_test(claim: str, successes: int, n: int, least: float) -> _Test:
    """The exact binomial test that a rate of success is ``least`` or more."""
    from scipy.special import bdtr

    p = float(bdtr(successes, n, least))
    return claim, as_percent(successes / n), successes / n >= least, p


def _chernoff(mean: float, most: float, n: int) -> float:
    """Bound the probability of this mean of n values in [0, 1], if the true one is ``most``."""
    return math.exp(-n * divergence(min(mean, 1), most)) if mean > most else 1.0


def _coverage_test(coverage: Coverage, what: str) -> _Test:
    """The true coverage varies with the calibration rows, so the count is beta-binomial."""
    from scipy.stats import betabinom

    covered, n = int(coverage.covered.sum()), len(coverage.covered)
    rank = coverage.share * (coverage.rows + 1)
    p = float(betabinom.cdf(covered, n, rank, coverage.rows + 1 - rank))
    claim = f"the {what} cover {as_percent(coverage.share)} of the labels"
    unbounded = f", with {coverage.unbounded:,} unbounded" * bool(coverage.unbounded)
    return claim, as_percent(covered / n) + unbounded, covered / n >= coverage.share, p
