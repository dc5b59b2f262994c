"""Telling a table that was copied from one whose rows are equal by chance."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray


def times_copied(counts: NDArray[Any]) -> int:
    """Return the m > 1 that divides far too many counts of distinct rows, or else 1.

    Among independent draws a row's count is a multiple of m at most about half of the time,
    however discrete the rows are. By Hoeffding, chance passes this test once in a million. It
    needs 29 distinct rows.
    """
    enough = len(counts) / 2 + math.sqrt(7 * len(counts))
    if (counts > 1).sum() <= enough:
        return 1
    values, frequency = np.unique(counts[counts > 1], return_counts=True)
    candidates = int(values[frequency.argmax()]), int(np.gcd.reduce(counts)), 5, 3, 2
    return next((m for m in candidates if m > 1 and (counts % m == 0).sum() > enough), 1)
