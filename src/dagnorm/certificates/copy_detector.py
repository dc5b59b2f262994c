"""The copy detector, which finds rows that are copies of each other.

Independent draws from a discrete distribution are often equal, so equal rows alone prove nothing.
Each test here looks for more of them than chance explains, and needs only constant memory.

The detector is a frozen set of heuristics, whose limits the manual states. Each threshold trades
missed copies against false alarms on discrete tables, and ``test_copies.py`` has cases of both.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from dagnorm._common.arrays import Floats, Mask
from dagnorm.bounds.means import kl_low
from dagnorm.certificates.tallies import sum_by_key

Hashes = NDArray[np.uint64]
Counts = NDArray[np.int64]

TOLERATED_SHARE = 0.05
"""The share of the rows that may be duplicates. Real tables hold some that were entered twice."""

# The sample of distinct rows that is examined.
_STREAM_ROWS, _TABLE_ROWS, _SHARD_ROWS = 2**13, 2**16, 256
_MOST_COLUMNS = 64  # A wider row is hashed into this many columns.
_BATCH_CELLS = 2**22
_MOST_PENDING_BATCHES = 1000

# A second pass is recognised by the first 16 rows, if at least 12 of them are distinct.
_OPENING, _DIFFERENT = 16, 12
_LOG_ODDS = math.log(1e6)  # Chance passes the tests of shards and of multiples once in a million.

# Duplicates count as copies only among this many distinct rows without a near copy.
_FEWEST_ORIGINALS = 32  # if all inputs are discrete: fewer may be the levels of one category
_FEWEST_CONTINUOUS = 12  # if an input is continuous

# Duplicates are probably chance if they are concentrated on the rows that have near copies.
_FEWEST_CLUSTERED = 20  # duplicates on such rows
_CLUSTERING = 1.5  # their number for each such row, over that for each row
_CLUSTERED_TOLERANCE = 3  # times TOLERATED_SHARE

_FEWEST_NOISY_LABELS = 4  # duplicated rows whose inputs also occur with another label
_SMALL_GRID = 100  # points for each distinct row

# The test of whether a column is continuous.
_FEWEST_VALUES = 8
_MOST_SHARED_VALUES = 0.1  # as a share of the distinct rows
_NEIGHBOUR_GAP, _TYPICAL_GAP = 1.5, 3.5  # between sorted values, over the least gap
_TIES_PER_NEIGHBOUR = 3
_LARGEST_FLOAT32 = 1e38


def find_copies(columns: Sequence[Floats], y: Floats) -> str:
    """Describe the copies among the rows of a table. The text is empty if there are none."""
    finder = CopyFinder(_TABLE_ROWS)
    step = max(_BATCH_CELLS // max(len(columns), 1), 1)
    for start in range(0, len(y), step):
        rows = slice(start, start + step)
        # Adding 0.0 turns −0.0 into 0.0, so that equal cells have equal bits.
        finder.add(np.column_stack([cells[rows] + 0.0 for cells in columns]), y[rows])
    return finder.describe()


class CopyFinder:
    """Looks for copies among rows that arrive in batches.

    It keeps the ``limit`` distinct rows with the least hashes. They are a random sample of the
    distinct rows, and every occurrence of each is counted.
    """

    def __init__(self, limit: int = _STREAM_ROWS) -> None:
        self._limit, self._highest = limit, np.uint64(2**64 - 1)
        self._parts: list[tuple[Hashes, Counts, Hashes]] = []
        self._first = self._last = np.zeros(0, np.uint64)
        self._rows = self._kept = self._checksum = 0
        self._second_pass: int | None = None

    def add(self, inputs: NDArray[Any], labels: Floats) -> None:
        """Take a batch: numbers of shape (rows, columns), and a number for each label."""
        labels = np.ascontiguousarray(labels, np.float64)
        hashes = splitmix64(_linear_hash(inputs) + labels.view(np.uint64))
        self._look_for_second_pass(hashes)
        self._rows += len(hashes)
        self._checksum = (self._checksum + int(hashes.sum())) % 2**64
        if len(kept := np.flatnonzero(hashes <= self._highest)):
            cells = _cells(inputs.take(kept, axis=0), labels[kept])
            self._parts.append((hashes[kept], np.ones(len(kept), np.int64), cells))
            self._kept += len(kept)
        if self._kept > self._limit or len(self._parts) > _MOST_PENDING_BATCHES:
            self._sample()

    def describe(self) -> str:
        """Describe the copies among the rows so far. The text is empty if there are none."""
        _, counts, cells = self._sample()
        rate = float(self._highest) / 2**64
        if _holds_copies(cells, counts, rate):
            exact = f"{self._rows - len(counts):,} of the {self._rows:,}"
            many = exact if rate == 1 else f"About {1 - len(counts) / counts.sum():.0%} of the"
            return (
                f"{many} rows are copies of other rows, so they are not independent draws. Drop "
                "the copies."
            )
        if self._second_pass is not None:
            return (
                f"The rows start over after the first {self._second_pass:,}, so they are not "
                "independent draws. Pass each row once."
            )
        return ""

    def summary(self) -> RowSummary:
        """Return the little that shards need in order to tell whether they share rows."""
        hashes, counts, _ = self._sample()
        least = np.argpartition(hashes, min(_SHARD_ROWS, len(hashes) - 1))[:_SHARD_ROWS]
        checksums: frozenset[int] = frozenset()
        if self._first_rows_vary():  # Otherwise equal checksums may be chance.
            checksums = frozenset({hash(tuple(self._first.tolist())), self._checksum})
        return RowSummary(self._rows, *sum_by_key(hashes[least], counts[least]), checksums)

    def _sample(self) -> tuple[Hashes, Counts, Hashes]:
        """Reduce what was kept to the sample: its hashes, its counts and its cells."""
        if self._kept:
            hashes, counts, cells = map(np.concatenate, zip(*self._parts, strict=True))
            ordered = np.sort(hashes)
            distinct = ordered[np.append(True, ordered[1:] != ordered[:-1])]
            if len(distinct) > self._limit:
                self._highest = distinct[self._limit - 1]
            kept = np.flatnonzero(hashes <= self._highest)
            if len(distinct) < len(hashes):
                _, first, which = np.unique(hashes[kept], return_index=True, return_inverse=True)
                counts[kept[first]] = np.bincount(which, counts[kept])
                kept = kept[first]
            self._parts, self._kept = [(hashes[kept], counts[kept], cells.take(kept, axis=0))], 0
        return self._parts[0]

    def _first_rows_vary(self) -> bool:
        """Whether the first rows vary so much that they recur by chance less than once in 1e15."""
        return len(self._first) == _OPENING and len({*self._first.tolist()}) >= _DIFFERENT

    def _look_for_second_pass(self, hashes: Hashes) -> None:
        """Find where the first rows come again in the same order, perhaps across two batches."""
        recent, offset = np.append(self._last, hashes), self._rows - len(self._last)
        self._last = recent[1 - _OPENING :].copy()
        if len(self._first) < _OPENING:
            self._first = recent[:_OPENING].copy()
        starts = np.flatnonzero(recent[: 1 - _OPENING] == self._first[0])
        if len(starts) and self._second_pass is None and self._first_rows_vary():
            again = (sliding_window_view(recent, _OPENING)[starts] == self._first).all(axis=1)
            positions = (offset + starts[again]).tolist()
            self._second_pass = next((row for row in positions if row > 0), None)


@dataclass(frozen=True, eq=False)
class RowSummary:
    """A shard's number of rows, the counts of its least hashes, and checksums of its rows."""

    n: int = 0
    hashes: Hashes = field(default_factory=lambda: np.zeros(0, np.uint64))
    counts: NDArray[Any] = field(default_factory=lambda: np.zeros(0, np.uint8))
    checksums: frozenset[int] = frozenset()

    def __add__(self, other: RowSummary) -> RowSummary:
        both = np.append(self.hashes, other.hashes), np.append(self.counts, other.counts)
        hashes, counts = (values[:_SHARD_ROWS].copy() for values in sum_by_key(*both))
        return RowSummary(self.n + other.n, hashes, counts, self.checksums | other.checksums)

    def describe_copies(self) -> str:
        """Describe copies that show only once shards are merged, or return empty text."""
        times = times_copied(self.counts.astype(int))
        if times == 1:
            return ""
        return (
            f"Most rows occur {times} times or a multiple of that, so they are copies and not "
            "independent draws. Pass each row once."
        )

    def overlaps(self, other: RowSummary) -> bool:
        """Tell whether two shards share rows.

        Of two draws that are equal by chance, each falls in a shard in proportion to its size.
        Shared rows fall one in each.
        """
        both = self + other
        pairs = both.hashes[both.counts == 2]
        # NumPy 2.0's default method overflows on hashes above 2**63.
        in_each = [np.isin(pairs, shard.hashes, kind="sort") for shard in (self, other)]
        split = int(np.logical_and(*in_each).sum())
        shared = bool(self.checksums & other.checksums)
        if shared or not split:
            return shared
        least_rate = kl_low(split / len(pairs), _LOG_ODDS / len(pairs))
        return least_rate > 2 * self.n * other.n / both.n**2


def times_copied(counts: NDArray[Any]) -> int:
    """Return the m > 1 that divides far too many counts of distinct rows, or else 1.

    Among independent draws a row's count is a multiple of m at most about half of the time,
    however discrete the rows are. By Hoeffding, chance passes this test once in a million. It
    needs 29 distinct rows.
    """
    enough = len(counts) / 2 + math.sqrt(math.ceil(_LOG_ODDS / 2) * len(counts))
    if (counts > 1).sum() <= enough:
        return 1
    values, frequency = np.unique(counts[counts > 1], return_counts=True)
    candidates = int(values[frequency.argmax()]), int(np.gcd.reduce(counts)), 5, 3, 2
    return next((m for m in candidates if m > 1 and (counts % m == 0).sum() > enough), 1)


def _holds_copies(cells: Hashes, counts: Counts, rate: float) -> bool:
    """Tell whether too many rows are repeated where chance would not repeat them.

    ``rate`` is the share of the distinct rows that are here. A near copy is seen only that often,
    so each row that has one stands for ``1/rate`` such rows.
    """
    surplus, tolerated = counts - 1, TOLERATED_SHARE * counts.sum()
    if surplus.sum() <= tolerated or len(counts) < _FEWEST_CONTINUOUS:
        return False
    if times_copied(counts) > 1:
        return True
    blank = (cells[:, 1:] == 0) | (cells[:, 1:] == np.float64("nan").view(np.uint64))
    surplus[blank.all(axis=1)] = (
        0  # Rows of only zeros and gaps recur naturally, as from idle sensors.
    )
    near = _has_near_copy(cells, counts, rate)
    explained = surplus[near].sum()
    if explained >= _FEWEST_CLUSTERED and explained / near.sum() > _CLUSTERING * surplus.mean():
        # The duplicates are mostly rows that also have near copies, so they are probably chance.
        tolerated *= _CLUSTERED_TOLERANCE
    return bool(surplus.sum() - explained / rate > tolerated)


def _has_near_copy(cells: Hashes, counts: Counts, rate: float) -> Mask:
    """Mark the distinct rows that chance may well repeat. The label is the first column.

    Where rows are equal by chance, more still are near copies: equal but for the label and one
    discrete input. That input may be spread over the columns of a one-hot code.
    """
    labels, *inputs = cells.T
    every_row = np.ones(len(counts), bool)
    # A row's hash is a sum of one part for each input, and a zero adds nothing.
    salted = zip(inputs, _multipliers(len(inputs)), strict=True)
    parts = [np.where(column, splitmix64(column + salt), np.uint64(0)) for column, salt in salted]
    whole: Hashes = np.sum(parts, axis=0, dtype=np.uint64)
    ties = rate * (counts.sum() - len(counts))
    if _is_continuous(labels, ties):
        # Equal inputs with different labels show that the label is noisy. Chance would not
        # repeat a continuous noisy label, so no duplicate is chance.
        repeated = whole[counts > 1]
        if len(repeated) - len(np.unique(repeated)) >= _FEWEST_NOISY_LABELS:
            return np.zeros(len(counts), bool)
    else:
        # If most rows of the rarer labels share their inputs with another row, the inputs take
        # few values, such as the facts about a town. Then any duplicate may be chance.
        values, frequency = np.unique(labels, return_counts=True)
        rarer = labels != values[frequency.argmax()]
        if _recurs(whole)[rarer].sum() >= max(rate * rarer.sum() / 2, 1):
            return every_row
    discrete = [
        part for part, it in zip(parts, inputs, strict=True) if not _is_continuous(it, ties)
    ]
    all_discrete = len(discrete) == len(inputs)
    if all_discrete:
        grid_points = math.prod(len(np.unique(column)) for column in inputs)
        if grid_points < _SMALL_GRID * len(counts) / rate:
            return every_row
    # Near copies have the same hash once one input of each is set to zero.
    rows = [np.arange(len(counts)), *map(np.flatnonzero, discrete)]
    keys = np.concatenate([whole, *((whole - part)[part != 0] for part in discrete)])
    near = np.bincount(np.concatenate(rows), _recurs(keys)) > 0
    fewest = _FEWEST_ORIGINALS if all_discrete else _FEWEST_CONTINUOUS
    return near if (~near).sum() >= fewest else every_row


def _recurs(keys: Hashes) -> Mask:
    _, which, counts = np.unique(keys, return_inverse=True, return_counts=True)
    return counts[which] > 1


def _is_continuous(column: Hashes, ties: float) -> bool:
    """Whether a column of the distinct rows is too fine for chance to give so many ``ties``.

    Nearly every row must have a value of its own. Where chance gives ties, it also gives values
    that different rows share, and neighbours on the grid that the values were rounded to.
    """
    values = column.view(np.float64)
    values = values[np.abs(values) < _LARGEST_FLOAT32]
    gaps = np.diff(np.unique(values.astype(np.float32)).astype(np.float64))
    shared = len(values) - len(gaps) - 1
    if len(values) < _FEWEST_VALUES or shared > _MOST_SHARED_VALUES * len(values):
        return False
    neighbours = np.count_nonzero(gaps < _NEIGHBOUR_GAP * gaps.min())
    is_sparse = np.median(gaps) > _TYPICAL_GAP * gaps.min()
    return bool(is_sparse and ties > _TIES_PER_NEIGHBOUR * (neighbours + shared))


def _cells(inputs: NDArray[Any], labels: Floats) -> Hashes:
    """Return the bits of each row's label and inputs. A wide row is hashed into fewer columns."""
    if inputs.shape[1] > _MOST_COLUMNS:
        folded = [_linear_hash(inputs[:, j::_MOST_COLUMNS]) for j in range(_MOST_COLUMNS)]
        inputs = (np.column_stack(folded) >> np.uint64(11)).astype(np.float64)  # keeps 53 bits
    return np.column_stack([np.asarray(labels, np.float64), inputs]).view(np.uint64)


def _linear_hash(inputs: NDArray[Any]) -> Hashes:
    """Hash every byte of each row, by one product in wrapping integers."""
    words = np.ascontiguousarray(inputs).view(f"u{min(inputs.itemsize, 4)}")
    return words @ _multipliers(words.shape[1])


@cache
def _multipliers(count: int) -> Hashes:
    return np.random.default_rng(0).integers(2**64, size=count, dtype=np.uint64) | np.uint64(1)


def splitmix64(state: Hashes) -> Hashes:
    """Scramble 64 bits. Model files rely on this exactly as it is."""
    state = state + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
        state = (state ^ (state >> np.uint64(shift))) * np.uint64(factor)
    return state
