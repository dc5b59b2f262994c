"""Parsing and checking the ``x_range`` and ``y_range`` arguments."""

import math
from typing import Any

import numpy as np

from dagnorm._common.arrays import Floats, on_host
from dagnorm._common.errors import DagnormError
from dagnorm._common.wording import argument

Range = Any
"""A pair ``(low, high)``. Each end is a number, or an array that broadcasts to one row."""


def read_range(declared: Range, shape: tuple[int, ...], name: str) -> tuple[Floats, Floats]:
    """Return the two ends of a range, each broadcast to the ``shape`` of one row."""
    try:
        low, high = (np.asarray(on_host(end), dtype=np.float64) for end in declared)
        low, high = np.broadcast_to(low, shape), np.broadcast_to(high, shape)
    except (TypeError, ValueError):
        ends = f"a number or an array that broadcasts to {shape}" if shape else "a number"
        raise DagnormError(f"{name} must be a pair (low, high), each end {ends}.") from None
    if not (np.isfinite(low).all() and np.isfinite(high).all() and (low <= high).all()):
        raise DagnormError(f"{name} must be finite, with low at most high. Pass (low, high).")
    return low, high


def read_label_range(y_range: Range) -> tuple[float, float]:
    """Return the two ends of a ``y_range``, which must be numbers and must differ."""
    low, high = map(float, read_range(y_range, (), argument("y_range")))
    if not 0 < high - low < math.inf:
        raise DagnormError(
            f"{argument('y_range')} must have a finite width above 0, not ({low}, {high}). "
            "Pass the lowest and the highest label that can occur."
        )
    return low, high
