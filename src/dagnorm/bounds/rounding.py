"""Rounding toward the safe side, in arithmetic and in print."""

import decimal
import math

SLACK = 2.0**-46
"""128 roundings of a float: more than any one formula here can lose."""


def above(value: float) -> float:
    """Move a computed value up past its rounding error."""
    return value * (1 + math.copysign(SLACK, value))


def below(value: float) -> float:
    """Move a computed value down past its rounding error."""
    return -above(-value)


def text_above(value: float, digits: int = 4) -> str:
    """Return text that is never below the value, for an upper bound."""
    return _text(value, digits, decimal.ROUND_CEILING)


def text_below(value: float, digits: int = 4) -> str:
    """Return text that is never above the value, for a lower bound."""
    return _text(value, digits, decimal.ROUND_FLOOR)


def _text(value: float, digits: int, rounding: str) -> str:
    if math.isinf(value):
        return str(value)
    rounded = decimal.Context(digits, rounding).normalize(decimal.Decimal(repr(float(value))))
    return format(rounded, "f" if -6 < rounded.adjusted() < 9 else "e")
