"""Summaries of many values in constant space, which add without rounding.

Neither the number of rows nor their order nor their division into shards changes a digit.
"""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field, fields
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dagnorm.arrays import Floats
from dagnorm.bounds.bets import RATES, bet_costs
from dagnorm.bounds.rounding import SLACK
from dagnorm.bounds.sharper import radius
from dagnorm.magnitude import Magnitude, Magnitudes

_HALF_BITS = 31
_HALF_MASK = (1 << _HALF_BITS) - 1
_ONE = 1 << 2 * _HALF_BITS
_LARGEST_COST = 8
# A margin bound is vacuous past Q = √n, so this grid serves any n below 1e16.
_RADII = np.array([radius(j) for j in range(475)])
_SAMPLED_MARKS = 256


def _unit_sum(values: Floats) -> int:
    """Add values in [0, 1] as whole numbers of 2^−62, each rounded down."""
    whole = (values * _ONE).astype(np.int64)
    return (int((whole >> _HALF_BITS).sum()) << _HALF_BITS) + int((whole & _HALF_MASK).sum())


def _unit_sums(values: Floats, groups: NDArray[Any]) -> list[int]:
    """The same for each group, for values in [−1, 1]."""
    whole = (values * _ONE).astype(np.int64)
    sums = np.zeros((2, groups.max() + 1), np.int64)
    np.add.at(sums[0], groups, whole >> _HALF_BITS)
    np.add.at(sums[1], groups, whole & _HALF_MASK)
    return [(high << _HALF_BITS) + low for high, low in sums.T.tolist()]


def exact_sum(values: Floats) -> Fraction | float:
    """Add floats of any size. The result is ``inf`` if one of them is not finite."""
    if not np.isfinite(values).all():
        return math.inf
    mantissas, exponents = np.frexp(values)
    least = int(exponents.min())
    sums = _unit_sums(mantissas, exponents.astype(np.intp) - least)
    return sum(part << shift for shift, part in enumerate(sums)) * Fraction(2) ** least / _ONE


def _by_index(values: list[int]) -> Counter[int]:
    return Counter({index: value for index, value in enumerate(values) if value})


class Additive:
    """A record that adds field by field."""

    def __add__(self, other: Any) -> Any:
        names = [item.name for item in fields(other)]
        return type(self)(*(getattr(self, name) + getattr(other, name) for name in names))


@dataclass(frozen=True)
class Moments(Additive):
    """The sums of the first few powers of values in [0, 1]."""

    powers: Counter[int] = field(default_factory=Counter)

    @classmethod
    def of(cls, values: Floats, highest: int) -> Moments:
        sums, power = [len(values) * _ONE], np.ones(len(values))
        for _ in range(highest):
            power *= values
            sums.append(_unit_sum(power))
        return cls(_by_index(sums))

    @property
    def mean(self) -> float:
        return self.powers[1] / self.powers[0]

    def central(self, order: int) -> float:
        """Return the mean of ``(value − mean)^order``."""
        means = [Fraction(self.powers[k], self.powers[0]) for k in range(order + 1)]
        terms = (math.comb(order, k) * m * (-means[1]) ** (order - k) for k, m in enumerate(means))
        return float(sum(terms))


@dataclass(frozen=True)
class Bets(Additive):
    """What the betting bound needs of losses in [0, 1]: the sum of its costs at each rate."""

    sums: Counter[int] = field(default_factory=Counter)

    @classmethod
    def of(cls, losses: Floats) -> Bets:
        return cls(_by_index([_unit_sum(bet_costs(losses, r) / _LARGEST_COST) for r in RATES]))

    def costs(self, n: int) -> tuple[float, ...]:
        """Return the means, raised by what an error of SLACK in each loss could hide."""
        means = np.array([self.sums[j] * _LARGEST_COST / (n * _ONE) for j in range(len(RATES))])
        return tuple((means + SLACK * RATES / (1 - RATES)).tolist())


@dataclass(frozen=True)
class Margins(Additive):
    """Margins as shares r of a norm P, grouped so that γ can be chosen after one pass.

    The best γ for the grid point ``Q_j`` is ``P/Q_j``, where a row's loss is ``1 − r Q_j`` until
    that reaches 0. A row's group is the first j at which it does.
    """

    counts: Counter[int] = field(default_factory=Counter)
    sums: Counter[int] = field(default_factory=Counter)

    @classmethod
    def of(cls, margins: Floats, norm: Magnitude) -> Margins:
        shares = np.zeros_like(margins)
        if norm:
            usable = np.where(np.isfinite(margins), margins, 0)
            shares = np.asarray(Magnitudes(usable) * (1 / norm)).clip(max=1)
        groups = np.searchsorted(-1 / _RADII, -shares)
        return cls(_by_index(np.bincount(groups).tolist()), _by_index(_unit_sums(shares, groups)))

    def ramp_losses(self, n: int) -> list[float]:
        """Return ``mean clip(1 − m/γ, 0, 1)`` at ``γ = P/Q_j``, for each j."""
        rows, shares, losses = n, sum(self.sums.values()), []
        for j, level in enumerate(_RADII.tolist()):
            rows, shares = rows - self.counts[j], shares - self.sums[j]
            losses.append(max(rows - level * (shares / _ONE), 0) / n)
        return losses


def _merged(keys: NDArray[Any], counts: NDArray[Any]) -> tuple[NDArray[Any], NDArray[np.int64]]:
    """Add up the counts of equal keys, which are sorted."""
    starts = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))
    return keys[starts], np.add.reduceat(counts, starts, dtype=np.int64)


def _joined(*parts: tuple[NDArray[Any], NDArray[Any]]) -> tuple[NDArray[Any], NDArray[np.int64]]:
    keys, counts = map(np.concatenate, zip(*parts, strict=True))
    order = keys.argsort(kind="stable")
    return _merged(keys[order], counts[order])


def _narrowed(counts: NDArray[Any]) -> NDArray[Any]:
    return counts.astype(np.min_scalar_type(counts.max()))


@dataclass(frozen=True, eq=False)
class Histogram:
    """Counts in geometric bins, which are the finest of which at most ``limit`` are occupied.

    A value is rounded up by dropping ``shift`` bits of its float. So a few values are kept
    exactly, and an outlier costs one bin. ``keys`` are the bins' upper edges, negated as integers.
    """

    limit: int = 0
    shift: int = 0
    keys: NDArray[np.int64] = field(default_factory=lambda: np.zeros(0, np.int64))
    counts: NDArray[Any] = field(default_factory=lambda: np.zeros(0, np.uint8))

    @classmethod
    def of(cls, values: Floats, limit: int) -> Histogram:
        sizes = np.abs(values).view(np.int64)
        keys = np.sort(np.where(values < 0, sizes, -sizes))
        return cls._fitted(limit, 0, keys, np.ones(len(keys), np.int64))

    @classmethod
    def _fitted(cls, limit: int, shift: int, keys: NDArray[Any], counts: NDArray[Any]) -> Histogram:
        if (
            len(keys) > limit
        ):  # Two neighbours share a bin once the bits where they differ are gone.
            differences = (keys[1:] ^ keys[:-1]).view(np.uint64)
            shift = max(shift, int(np.partition(differences, -limit)[-limit]).bit_length())
        keys, counts = _merged(keys >> shift << shift, counts)
        return cls(limit, shift, keys, _narrowed(counts))

    def __add__(self, other: Histogram) -> Histogram:
        if not self.limit or not other.limit:
            return self if self.limit else other
        both = _joined((self.keys, self.counts), (other.keys, other.counts))
        return self._fitted(self.limit, max(self.shift, other.shift), *both)

    def _ascending(self) -> tuple[Floats, NDArray[np.int64]]:
        """Return the upper edges, and the number of values up to each."""
        edges = np.copysign(np.abs(self.keys).view(np.float64), -self.keys)
        return edges[::-1], self.counts[::-1].cumsum(dtype=np.int64)

    def ranked(self, rank: int) -> float:
        """Return the ``rank``-th smallest value, counting from 1, rounded up."""
        edges, totals = self._ascending()
        return float(edges[np.searchsorted(totals, rank)])

    def least_reach(self, count: int) -> float:
        """Return about the least distance from one point within which ``count`` values lie."""
        edges, totals = self._ascending()
        ends = np.searchsorted(totals, np.append(0, totals[:-1]) + count)
        fits = ends < len(edges)
        return float((edges[ends[fits]] / 2 - edges[fits] / 2).min())


@dataclass(frozen=True, eq=False)
class RowCounts:
    """How often each of a sample of the distinct rows occurs: those with the least hashes."""

    marks: NDArray[np.uint64] = field(default_factory=lambda: np.zeros(0, np.uint64))
    counts: NDArray[Any] = field(default_factory=lambda: np.zeros(0, np.uint8))

    @classmethod
    def of(cls, marks: NDArray[np.uint64]) -> RowCounts:
        return cls._least(*np.unique(marks, return_counts=True))

    @classmethod
    def _least(cls, marks: NDArray[Any], counts: NDArray[Any]) -> RowCounts:
        return cls(marks[:_SAMPLED_MARKS].copy(), _narrowed(counts[:_SAMPLED_MARKS]))

    def __add__(self, other: RowCounts) -> RowCounts:
        return self._least(*_joined((self.marks, self.counts), (other.marks, other.counts)))
