"""Telling the rows that trained a model from new ones, by a few of their hashes."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dagnorm.arrays import Floats
from dagnorm.tables.encoding import ColumnValues

_KEPT = 512
_HASH_BITS = 48


@dataclass(frozen=True)
class Seen:
    """The ``hashes`` of some training rows that occurred once.

    A new row may equal one of them honestly, as on a grid of few values. ``chance`` is a generous
    estimate of how likely that is.
    """

    hashes: tuple[int, ...]
    chance: float

    @classmethod
    def fit(cls, values: ColumnValues, y: Floats) -> Seen:
        distinct, counts = np.unique(_hashes(values, y), return_counts=True)
        once, twice = distinct[counts == 1], int((counts == 2).sum())
        # Good and Turing: the rows seen once have a probability of about 2 · twice/n in all.
        mass = 2 * (twice + 3 * math.sqrt(twice) + 4) / len(y)
        kept = once[:_KEPT]
        return cls(tuple(kept.tolist()), mass * len(kept) / max(len(once), 1))

    def among(self, values: ColumnValues, y: Floats) -> bool:
        """Tell whether far more of the kept rows recur here than chance explains."""
        found = int(np.isin(np.array(self.hashes, np.uint64), _hashes(values, y)).sum())
        expected = self.chance * len(y)
        return found > expected + 4 * math.sqrt(expected) + 3

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> Seen:
        hashes = np.array(document["hashes"], np.uint64).ravel()
        return cls(tuple(hashes.tolist()), abs(float(document["chance"])))


def _hashes(values: ColumnValues, y: Floats) -> NDArray[np.uint64]:
    """Mix each row's bits by SplitMix64. Model files hold the results, so this cannot change."""
    state = np.zeros(len(y), np.uint64)
    for cells in (*values, y):
        state += np.where(np.isnan(cells), np.inf, cells + 0.0).view(np.uint64)
        state += np.uint64(0x9E3779B97F4A7C15)
        for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
            state = (state ^ (state >> np.uint64(shift))) * np.uint64(factor)
    return state >> np.uint64(64 - _HASH_BITS)
