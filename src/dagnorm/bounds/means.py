"""Bounds on the true mean of a loss in [0, 1], from its sample mean q. They need no norm.

The paper's loss lies in [0, 1/2]: pass twice its mean, and halve the result. Rates and
quantiles have exact bounds, from the binomial distribution.
"""

import math
from bisect import bisect_left

from dagnorm.bounds.arguments import check_delta, count, fraction, size
from dagnorm.bounds.formula import Terms, summed
from dagnorm.bounds.rounding import above, below, outer_root

_SCIPY_SLACK = 1 + 1e-11  # SciPy's incomplete beta function is accurate to about 1e-13


def divergence(q: float, p: float) -> float:
    """Return ``kl(q, p)``, the KL divergence between two Bernoulli laws, for 0 < p < 1."""

    def term(a: float, b: float, difference: float) -> float:
        """Return ``a log(a/b)``, accurately even if a is close to b."""
        if abs(difference) < b / 2:
            return a * math.log1p(difference / b)
        return a * (math.log(a) - math.log(b)) if a else 0.0

    return term(q, p, q - p) + term(1 - q, 1 - p, p - q)


def _kl_root(q: float, budget: float, outer: float) -> float:
    budget = above(budget)
    return outer_root(lambda p: divergence(q, p) <= budget, q, outer)


def kl_up(q: float, budget: float) -> float:
    """Return the largest p with ``kl(q, p) ≤ budget``, rounded up.

    ``kl`` is the KL divergence between Bernoulli laws, and ``q`` lies in [0, 1].
    """
    return min(above(_kl_root(fraction(q, "q"), size(budget, "budget"), 1.0)), 1.0)


def kl_low(q: float, budget: float) -> float:
    """Return the smallest p with ``kl(q, p) ≤ budget``, rounded down. See `kl_up`."""
    return below(_kl_root(fraction(q, "q"), size(budget, "budget"), 0.0))


def kl(mean: float, *, n: int, delta: float = 0.05) -> float:
    """Return an upper bound on the true mean of a loss in [0, 1], from a hold-out.

    ``mean`` is the mean loss on its ``n`` rows. The bound is ``kl_up(mean, log(1/δ)/n)``.
    """
    return compression(mean, bits=0, n=n, delta=delta)


def compression(mean: float, *, bits: float, n: int, delta: float = 0.05) -> float:
    """Return an upper bound on the true mean of a loss in [0, 1], from the training rows.

    ``bits`` is the model's length in a prefix code that was fixed beforehand, and ``mean`` is the
    decoded model's mean loss on the ``n`` rows. The bound is
    ``kl_up(mean, (bits · log 2 + log(1/δ))/n)``.
    """
    budget = (size(bits, "bits") * math.log(2) + check_delta(delta)) / count(n, "n")
    return kl_up(fraction(mean, "mean"), budget)


def deviation_terms(mean: float, upper: float, largest_loss: float) -> Terms:
    """Return `kl` or `compression` as terms, for a loss in ``[0, largest_loss]``."""
    return {"empirical": largest_loss * mean, "deviation": largest_loss * (upper - mean)}


@summed
def bernstein(mean: float, *, variance: float, n: int, delta: float = 0.05) -> Terms:
    """Return the empirical Bernstein bound on the true mean of a loss in [0, 1].

    ``mean`` and ``variance`` are the loss's mean q and unbiased variance V on a hold-out of ``n``
    rows. The bound is ``q + √(2V log(2/δ)/n) + 7 log(2/δ)/(3(n − 1))``.
    """
    n, cost = count(n, "n", least=2), math.log(2) + check_delta(delta)
    return {
        "empirical": fraction(mean, "mean"),
        "variance": math.sqrt(2 * fraction(variance, "variance") * cost / n),
        "range": 7 * cost / (3 * (n - 1)),
    }


def variance_low(variance: float, *, n: int, delta: float = 0.05) -> float:
    """Return a lower bound on the true variance of labels in [0, 1].

    ``variance`` is their unbiased variance V on ``n`` rows. The bound is
    ``kl_low(2V, log(1/δ)/⌊n/2⌋) / 2``.
    """
    pairs = count(n, "n", least=2) // 2
    mean_squared_difference = fraction(2 * size(variance, "variance"), "2·variance")
    return kl_low(mean_squared_difference, check_delta(delta) / pairs) / 2


def r2(mse: float, *, variance: float, n: int, delta: float = 0.05) -> float | None:
    """Return a lower bound on the true R², or None if `variance_low` is 0.

    The bound is ``1 − mse / variance_low(variance, n=n, delta=delta)``.

    Args:
        mse: An upper bound on the true mean squared error, for labels scaled to [0, 1].
        variance: The unbiased sample variance of those labels.
        n: The number of rows.
        delta: The probability that the variance's bound fails. The R² bound fails with at most
            this probability plus that of ``mse``.
    """
    return r2_from(size(mse, "mse"), variance_low(variance, n=n, delta=delta))


def r2_from(mse: float, floor: float) -> float | None:
    """Return ``1 − mse/floor`` rounded down, or None where the variance's ``floor`` is 0."""
    ratio = above(mse / floor) if floor else math.inf
    return below(1 - ratio) if ratio < math.inf else None


def baseline_error(frequency: float, *, classes: int, n: int, delta: float = 0.05) -> float:
    """Return a lower bound on the true error rate of every constant classifier.

    ``frequency`` is the share of the commonest of the K ``classes`` among ``n`` rows. The bound is
    ``1 − kl_up(frequency, log(K/δ)/n)``.
    """
    budget = (math.log(count(classes, "classes", least=2)) + check_delta(delta)) / count(n, "n")
    return below(1 - kl_up(fraction(frequency, "frequency"), budget))


def auc_low(auc: float, *, n: int, delta: float) -> float:
    """Return a lower bound on the true AUC. ``n`` is the number of rows in the smaller class."""
    return kl_low(below(auc), check_delta(delta) / n)


def binomial(errors: float, *, n: int, delta: float) -> float:
    """Return the Clopper-Pearson upper bound on a rate, after ``errors`` errors in n rows."""
    from scipy.special import betainccinv

    if errors >= n:
        return 1.0
    upper = float(betainccinv(errors + 1, n - errors, delta)) * _SCIPY_SLACK
    return upper if upper < 1 else 1.0


def binomial_low(successes: int, *, n: int, delta: float) -> float:
    """Return the Clopper-Pearson lower bound on a rate, after ``successes`` in n rows."""
    from scipy.special import betaincinv

    if not successes:
        return 0.0
    return float(betaincinv(successes, n - successes + 1, delta)) / _SCIPY_SLACK


def quantile_rank(n: int, *, share: float, delta: float) -> int | None:
    """Return the least k with ``P(Binomial(n, share) ≥ k) ≤ δ``, or None if it is above n.

    With probability 1 − δ, at least ``share`` of new values are then at most the k-th smallest of
    n observed ones.
    """
    from scipy.special import betainc

    def enough(k: int) -> bool:
        return bool(betainc(k, n - k + 1, share) * _SCIPY_SLACK <= delta)

    rank = bisect_left(range(n + 1), True, lo=1, key=enough)
    return rank if rank <= n else None


def quantile_rows(*, share: float, delta: float) -> int:
    """Return the least n that has a `quantile_rank`."""
    return math.ceil((check_delta(delta) + math.log(_SCIPY_SLACK)) / -math.log(share))
