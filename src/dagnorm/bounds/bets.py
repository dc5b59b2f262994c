"""Bounds from a mixture of bets: on the mean of a loss in [0, 1], and on the labels' variance.

Each stakes 1 against a candidate value, in a way that is fair if the value is true. By Markov's
inequality, a value at which the stake has grown to ``1/δ`` is ruled out.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dagnorm._common.arrays import Floats, on_host
from dagnorm._common.errors import DagnormError
from dagnorm.bounds.arguments import check_delta, size
from dagnorm.bounds.rounding import SLACK, above, below, outer_root

RATES = np.array([0.99, *(2.0**-j for j in range(1, 11))])
"""The shares η of the stake that the bets on a mean put at risk."""

LOG_WEIGHTS = np.log([1 / 2, *[1 / 20] * 10])
_VARIANCE_RATES = 2.0 ** np.arange(-4, 16)


def betting(losses: Any, delta: float = 0.05, bits: float = 0) -> float:
    """Bound the true mean of a loss in [0, 1], from its value on each row.

    The bound is the p at which ``Σ w_j Π_i (1 − η_j l_i)/(1 − η_j p)`` reaches ``2^bits/δ``. It
    gains on `kl` where the losses vary little. With ``bits=0`` the rows are a hold-out. Otherwise
    they may have trained a model of that length, in a prefix code that was fixed beforehand.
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
    goal = above(size(bits, "bits") * math.log(2) + check_delta(delta))
    spent = np.array(costs) * (1 + 4 * SLACK)

    def possible(p: float) -> bool:
        return bool(np.logaddexp.reduce(LOG_WEIGHTS - n * (spent + np.log1p(-RATES * p))) < goal)

    return min(above(outer_root(possible, 0.0, 1.0)), 1.0)


def variance_by_moments(variance: float, *, fourth: float, n: int, delta: float) -> float:
    """Bound the true variance from below, given the unbiased one and the 4th central moment."""
    second = variance * (n - 1) / n
    spread = above(n / (n - 1) * (fourth + 3 * second**2) / 2)
    goal = above(check_delta(delta) + math.log(len(_VARIANCE_RATES)))

    def possible(v: float) -> bool:
        gains = _VARIANCE_RATES * (variance - v - _VARIANCE_RATES * spread / 2)
        return bool(np.logaddexp.reduce(n // 2 * gains) < goal)

    if possible(0.0):
        return 0.0
    return max(below(outer_root(possible, variance, 0.0)) - SLACK * variance, 0.0)
