"""The rows that a calibration says something about. Any other gets an interval without an end."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dagnorm.arrays import Floats, Mask
from dagnorm.features.columns import Column, Date, Exposure, Numeric
from dagnorm.features.encoding import ColumnValues, Encoding
from dagnorm.tasks.base import Matrix
from dagnorm.wording import shown

_MATTERS = 0.05  # a column matters from this share of the strongest column's effect
_NEAR = 0.05  # of a column's range: how far outside it a number may always lie
_FEW_ROWS = 100  # in a table of so many rows, a number may lie a whole range outside
_TAIL_ROWS, _TAIL_FACTOR = 10, 3
_NEW_CATEGORIES = 0.002  # above this share of the rows, new categories are ordinary
_TIME_NAMES = {"date", "year", "yr", "time", "period"}


@dataclass(frozen=True, eq=False)
class Scope:
    """Each column's ``low`` and ``high`` limit, and whether it ``may_be_missing`` (1) or not (0).

    A column that does not matter has no limits. An unseen category is read as −1.
    """

    low: Floats
    high: Floats
    may_be_missing: Floats

    @classmethod
    def fit(cls, encoding: Encoding, values: ColumnValues, importances: Floats) -> Scope:
        """Cover these rows and nearly all others that are drawn like them, but no other times."""
        limits = np.tile([-np.inf, np.inf, 1.0], (len(values), 1))
        for j, (column, cells) in enumerate(zip(encoding.columns, values, strict=True)):
            matters = importances[j] > _MATTERS * importances.max()
            known = cells[~np.isnan(cells)]
            if len(known) and (matters or isinstance(column, Exposure) or is_time(column)):
                limits[j] = *_limits(column, known), len(known) < len(cells) or not matters
        return cls(*limits.T.copy())

    def joined(self, later: Scope, encoding: Encoding) -> Scope:
        """Add the scope of new calibration rows. Only their own times count."""
        times = np.array([is_time(column) for column in encoding.columns])
        return Scope(
            np.where(times, later.low, np.minimum(self.low, later.low)),
            np.where(times, later.high, np.maximum(self.high, later.high)),
            np.maximum(self.may_be_missing, later.may_be_missing),
        )

    def with_horizon(
        self, encoding: Encoding, values: ColumnValues, order: NDArray[np.intp], held: Mask
    ) -> Scope:
        """Reach as far past the last row as the ``held`` rows lay past those that trained."""
        high, rising = self.high.copy(), rising_columns(encoding, values, order)
        for j, (column, cells) in enumerate(zip(encoding.columns, values, strict=True)):
            if isinstance(column, Numeric | Date) and not np.isnan(cells[~held]).all():
                horizon = np.nanmax(cells) + (np.nanmax(cells) - np.nanmax(cells[~held]))
                high[j] = horizon if j in rising else max(high[j], horizon)
        return Scope(self.low, high, self.may_be_missing)

    @property
    def limited(self) -> NDArray[np.intp]:
        """The columns that have a limit."""
        free = np.isinf(self.low) & np.isinf(self.high) & (self.may_be_missing == 1)
        return np.flatnonzero(~free)

    def outside(self, cells: Matrix) -> Matrix:
        """Mark the cells that break a limit, given those of the `limited` columns."""
        low, high, gaps = (it[self.limited] for it in (self.low, self.high, self.may_be_missing))
        return (cells < low) | (cells > high) | (np.isnan(cells) & (gaps == 0))

    def outside_rows(self, values: ColumnValues) -> tuple[Mask, list[int]]:
        """Mark the rows that break a limit, and list the columns in which they do."""
        rows, columns = np.zeros(len(values[0]), bool), []
        for j in self.limited:
            own = Scope(*(it[[j]] for it in (self.low, self.high, self.may_be_missing)))
            rows |= (outside := own.outside(values[j][:, None])[:, 0])
            columns += [int(j)] * bool(outside.any())
        return rows, columns


def is_time(column: Column) -> bool:
    """Tell a date, or a number that is named as one and holds years."""
    if isinstance(column, Numeric):
        return column.name.lower() in _TIME_NAMES and 1800 <= column.low <= column.high <= 2200
    return isinstance(column, Date)


def rising_columns(encoding: Encoding, values: ColumnValues, order: NDArray[np.intp]) -> list[int]:
    """Return the columns that rise along the order and never fall, such as a date or a year."""
    by_order, columns = np.argsort(order, kind="stable"), enumerate(encoding.columns)
    steps = {j: np.diff(values[j][by_order]) for j, it in columns if isinstance(it, Numeric | Date)}
    return [j for j, step in steps.items() if (step >= 0).all() and step.any()]


def time_span(encoding: Encoding, values: ColumnValues) -> str | None:
    """Name the dates of these rows, in words that follow "for rows"."""
    spans = []
    for column, cells in zip(encoding.columns, values, strict=True):
        if is_time(column) and not np.isnan(cells).all():
            first, last = (
                np.datetime64(int(end // 1), "D") if isinstance(column, Date) else f"{end:.6g}"
                for end in (np.nanmin(cells), np.nanmax(cells))
            )
            spans.append(f"{shown(column.name)} from {first} to {last}")
    return f"with {' and '.join(spans[:3])}" if spans else None


def _limits(column: Column, known: Floats) -> tuple[float, float]:
    if column.kind == "category":
        # Good and Turing: a row has a new category about as often as one that occurs once.
        counts = np.bincount(known.astype(np.intp) + 1)
        novel = (counts[0] + (counts[1:] == 1).sum()) / len(known)
        return (0.0 if novel <= _NEW_CATEGORIES else -np.inf), np.inf
    if isinstance(column, Exposure):
        return 0.0, 2 * known.max()
    ordered, tail = np.sort(known), min(_TAIL_ROWS, len(known))
    with np.errstate(over="ignore"):
        width = ordered[-1] - ordered[0]
        if is_time(column):  # only a small table needs slack for its ordinary rows
            below = above = width * max(2 / len(known) - 0.01, 0)
        else:  # the sparser a tail is, the further out its next value may fall
            near = width * max(_NEAR, _FEW_ROWS / len(known))
            below = max(near, _TAIL_FACTOR * (ordered[tail - 1] - ordered[0]))
            above = max(near, _TAIL_FACTOR * (ordered[-1] - ordered[-tail]))
        return ordered[0] - below, ordered[-1] + above
