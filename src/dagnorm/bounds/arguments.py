"""Checking the numbers that the formulas take. ``name`` is the argument's name, for errors."""

import math
import sys
from numbers import Integral
from typing import Any

from dagnorm._common.errors import DagnormError
from dagnorm._common.magnitude import Magnitude

Size = float | Magnitude
LARGEST_COUNT = 10**300
"""The largest count, chosen so that the formulas stay inside a float."""


def number(value: Any, name: str) -> float:
    """Return any scalar as a float, which is infinite if it is too large."""
    try:
        if isinstance(value, str | bytes | bool):
            raise TypeError
        return float(value)
    except OverflowError:
        return math.inf if value > 0 else -math.inf
    except (TypeError, ValueError, RuntimeError):
        raise DagnormError(f"{name} must be one number, not {value!r}.") from None


def size(value: Size, name: str) -> float:
    """Return a non-negative number. One too small for a float rounds up, not to zero."""
    result = number(value, name)
    if not result >= 0:
        raise DagnormError(f"{name} must be at least 0, not {value}.")
    return max(result, sys.float_info.min) if value else 0.0


def count(value: float, name: str, least: int = 1) -> int:
    """Return a whole number, which may be written like ``1e5``."""
    result = number(value, name)
    if not (result >= least and (result.is_integer() or result == math.inf)):
        raise DagnormError(f"{name} must be a whole number, at least {least}, not {value}.")
    if result > float(LARGEST_COUNT):
        raise DagnormError(f"{name} is too large. The limit is 1e300.")
    return int(value) if isinstance(value, Integral) else int(result)


def fraction(value: float, name: str) -> float:
    """Return a number in [0, 1]."""
    result = number(value, name)
    if not 0 <= result <= 1:
        raise DagnormError(f"{name} must lie in [0, 1], not {value}.")
    return result


def check_delta(delta: float) -> float:
    """Check that δ is a probability strictly between 0 and 1, and return ``log(1/δ)``."""
    if not 0 < number(delta, "delta") < 1:
        raise DagnormError(
            f"delta must lie strictly between 0 and 1, not {delta}. It is the probability that "
            "the bound fails: pass 0.05 for 95% confidence."
        )
    return -math.log(delta)
