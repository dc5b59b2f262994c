"""Rounding toward the safe side, in arithmetic and in print."""

import decimal
import math
from collections.abc import Callable

SLACK = 2.0**-46
"""The relative error of 128 float roundings, which is more than any one formula here makes."""


def above(value: float) -> float:
    """Move a computed value up past its rounding error."""
    return value * (1 + math.copysign(SLACK, value))


def below(value: float) -> float:
    """Move a computed value down past its rounding error."""
    return -above(-value)


def outer_root(inside: Callable[[float], bool], inner: float, outer: float) -> float:
    """Find by bisection where ``inside`` turns false, going from ``inner`` toward ``outer``.

    Of the two neighbouring floats at that boundary, return the one on the side of ``outer``.
    """
    while True:
        middle = (inner + outer) / 2
        if middle in (inner, outer):
            return outer
        if inside(middle):
            inner = middle
        else:
            outer = middle


def text_above(value: float, digits: int = 4) -> str:
    """Return text that is never below the value, for an upper bound."""
    return _text(value, digits, decimal.ROUND_CEILING)


def text_below(value: float, digits: int = 4) -> str:
    """Return text that is never above the value, for a lower bound."""
    return _text(value, digits, decimal.ROUND_FLOOR)


def text_near(value: float, digits: int = 4) -> str:
    """Return text that is rounded to nearest, for a measured figure that is no bound."""
    return _text(value, digits, decimal.ROUND_HALF_EVEN)


def _text(value: float, digits: int, rounding: str) -> str:
    if math.isinf(value):
        return str(value)
    rounded = decimal.Context(digits, rounding).normalize(decimal.Decimal(repr(float(value))))
    return format(rounded, "f" if -6 < rounded.adjusted() < 9 else "e")
