"""Telling the rows that trained a model from new ones, by a few of their hashes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dagnorm.arrays import Floats

NOT_NEW = (
    "Some of these rows trained the model, so they are no hold-out and certify nothing. Give "
    "only rows that it has not seen."
)
_KEPT = 512
_HASH_BITS = 48


@dataclass(frozen=True)
class Seen:
    """What a model remembers of its training rows. Labels are numbers, or class indices.

    Attributes:
        hashes: Those of some rows that occurred once.
        chance: A generous estimate of how likely a new row is to equal one of those honestly,
            as on a grid of few values.
        tables: Checksums of whole tables in any order, which also serve where all rows repeat.
        as_float32: Whether cells are rounded before hashing. Version 1 files did not round them.
    """

    hashes: tuple[int, ...]
    chance: float
    tables: tuple[int, ...] = ()
    as_float32: bool = False

    @classmethod
    def fit(cls, values: Sequence[Floats], y: Floats, held: NDArray[Any] | None = None) -> Seen:
        """Remember a table. Rows that are ``held`` out count as seen only with all the others."""
        table = _row_hashes(values, y, as_float32=True)
        trained = table if held is None else table[~held]
        distinct, counts = np.unique(trained, return_counts=True)
        once, twice = distinct[counts == 1], int((counts == 2).sum())
        # Good and Turing: the rows seen once have a probability of about 2 · twice/n in all.
        mass = 2 * (twice + 3 * math.sqrt(twice) + 4) / len(trained)
        kept = once[:_KEPT]
        chance = mass * len(kept) / max(len(once), 1)
        return cls(tuple(kept.tolist()), chance, (_checksum(trained), _checksum(table)), True)

    def among(self, values: Sequence[Floats], y: Floats) -> bool:
        """Tell whether this is the table, or far more kept rows recur than chance explains."""
        hashes = _row_hashes(values, y, as_float32=self.as_float32)
        found = int(np.isin(np.array(self.hashes, np.uint64), hashes).sum())
        expected = self.chance * len(y)
        return _checksum(hashes) in self.tables or found > expected + 4 * math.sqrt(expected) + 3

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> Seen:
        hashes, tables = (
            tuple(np.array(numbers, np.uint64).ravel().tolist())
            for numbers in (document["hashes"], document.get("tables", ()))
        )
        return cls(hashes, abs(float(document["chance"])), tables, bool(document.get("as_float32")))


def mixed(state: NDArray[np.uint64], cells: Floats) -> NDArray[np.uint64]:
    """Stir a column into each row's state by SplitMix64. Model files rely on this as it is."""
    state = state + np.where(np.isnan(cells), np.inf, cells + 0.0).view(np.uint64)
    state += np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
        state = (state ^ (state >> np.uint64(shift))) * np.uint64(factor)
    return state


def _row_hashes(values: Sequence[Floats], y: Floats, *, as_float32: bool) -> NDArray[np.uint64]:
    state = np.zeros(len(y), np.uint64)
    for cells in (*values, y):
        with np.errstate(over="ignore"):
            rounded = np.asarray(cells, np.float32 if as_float32 else np.float64)
        state = mixed(state, rounded.astype(np.float64))
    return state >> np.uint64(64 - _HASH_BITS)


def _checksum(hashes: NDArray[np.uint64]) -> int:
    return int(hashes.sum()) % 2**_HASH_BITS
