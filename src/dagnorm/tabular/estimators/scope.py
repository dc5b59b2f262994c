"""Which new rows are like enough to the calibration rows for an interval or a set to hold.

Any other row, such as one with a later date, gets an unbounded interval or the set of all classes.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import product
from operator import and_

import numpy as np
from numpy.typing import NDArray

from dagnorm._common.arrays import Floats, Mask
from dagnorm._common.wording import quote_text
from dagnorm.tabular.features.columns import Column, Date, Exposure, Numeric
from dagnorm.tabular.features.encoding import ColumnValues, Encoding
from dagnorm.tabular.targets.base import RowMatrix

_MATTERS = 0.05  # a column matters from this share of the strongest column's effect
_NEAR = 0.05  # of a column's range: how far outside it a number may always lie
_FEW_ROWS = 100  # in a table of this many rows, a number may lie a whole range outside
# A number may also lie outside by this factor times the stretch that its outermost rows cover.
_TAIL_ROWS, _TAIL_FACTOR = 10, 3
_ORDINARY = 0.005  # a kind of limit is relaxed if a larger share of the table's own rows breaks it
_STRETCHES = 1, 4, 16, 64  # factors on the numbers' slack, of which cross-validation picks one
_FOLDS, _MOST_TESTED_ROWS = 5, 20_000
_MOST_RANGES = 5  # for one column
# A gap splits a column's range if it is this many times as wide as all narrower gaps together.
_FAR_TIME, _FAR_NUMBER = 1.5, 10
_EXPOSURE_FACTOR = 2  # an exposure may be this many times the largest one seen
_TIME_MISSES = 0.01  # the share of new rows that may fall outside the time columns by chance
_FIRST_YEAR, _LAST_YEAR = 1800, 2200
_ROWS_AT_ONCE = 4096


@dataclass(frozen=True, eq=False)
class Scope:
    """Each column's ranges from ``low`` to ``high``, and whether it ``may_be_missing`` (1 or 0).

    ``low`` and ``high`` have the shape (columns, ranges), and a value may lie in any one range.
    There are several where a placeholder, such as 9999-12-31, lies far from the other values.
    A column that does not matter has no limits. An unseen category is read as −1.
    """

    low: Floats
    high: Floats
    may_be_missing: Floats

    @classmethod
    def fit(cls, encoding: Encoding, values: ColumnValues, importances: Floats) -> Scope:
        """Cover these rows and nearly all others that are drawn like them, but no other times."""
        rows, matters = len(values[0]), importances > _MATTERS * importances.max()
        ranges = [np.array([[-np.inf, np.inf]])] * len(values)
        missing = np.array([np.isnan(cells).sum() for cells in values])
        times = sum(map(is_time, encoding.columns))
        numbers = []
        single_levels = {}  # by column, its rows whose level is unknown or occurs only once
        for j, (column, cells) in enumerate(zip(encoding.columns, values, strict=True)):
            if missing[j] == rows:
                continue
            if isinstance(column, Exposure):
                ranges[j] = np.array([[0.0, _EXPOSURE_FACTOR * cells.max()]])
            elif is_time(column):
                ranges[j] = _time_ranges(cells, times)
            elif matters[j] and column.kind == "category":
                counts = np.bincount(cells.astype(np.intp) + 1)
                single_levels[j] = counts[0] + (counts[1:] == 1).sum()
            elif matters[j]:
                numbers.append(j)

        stretch = _least_stretch([values[j][:_MOST_TESTED_ROWS] for j in numbers])
        for j in numbers:
            ranges[j] = _number_ranges(values[j], stretch)

        # By the Good-Turing estimate, unseen levels come up about as often as those seen once.
        # Refuse unseen levels only in columns where that is rare for all of them together. The
        # counts are noisy, so columns with one more such level are included in that sum.
        singles = np.array(list(single_levels.values()))
        for j, count in single_levels.items():
            if singles[singles <= count + 1].sum() <= _ORDINARY * rows:
                ranges[j] = np.array([[0.0, np.inf]])
        first_gaps_are_ordinary = (missing[matters] == 1).sum() > _ORDINARY * rows
        may_be_missing = (missing > 0) | ~matters | first_gaps_are_ordinary
        return cls._of(ranges, may_be_missing)

    @classmethod
    def _of(cls, ranges: list[Floats], may_be_missing: Floats | Mask) -> Scope:
        """Take each column's (ranges, 2) array, and repeat ranges until all have equally many."""
        most = max(map(len, ranges))
        ends = np.array([np.resize(own, (most, 2)) for own in ranges])
        return cls(ends[..., 0], ends[..., 1], may_be_missing.astype(float))

    def _ranges(self, j: int) -> Floats:
        return np.unique(np.column_stack([self.low[j], self.high[j]]), axis=0)

    def join(self, later: Scope, encoding: Encoding) -> Scope:
        """Add the scope of new calibration rows. Only their own times count."""
        ranges = [
            later._ranges(j) if is_time(column) else np.vstack([self._ranges(j), later._ranges(j)])
            for j, column in enumerate(encoding.columns)
        ]
        return self._of(ranges, np.maximum(self.may_be_missing, later.may_be_missing))

    def with_horizon(
        self, encoding: Encoding, values: ColumnValues, order: NDArray[np.intp], held: Mask
    ) -> Scope:
        """Reach as far past the last row as the ``held`` rows lay past those that trained."""
        high, rising = self.high.copy(), rising_columns(encoding, values, order)
        for j, r in np.ndindex(high.shape):
            cells = values[j]
            inside = (self.low[j, r] <= cells) & (cells <= high[j, r])
            if isinstance(encoding.columns[j], Numeric | Date) and inside[~held].any():
                last = cells[inside].max()
                horizon = last + (last - cells[inside & ~held].max())
                high[j, r] = horizon if j in rising else max(high[j, r], horizon)
        return Scope(self.low, high, self.may_be_missing)

    @cached_property
    def limited(self) -> NDArray[np.intp]:
        """The columns that have a limit."""
        free = (np.isinf(self.low) & np.isinf(self.high)).any(axis=1) & (self.may_be_missing == 1)
        return np.flatnonzero(~free)

    def outside(self, cells: RowMatrix) -> RowMatrix:
        """Mark the cells that break a limit, given those of the `limited` columns."""
        limited = self.limited
        out_of_range = _in_no_range(cells, self.low[limited].T, self.high[limited].T)
        return out_of_range | (np.isnan(cells) & (self.may_be_missing[limited] == 0))

    def outside_rows(self, values: ColumnValues) -> tuple[Mask, list[int]]:
        """Mark the rows that break a limit, and list the columns in which they do."""
        rows, blamed = np.zeros(len(values[0]), bool), np.zeros(len(self.limited), bool)
        if not len(self.limited):
            return rows, []
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            some = slice(start, start + _ROWS_AT_ONCE)
            outside = self.outside(np.array([values[j][some] for j in self.limited], float).T)
            rows[some] = outside.any(axis=1)
            blamed |= outside.any(axis=0)
        return rows, self.limited[blamed].tolist()


def is_time(column: Column) -> bool:
    """Tell a date, or a number whose values, but for extreme ones, could all be years."""
    if isinstance(column, Numeric):
        return _FIRST_YEAR <= column.low <= column.high <= _LAST_YEAR
    return isinstance(column, Date)


def rising_columns(encoding: Encoding, values: ColumnValues, order: NDArray[np.intp]) -> list[int]:
    """Return the columns that rise along the order and never fall, such as a date or a year."""
    by_order = np.argsort(order, kind="stable")
    rising = []
    for j, column in enumerate(encoding.columns):
        if isinstance(column, Numeric | Date):
            steps = np.diff(values[j][by_order])
            if (steps >= 0).all() and steps.any():
                rising.append(j)
    return rising


def time_span(encoding: Encoding, values: ColumnValues) -> str | None:
    """Name the dates of these rows, in words that follow "for rows"."""
    spans = []
    for column, cells in zip(encoding.columns, values, strict=True):
        if is_time(column) and not np.isnan(cells).all():
            ranges = []
            for cluster in _clusters(cells, _FAR_TIME, least_width=1):
                first, last = (
                    np.datetime64(int(end // 1), "D") if isinstance(column, Date) else f"{end:.6g}"
                    for end in cluster[[0, -1]]
                )
                ranges.append(f"at {first}" if first == last else f"from {first} to {last}")
            spans.append(f"{quote_text(column.name)} {' or '.join(ranges)}")
    return f"with {' and '.join(spans[:3])}" if spans else None


def _in_no_range(cells: RowMatrix, lows: Floats, highs: Floats) -> RowMatrix:
    beyond = [(cells < low) | (cells > high) for low, high in zip(lows, highs, strict=True)]
    return reduce(and_, beyond)


@np.errstate(over="ignore")
def _clusters(cells: Floats, far: float, least_width: float | None = None) -> list[Floats]:
    """Sort the known values, and split them at gaps ``far`` times wider than all narrower ones.

    Those narrower gaps count as at least ``least_width``, or else as the narrowest gap.
    """
    ordered = np.sort(cells[~np.isnan(cells)])
    steps = np.diff(ordered)
    gaps = np.sort(steps[steps > 0])
    narrower = np.maximum(np.append(0, gaps.cumsum())[:-1], least_width or gaps[:1])
    widest = slice(1 - _MOST_RANGES, None)
    splitting = gaps[widest][gaps[widest] > far * narrower[widest]]
    if not len(splitting):
        return [ordered]
    return np.split(ordered, 1 + np.flatnonzero(steps >= splitting[0]))


def _time_ranges(cells: Floats, time_columns: int) -> Floats:
    """Return the ranges that the times cover, with slack only on a small table.

    A new row falls outside the range of n others with probability about 2/n, in each time column.
    """
    clusters = _clusters(cells, _FAR_TIME, least_width=1)
    share = max(2 * time_columns / sum(map(len, clusters)) - _TIME_MISSES, 0)
    slack = share * sum(map(np.ptp, clusters))
    return np.array([[it[0] - slack, it[-1] + slack] for it in clusters])


@np.errstate(over="ignore")
def _number_ranges(cells: Floats, stretch: float) -> Floats:
    clusters, ranges = _clusters(cells, _FAR_NUMBER), []
    near = sum(map(np.ptp, clusters)) * max(_NEAR, _FEW_ROWS / sum(map(len, clusters)))
    for ordered in clusters:
        # The sparser a tail is, the further out its next value may fall.
        tail = min(_TAIL_ROWS, len(ordered))
        spans = np.array([ordered[tail - 1] - ordered[0], ordered[-1] - ordered[-tail]])
        slack = stretch * np.maximum(near, _TAIL_FACTOR * spans)
        if tail == _TAIL_ROWS and (ordered % 1 == 0).all():
            # Whole numbers that are common up to an end stop there, as years and periods do.
            slack[spans == 0] = 0.5
        ranges.append([ordered[0] - slack[0], ordered[-1] + slack[1]])
    return np.array(ranges)


def _least_stretch(columns: ColumnValues) -> float:
    """Return the multiple of the usual slack at which few rows pass the range of any column."""
    if not columns:
        return 1
    # Some rows, such as a lone placeholder, lie outside at any slack. Those do not count.
    allowed = _share_outside(columns, _STRETCHES[-1]) + _ORDINARY
    return next(it for it in _STRETCHES if _share_outside(columns, it) <= allowed)


def _share_outside(columns: ColumnValues, stretch: float) -> float:
    """Cross-validate the share of rows that pass the range of some column."""
    folds = np.random.default_rng(0).permutation(len(columns[0])) % _FOLDS
    outside = np.zeros(len(folds), bool)
    for cells, fold in product(columns, range(_FOLDS)):
        tested = folds == fold
        if not np.isnan(cells[~tested]).all():
            ranges = _number_ranges(cells[~tested], stretch)
            outside[tested] |= _in_no_range(cells[tested], *ranges.T)
    return float(outside.mean())
