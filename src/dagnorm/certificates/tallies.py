"""Summaries of many values in constant space, which add without rounding.

Neither the number of rows nor their order nor their division into shards changes a digit. Each
function here takes at most 2^16 values at a time.
"""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from dagnorm._common.arrays import Floats
from dagnorm._common.magnitude import Magnitude
from dagnorm.bounds.bets import RATES
from dagnorm.bounds.rounding import SLACK
from dagnorm.bounds.sharper import RADIUS_STEP, radius

_ONE = 2**62  # Values in [0, 1] are added as whole numbers of 1/_ONE.
_BITS_AT_ONCE = 46  # 2^16 whole numbers of this size add up within an int64.
_LEAST_EXPONENT = -1074  # of a float64
_RATIO_ONE = 2**36  # Ratios of margins are added as whole numbers of 1/_RATIO_ONE.
_LOGARITHM_ERROR = 1e-10  # the most that rounding in the logarithms moves a ramp loss
_MOST_COUNTED_BINS = 2**20  # Keys that span more bins are sorted, and not counted in an array.
_KEY_OF_INFINITY = -np.float64(np.inf).view(np.int64)
_COST_OFFSETS = 2 ** np.ceil(np.log2(RATES) + 8)  # Each is 32 times the largest cost or more.


def _unit_sum(values: Floats) -> int:
    """Add values in [0, 1] as whole numbers of 2^−62, each rounded down.

    The sum of the whole numbers wraps around at 2^64, and the sum of the floats says how often.
    """
    wrapped = int((values * _ONE).astype(np.int64).sum())
    return wrapped + (round((values.sum() * _ONE - wrapped) / 2**64) << 64)


def exact_sum(values: Floats) -> Fraction | float:
    """Add floats of any size, 46 bits at a time. The result is ``inf`` if one is not finite."""
    total = Fraction(0)
    while largest := float(np.abs(values).max(initial=0)):
        if not math.isfinite(largest):
            return math.inf
        unit = math.ldexp(1, max(math.frexp(largest)[1] - _BITS_AT_ONCE, _LEAST_EXPONENT))
        whole = (values / unit).astype(np.int64)
        total += int(whole.sum()) * Fraction(unit)
        values = values - whole * unit
        left = values != 0
        if np.count_nonzero(left) < len(values) / 2:  # Go on with only the unfinished values.
            values = values[left]
    return total


def sum_by_key(keys: NDArray[Any], counts: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the distinct keys in order, and the total count of each in the smallest type."""
    order = keys.argsort(kind="stable")
    keys = keys[order]
    starts = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))[: len(keys)]
    totals = np.add.reduceat(counts[order], starts, dtype=np.int64)
    return keys[starts], totals.astype(np.min_scalar_type(totals.max(initial=0)))


def _by_index(values: list[int]) -> Counter[int]:
    return Counter({index: value for index, value in enumerate(values) if value})


class Additive:
    """A record that adds field by field."""

    def __add__(self, other: Self) -> Self:
        sums = {name: value + getattr(other, name) for name, value in vars(self).items()}
        return type(self)(**sums)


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
    """What the betting bound needs of losses in [0, 1]: the sum of its costs at each rate.

    This is most of the work on a stream. Adding an offset that is a power of two turns each cost
    into a whole number of that offset's last bit, which can be read from the float's own bits.
    """

    sums: Counter[int] = field(default_factory=Counter)

    @classmethod
    def of(cls, losses: Floats) -> Bets:
        sums, costs = [], np.empty_like(losses)
        for rate, offset in zip(RATES, _COST_OFFSETS, strict=True):
            np.log1p(np.multiply(losses, -rate, out=costs), out=costs)
            bits = np.subtract(offset, costs, out=costs).view(np.uint64)
            zero = int(offset.view(np.uint64)) - 1  # one less, so that each cost is rounded up
            sums.append((int(bits.sum()) - len(bits) * zero) % 2**64)
        return cls(_by_index(sums))

    def costs(self, n: int) -> tuple[float, ...]:
        """Return the means, raised by what an error of SLACK in each loss could hide."""
        means = np.array([self.sums[j] / n for j in range(len(RATES))]) * np.spacing(_COST_OFFSETS)
        return tuple((means + SLACK * RATES / (1 - RATES)).tolist())


@dataclass(frozen=True)
class Margins(Additive):
    """The positive margins m, grouped so that the bound's margin γ can be chosen after one pass.

    Only the values ``γ_j = P/Q_j`` matter. A row's group is the first j with ``γ_j ≤ m``, from
    which on its ramp loss is 0. Each group holds its rows' count, and the sum of their ``m/γ_j``.
    """

    counts: Counter[int] = field(default_factory=Counter)
    sums: Counter[int] = field(default_factory=Counter)

    @classmethod
    def of(cls, margins: Floats, norm: Magnitude) -> Margins:
        margins = margins[(margins > 0) & (margins < np.inf)]
        if not norm or not len(margins):
            return cls()
        places = ((norm / radius(0)).log10 - np.log10(margins)) / math.log10(RADIUS_STEP)
        groups = np.ceil(places.clip(min=0)).astype(np.intp)
        ratios = np.floor(RADIUS_STEP ** (groups - places).clip(max=1) * _RATIO_ONE)
        sums = np.bincount(groups, ratios).astype(np.int64)
        return cls(_by_index(np.bincount(groups).tolist()), _by_index(sums.tolist()))

    def ramp_loss(self, j: int, n: int) -> float:
        """Return ``mean clip(1 − m/γ_j, 0, 1)`` over n rows, raised past the logarithms' error."""
        safe = sum(count for group, count in self.counts.items() if group <= j)
        near = (
            total * RADIUS_STEP ** (j - group) for group, total in self.sums.items() if group > j
        )
        return 1 - (safe + sum(near) / _RATIO_ONE) / n + _LOGARITHM_ERROR

    def median_group(self) -> int:
        """Return the j whose γ is nearest below the median of the positive margins."""
        groups = sorted(self.counts) or [0]
        totals = np.cumsum([self.counts[group] for group in groups])
        return groups[np.searchsorted(totals, totals[-1] / 2)]


@dataclass(frozen=True, eq=False)
class Histogram:
    """Counts in geometric bins, which are the finest of which at most ``limit`` are occupied.

    A value's key is its float's bits as an integer, negated so that keys fall as values rise. Its
    bin is that key without its last ``shift`` bits, which rounds the value up. So a few values are
    kept exactly, and an outlier costs one bin.
    """

    limit: int = 0
    shift: int = 0
    bins: NDArray[Any] = field(default_factory=lambda: np.zeros(0, np.int32))
    counts: NDArray[Any] = field(default_factory=lambda: np.zeros(0, np.uint8))

    @classmethod
    def of(cls, values: Floats, limit: int) -> Histogram:
        keys = np.abs(values).view(np.int64)
        np.negative(keys, out=keys, where=values > 0)
        # Sorting is slow. A few values show how coarse the bins must be, and the rest are counted.
        shift = _least_shift(np.sort(keys[: 2 * limit]), limit)
        bins = keys >> shift
        if len(keys) > 2 * limit and int(bins.max()) - int(bins.min()) < _MOST_COUNTED_BINS:
            least = int(bins.min())
            counts = np.bincount(bins - least)
            occupied = np.flatnonzero(counts > 0)
            return cls._from_counts(limit, shift, (occupied + least) << shift, counts[occupied])
        return cls._from_counts(limit, shift, *np.unique(keys, return_counts=True))

    @classmethod
    def _from_counts(
        cls, limit: int, shift: int, keys: NDArray[Any], counts: NDArray[Any]
    ) -> Histogram:
        shift = max(shift, _least_shift(np.sort(keys, kind="stable"), limit))
        bins, counts = sum_by_key(keys >> shift, counts)
        return cls(limit, shift, bins.astype(np.int32 if shift >= 32 else np.int64), counts)

    @property
    def keys(self) -> NDArray[np.int64]:
        """The keys of the bins' upper edges."""
        return self.bins.astype(np.int64) << self.shift

    def __add__(self, other: Histogram) -> Histogram:
        both = np.append(self.keys, other.keys), np.append(self.counts, other.counts)
        return self._from_counts(max(self.limit, other.limit), max(self.shift, other.shift), *both)

    def _ascending(self) -> tuple[Floats, NDArray[np.int64]]:
        """Return the upper edges, and the number of values up to each."""
        keys = np.maximum(self.keys, _KEY_OF_INFINITY)  # A coarse top bin may reach past it.
        edges = np.copysign(np.abs(keys).view(np.float64), -keys)
        return edges[::-1], self.counts[::-1].cumsum(dtype=np.int64)

    def value_at_rank(self, rank: int) -> float:
        """Return the ``rank``-th smallest value, counting from 1, rounded up."""
        edges, totals = self._ascending()
        return float(edges[np.searchsorted(totals, rank)])

    def least_radius(self, count: int) -> float:
        """Return about the least distance from one point within which ``count`` values lie."""
        edges, totals = self._ascending()
        ends = np.searchsorted(totals, np.append(0, totals[:-1]) + count)
        fits = ends < len(edges)
        return float((edges[ends[fits]] / 2 - edges[fits] / 2).min())

    def share_above(self, other: Histogram) -> tuple[float, float]:
        """Return the share of pairs in which this histogram's value is above the other's.

        A tie counts a half. The first result is a lower bound, in which a pair within one bin
        counts nothing unless values are kept exactly. The second counts that pair as a tie.
        """
        shift = max(self.shift, other.shift)
        ours, theirs = self.keys >> shift, other.keys >> shift
        lower = np.append(other.counts[::-1].cumsum(dtype=np.float64)[::-1], 0) / other.counts.sum()
        weights = self.counts / self.counts.sum()
        least, most = (weights @ lower[theirs.searchsorted(ours, end)] for end in ("right", "left"))
        estimate = min(float(least + most) / 2, 1.0)
        return min(float(least), 1.0) if shift else estimate, estimate


def _least_shift(keys: NDArray[np.int64], limit: int) -> int:
    """Return how many low bits to drop so that sorted keys fall into at most ``limit`` bins.

    Two neighbours share a bin once all the bits in which they differ are dropped.
    """
    if len(keys) <= limit:
        return 0
    differences = (keys[1:] ^ keys[:-1]).view(np.uint64)
    return int(np.partition(differences, -limit)[-limit]).bit_length()
