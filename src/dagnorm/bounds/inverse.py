"""Solving a bound for the number of rows, ReLUs or blocks that a target risk needs."""

import math
from collections.abc import Callable
from typing import Any

from dagnorm._common.errors import DagnormError
from dagnorm.bounds.arguments import LARGEST_COUNT, Size, count, number
from dagnorm.bounds.paper import a_priori, approximation, densenet_relus
from dagnorm.bounds.rounding import text_above


class UnreachableError(DagnormError):
    """Raised if a bound stays above the target risk however large the count is."""


def _least_count(value: Callable[[int], float], risk: float, unit: str, first: int = 1) -> int:
    """Return the least count at which a falling bound is at most ``risk``."""
    if not number(risk, "risk") > 0:
        raise DagnormError(f"risk must be above 0, not {risk}.")
    if (limit := value(LARGEST_COUNT)) > risk:
        raise UnreachableError(
            f"No number of {unit} brings the bound down to {risk}: even 1e300 leave it at "
            f"{text_above(limit)}. Ask for a larger risk, or lower the bound's other terms."
        )
    low, high = first - 1, first
    while value(high) > risk:
        low, high = high, min(2 * high, LARGEST_COUNT)
    while high - low > 1:
        middle = (low + high) // 2
        if value(middle) > risk:
            low = middle
        else:
            high = middle
    return high


def rows_needed(bound: Callable[..., float], *args: Any, risk: float, **kwargs: Any) -> int:
    """Return the least n at which ``bound(*args, n=n, **kwargs)`` is at most ``risk``.

    For instance ``rows_needed(a_posteriori, 6, d=10, risk=1/8)`` is 719,154. For a bound on
    ``R − R_S``, take the training risk that you expect off ``risk`` first.
    """
    if not callable(bound):
        raise DagnormError(
            "rows_needed takes a bound first, then that bound's arguments without n: "
            "rows_needed(bounds.a_posteriori, 6, d=10, risk=0.1)."
        )

    def value(n: int) -> float:
        return bound(*args, n=n, **kwargs)

    try:
        value(1)
    except DagnormError:  # some bounds need two rows; any other error recurs at n = 2
        return _least_count(value, risk, "rows", first=2)
    return _least_count(value, risk, "rows")


def relus_needed(barron_norm: Size, *, risk: float, **sample: Any) -> int:
    """Return the least number of ReLUs at which the paper's bound is at most ``risk``.

    ``barron_norm`` is the target function's. With no further argument the bound is
    `approximation` (Theorem 1). Given ``d`` and ``n``, and any other argument of `a_priori`, it is
    that one (Theorem 3).
    """
    if sample and not {"d", "n"} <= sample.keys():
        raise DagnormError("Pass both d and n for Theorem 3, or only the risk for Theorem 1.")
    bound: Callable[..., float] = a_priori if sample else approximation
    return _least_count(lambda relus: bound(barron_norm, relus=relus, **sample), risk, "ReLUs")


def blocks_needed(barron_norm: Size, *, risk: float, width: int, **sample: Any) -> int:
    """Return the least number of DenseNet blocks that hold `relus_needed` ReLUs (Corollary 1).

    ``width`` is the DenseNet's m. The other arguments are those of `relus_needed`.
    """
    width, relus = count(width, "width"), relus_needed(barron_norm, risk=risk, **sample)
    blocks = max(math.isqrt(2 * relus // width), 1)
    if densenet_relus(width=width, blocks=blocks) < relus:  # the root is at most 1 too low
        blocks += 1
    return blocks
