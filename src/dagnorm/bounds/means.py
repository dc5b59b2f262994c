"""Bounds on the mean of a loss in [0, 1], from its sample mean q. They need no norm.

The paper's loss lies in [0, 1/2]: pass twice its mean, and halve the result. Rates and
quantiles have exact bounds, from the binomial distribution.
"""

import math
from bisect import bisect_left

from dagnorm.bounds.arguments import check_delta, count, fraction, size
from dagnorm.bounds.formula import Terms, summed
from dagnorm.bounds.rounding import above, below, outer_root

_SCIPY_SLACK = 1 + 1e-11  # its incomplete beta function is good to about 1e-13


def divergence(q: float, p: float) -> float:
    """Return ``kl(q, p)`` for 0 < p < 1, keeping its digits where p is close to q."""

    def part(ours: float, theirs: float, excess: float) -> float:
        if abs(excess) < theirs / 2:
            return ours * math.log1p(excess / theirs)
        return ours * (math.log(ours) - math.log(theirs)) if ours else 0.0

    return part(q, p, q - p) + part(1 - q, 1 - p, p - q)


def _kl_root(q: float, budget: float, outer: float) -> float:
    budget = above(budget)
    return outer_root(lambda p: divergence(q, p) <= budget, q, outer)


def kl_up(q: float, budget: float) -> float:
    """Return the largest p with ``kl(q, p) ≤ budget``, rounded up."""
    return min(above(_kl_root(fraction(q, "q"), size(budget, "budget"), 1.0)), 1.0)


def kl_low(q: float, budget: float) -> float:
    """Return the smallest p with ``kl(q, p) ≤ budget``, rounded down."""
    return below(_kl_root(fraction(q, "q"), size(budget, "budget"), 0.0))


def kl(mean: float, *, n: int, delta: float = 0.05) -> float:
    """On a hold-out, the true mean is at most ``up(q, log(1/δ)/n)``."""
    return compression(mean, bits=0, n=n, delta=delta)


def compression(mean: float, *, bits: float, n: int, delta: float = 0.05) -> float:
    """On the training sample, the true mean is at most ``up(q, (b log 2 + log(1/δ))/n)``.

    ``bits`` is the model's length b in a prefix code that was fixed beforehand, and ``mean`` is
    measured on the decoded model.
    """
    budget = (size(bits, "bits") * math.log(2) + check_delta(delta)) / count(n, "n")
    return kl_up(fraction(mean, "mean"), budget)


def deviation_terms(mean: float, upper: float, largest_loss: float) -> Terms:
    """Return `kl` or `compression` as terms, for a loss in ``[0, largest_loss]``."""
    return {"empirical": largest_loss * mean, "deviation": largest_loss * (upper - mean)}


@summed
def bernstein(mean: float, *, variance: float, n: int, delta: float = 0.05) -> Terms:
    """On a hold-out, the true mean is at most ``q + √(2V log(2/δ)/n) + 7 log(2/δ)/(3(n − 1))``.

    ``variance`` is the unbiased sample variance V of the loss.
    """
    n, cost = count(n, "n", least=2), math.log(2) + check_delta(delta)
    return {
        "empirical": fraction(mean, "mean"),
        "variance": math.sqrt(2 * fraction(variance, "variance") * cost / n),
        "range": 7 * cost / (3 * (n - 1)),
    }


def variance_low(variance: float, *, n: int, delta: float = 0.05) -> float:
    """Labels in [0, 1] have a true variance of at least ``½ low(2 V_y, log(1/δ)/⌊n/2⌋)``."""
    pairs = count(n, "n", least=2) // 2
    return (
        kl_low(fraction(2 * size(variance, "variance"), "2·variance"), check_delta(delta) / pairs)
        / 2
    )


def r2(mse: float, *, variance: float, n: int, delta: float = 0.05) -> float | None:
    """``R² ≥ 1 − MSE_up / Var_low``, or None where ``Var_low = 0``.

    ``mse`` is an upper bound on the true MSE, and ``variance`` the labels' unbiased sample
    variance, both on the unit scale. ``delta`` is the share of `variance_low`; the share of
    ``mse`` comes on top of it.
    """
    return r2_from(size(mse, "mse"), variance_low(variance, n=n, delta=delta))


def r2_from(mse: float, floor: float) -> float | None:
    """Return ``1 − mse/floor`` rounded down, or None where the variance's ``floor`` is 0."""
    ratio = above(mse / floor) if floor else math.inf
    return below(1 - ratio) if ratio < math.inf else None


def baseline_error(frequency: float, *, classes: int, n: int, delta: float = 0.05) -> float:
    """Each constant classifier errs at least ``1 − up(largest class frequency, log(K/δ)/n)``."""
    budget = (math.log(count(classes, "classes", least=2)) + check_delta(delta)) / count(n, "n")
    return below(1 - kl_up(fraction(frequency, "frequency"), budget))


def auc_low(auc: float, *, n: int, delta: float) -> float:
    """The true AUC is at least ``low(A, log(1/δ)/n)``, where n counts the smaller class."""
    return kl_low(below(auc), check_delta(delta) / n)


def binomial(errors: float, *, n: int, delta: float) -> float:
    """The error rate is at most the ``1 − δ`` quantile of ``Beta(errors + 1, n − errors)``."""
    from scipy.special import betainccinv

    if errors >= n:
        return 1.0
    upper = float(betainccinv(errors + 1, n - errors, delta)) * _SCIPY_SLACK
    return upper if upper < 1 else 1.0


def binomial_low(successes: int, *, n: int, delta: float) -> float:
    """The rate of success is at least the δ quantile of ``Beta(successes, n − successes + 1)``."""
    from scipy.special import betaincinv

    return (
        float(betaincinv(successes, n - successes + 1, delta)) / _SCIPY_SLACK if successes else 0.0
    )


def quantile_rank(n: int, *, share: float, delta: float) -> int | None:
    """Return the least k with ``P(Binomial(n, share) ≥ k) ≤ δ``, or None if it is above n.

    At least that share of new values is at most the k-th smallest of n.
    """
    from scipy.special import betainc

    def enough(k: int) -> bool:
        return bool(betainc(k, n - k + 1, share) * _SCIPY_SLACK <= delta)

    rank = bisect_left(range(n + 1), True, lo=1, key=enough)
    return rank if rank <= n else None


def quantile_rows(*, share: float, delta: float) -> int:
    """Return the least n that has a `quantile_rank`."""
    return math.ceil((check_delta(delta) + math.log(_SCIPY_SLACK)) / -math.log(share))
