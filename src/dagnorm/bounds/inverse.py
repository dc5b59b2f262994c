"""The questions that come before training: how many rows, ReLUs or blocks does a risk need?"""

import math
from collections.abc import Callable
from typing import Any

from dagnorm._common.errors import DagnormError
from dagnorm.bounds.arguments import MOST, Size, count, number
from dagnorm.bounds.paper import a_priori, approximation, densenet_relus
from dagnorm.bounds.rounding import text_above


class UnreachableError(DagnormError):
    """A risk that a bound stays above, however large the count."""


def _least(value: Callable[[int], float], risk: float, things: str, first: int = 1) -> int:
    """Return the least count at which a falling bound is at most ``risk``."""
    if not number(risk, "risk") > 0:
        raise DagnormError(f"risk must be above 0, not {risk}.")
    if (limit := value(MOST)) > risk:
        raise UnreachableError(
            f"No number of {things} brings the bound down to {risk}: even 1e300 leave it at "
            f"{text_above(limit)}. Ask for a larger risk, or lower the bound's other terms."
        )
    low, high = first - 1, first
    while value(high) > risk:
        low, high = high, min(2 * high, MOST)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if value(middle) > risk else (low, middle)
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
    except DagnormError:  # A variance needs two rows. Any other complaint is raised again below.
        return _least(value, risk, "rows", first=2)
    return _least(value, risk, "rows")


def relus_needed(barron_norm: Size, *, risk: float, **sample: Any) -> int:
    """Return the least number of ReLUs at which Theorem 1 promises ``risk``.

    Given ``d`` and ``n``, and any other argument of `a_priori`, it answers for Theorem 3.
    """
    if sample and not {"d", "n"} <= sample.keys():
        raise DagnormError("Pass both d and n for Theorem 3, or only the risk for Theorem 1.")
    bound: Callable[..., float] = a_priori if sample else approximation
    return _least(lambda relus: bound(barron_norm, relus=relus, **sample), risk, "ReLUs")


def blocks_needed(barron_norm: Size, *, risk: float, width: int, **sample: Any) -> int:
    """Return the least number of DenseNet blocks that hold `relus_needed` ReLUs (Corollary 1)."""
    width, relus = count(width, "width"), relus_needed(barron_norm, risk=risk, **sample)
    blocks = max(math.isqrt(2 * relus // width), 1)
    return blocks + (densenet_relus(width=width, blocks=blocks) < relus)
