"""Bounds that follow exactly from the binomial distribution: an error rate, and a quantile."""

import math
from bisect import bisect_left

from dagnorm.bounds.arguments import check_delta

_SCIPY_SLACK = 1 + 1e-11  # its incomplete beta function is good to about 1e-13


def binomial(errors: float, *, n: int, delta: float) -> float:
    """The error rate is at most the ``1 − δ`` quantile of ``Beta(errors + 1, n − errors)``."""
    from scipy.special import betainccinv

    if errors >= n:
        return 1.0
    upper = float(betainccinv(errors + 1, n - errors, delta)) * _SCIPY_SLACK
    return upper if upper < 1 else 1.0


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
