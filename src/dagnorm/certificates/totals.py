"""Actual over predicted: the labels' total beside the predictions', with a margin of error.

The margin is a confidence interval for the total that such rows have on average. For a class it is
Clopper and Pearson's, which is exact or wider. No interval for a sum of unbounded amounts is exact,
so theirs is the gamma interval of Fay and Feuer (1997), which allows for a long upper tail.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np

from dagnorm._common.arrays import Floats, Mask
from dagnorm.certificates.records import HIGHEST_RATIO, LOWEST_RATIO, Total

_ONE_SIGN = 0.9  # A ratio is given if the predictions' sum is this share of the sum of their sizes.
_FEW_AMOUNTS = 10  # Fewer labels above 0 do not show how large the next one may be.
_SMALL_COUNT = 20
_TINY = 1e-12  # stands for 0 where a distribution needs a positive parameter


class _Distribution(Protocol):
    """A frozen SciPy distribution, whose quantiles give one end of the margin."""

    def ppf(self, share: float) -> float: ...
    def isf(self, share: float) -> float: ...
    def cdf(self, value: float) -> float: ...
    def sf(self, value: float) -> float: ...


class EarlierLabels(NamedTuple):
    """The ``largest`` label among ``rows`` or more earlier rows, which shows how long a tail is."""

    largest: float
    rows: int


def are_rare_events(y: Floats, power: float | None) -> bool:
    """Whether labels are small counts or mostly 0, so that only their totals judge a model.

    ``power`` is the Tweedie power of a loss with a log link, and None for any other loss.
    """
    if power is None:
        return False
    are_small_counts = power == 1 and y.max() < _SMALL_COUNT
    return bool(are_small_counts or np.median(y) == 0)


def class_total(name: str, has_class: Mask, probabilities: Floats, delta: float | None) -> Total:
    """Compare the rows of a class with the sum of its probabilities.

    The margin misses with probability ``delta``. With None there is no margin.
    """
    from scipy.stats import beta

    n, count, predicted = len(has_class), int(has_class.sum()), float(probabilities.sum())
    total = Total(name, count, predicted, count / predicted if predicted > _TINY else None)
    if delta is None:
        return total
    lower = beta(max(count, _TINY), n - count + 1, scale=n)
    upper = beta(count + 1, max(n - count, _TINY), scale=n)
    return _with_margin(total, lower, upper, 1.0, delta)


def amount_totals(
    y: Floats, predictions: Floats, delta: float | None, earlier: EarlierLabels | None = None
) -> tuple[Total, ...]:
    """Return the one total of these amounts, or none if it overflows.

    ``delta`` is as for `class_total`.
    """
    with np.errstate(over="ignore"):
        size = float(np.abs(predictions).sum())
        if not math.isfinite(size + np.abs(y).sum()):
            return ()
    actual, predicted = float(y.sum()), float(predictions.sum())
    ratio = actual / predicted if predicted > _ONE_SIGN * size else None
    total = Total(None, actual, predicted, ratio)
    if delta is None or len(y) < 2:
        return (total,)

    # Count in a unit in which no square overflows.
    unit = max(float(np.abs([y, predictions]).max()), earlier.largest if earlier else 0) or 1.0
    errors = y / unit - predictions / unit * (1.0 if ratio is None else ratio)
    errors -= errors.mean()
    if ratio is None or y.min() < 0:
        ends = _student_ends(actual / unit, errors)
        return (_with_margin(total, *ends, unit, delta),)

    # The upper end allows for one more error as large as the largest, which chance may have missed.
    missed = float(np.abs(errors).max())
    has_few = np.count_nonzero(y) < _FEW_AMOUNTS
    if earlier is not None:
        # An amount that comes with probability q adds the variance of a sure one √q times as large.
        chance = 1.0 if has_few else min(len(y) / earlier.rows, 1.0)
        missed = max(missed, (earlier.largest - actual / len(y)) / unit * math.sqrt(chance))
    total = _with_margin(total, *_gamma_ends(actual / unit, errors, missed, delta), unit, delta)
    if has_few and earlier is None and total.margin is not None:
        total = replace(total, margin=(total.margin[0], math.inf))
    return (total,)


def _student_ends(actual: float, errors: Floats) -> tuple[_Distribution, _Distribution]:
    from scipy.stats import t

    deviation = math.sqrt(len(errors)) * float(errors.std(ddof=1))
    both = t(len(errors) - 1, loc=actual, scale=max(deviation, _TINY))
    return both, both


def _gamma_ends(
    actual: float, errors: Floats, missed: float, delta: float
) -> tuple[_Distribution, _Distribution]:
    from scipy.special import ndtri, stdtrit
    from scipy.stats import gamma

    def with_moments(mean: float, variance: float) -> _Distribution:
        mean = max(mean, _TINY)
        variance = max(variance, _TINY * mean**2)
        return gamma(mean**2 / variance, scale=variance / mean)

    # The variance is itself an estimate, so widen it as Student's t widens the normal distribution.
    widening = stdtrit(len(errors) - 1, delta / 2) / ndtri(delta / 2)
    variance = len(errors) * float(errors.var(ddof=1)) * widening**2
    return with_moments(actual, variance), with_moments(actual + missed, variance + missed**2)


def _with_margin(
    total: Total, lower: _Distribution, upper: _Distribution, unit: float, delta: float
) -> Total:
    """Add the margin and the p-value. The distributions count in multiples of ``unit``."""
    low, high = unit * float(lower.ppf(delta / 2)), unit * float(upper.isf(delta / 2))
    predicted = total.predicted / unit
    p_value = min(lower.cdf(HIGHEST_RATIO * predicted), upper.sf(LOWEST_RATIO * predicted))
    margin = min(low, total.actual), max(high, total.actual)
    return replace(total, margin=margin, p_value=None if total.ratio is None else float(p_value))


def margin_deltas(delta: float, segments: int) -> tuple[float, float]:
    """Split δ between the margins of all rows and of each segment, so that they hold together."""
    return (delta / 2, delta / 2 / segments) if segments else (delta, 0.0)
