"""Confidence bounds by betting: on the mean of a loss in [0, 1], and on the labels' variance.

For a candidate value, a gambler starts with 1 and bets on each row, in a game that is fair if the
candidate is the true value. By Markov's inequality the wealth then reaches ``1/δ`` with
probability at most δ, so a candidate at which it does is ruled out. The wealth is split over bets
of several sizes, since the best size is not known beforehand.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from dagnorm._common.arrays import Floats, on_host
from dagnorm._common.errors import DagnormError
from dagnorm.bounds.arguments import check_delta, size
from dagnorm.bounds.rounding import SLACK, above, below, outer_root

RATES = np.array([0.99, *(2.0**-j for j in range(1, 11))])
"""The bet sizes η for a mean, as shares of the wealth."""

LOG_WEIGHTS = np.log([1 / 2, *[1 / 20] * 10])
"""The logarithm of the starting wealth w of each of the `RATES`."""
_VARIANCE_RATES = 2.0 ** np.arange(-4, 16)


def betting(losses: ArrayLike, delta: float = 0.05, bits: float = 0) -> float:
    """Return an upper bound on the true mean of a loss in [0, 1].

    The bound is the p at which ``Σ w_j Π_i (1 − η_j l_i)/(1 − η_j p)`` reaches ``2^bits/δ``. It
    is tighter than `kl` where the losses vary little.

    Args:
        losses: The loss on each row.
        delta: The probability that the bound fails.
        bits: 0 if the rows are a hold-out. If they trained the model, its length in a prefix code
            that was fixed beforehand.
    """
    try:
        values = np.asarray(on_host(losses), np.float64)
        if values.ndim != 1 or not len(values) or not ((values >= 0) & (values <= 1)).all():
            raise ValueError
    except (TypeError, ValueError):
        raise DagnormError(
            "losses must be a list of numbers in [0, 1], one for each row. Divide them by the "
            "largest loss that can occur."
        ) from None
    costs = [float(bet_costs(values, rate).mean()) for rate in RATES]
    return betting_from_costs(costs, n=len(values), delta=delta, bits=bits)


def bet_costs(losses: Floats, rate: float) -> Floats:
    """Return ``−log(1 − η l)``, which is below 8."""
    return -np.log1p(-rate * losses)


def betting_from_costs(costs: Sequence[float], *, n: int, delta: float, bits: float = 0) -> float:
    """Return `betting` from the mean of `bet_costs` at each of the `RATES`."""
    log_threshold = above(size(bits, "bits") * math.log(2) + check_delta(delta))
    safe_costs = np.array(costs) * (1 + 4 * SLACK)

    def not_ruled_out(p: float) -> bool:
        return bool(
            np.logaddexp.reduce(LOG_WEIGHTS - n * (safe_costs + np.log1p(-RATES * p)))
            < log_threshold
        )

    return min(above(outer_root(not_ruled_out, 0.0, 1.0)), 1.0)


def variance_by_moments(variance: float, *, fourth: float, n: int, delta: float) -> float:
    """Bound the true variance from below, given the unbiased one and the 4th central moment."""
    second = variance * (n - 1) / n
    spread = above(n / (n - 1) * (fourth + 3 * second**2) / 2)
    log_threshold = above(check_delta(delta) + math.log(len(_VARIANCE_RATES)))

    def not_ruled_out(v: float) -> bool:
        gains = _VARIANCE_RATES * (variance - v - _VARIANCE_RATES * spread / 2)
        return bool(np.logaddexp.reduce(n // 2 * gains) < log_threshold)

    if not_ruled_out(0.0):
        return 0.0
    return max(below(outer_root(not_ruled_out, variance, 0.0)) - SLACK * variance, 0.0)
