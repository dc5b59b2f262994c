"""Computing the stored entries of `SparseFeatures`, for all columns of one kind at once.

A `Layout` is built once for an encoding. It sorts the columns into five kinds of entries, and holds
the constants of each kind in arrays. A row then costs about the same few NumPy calls however many
columns it has. Within this file, arrays are shaped (entries, rows).
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import DTypeLike, NDArray

from dagnorm._common.arrays import Floats
from dagnorm.tabular.features.columns import Categorical, Column, Date, Numeric, Ordinal, phase
from dagnorm.tabular.features.sparse import SparseFeatures, TypicalRow

ColumnValues = Sequence[Floats]
"""What `Encoding.read` makes of a table: one array for each column."""

_ENTRIES_AT_ONCE = 2**16


class Layout:
    """Where each column's features lie, and how to compute them."""

    def __init__(self, columns: Sequence[Column]) -> None:
        numbers: list[_Number] = []
        categories: list[_Category] = []
        size = 0
        for j, column in enumerate(columns):
            if isinstance(column, Categorical):
                categories.append(_Category(j, size, column))
                size += column.size
            elif isinstance(column, Numeric | Date):
                for part in column.parts if isinstance(column, Date) else [column]:
                    numbers.append(_Number(j, size, part, is_phase=part is not column))
                    size += part.size

        spans = [it for it in numbers if it.part.is_span]
        one_hots = [it for it in categories if not isinstance(it.part, Ordinal)]
        lines = [it for it in numbers if not it.part.is_span]
        flags = [it for it in numbers if it.part.flagged]
        ranks = [it for it in categories if isinstance(it.part, Ordinal)]
        kinds: list[_Entries | None] = [
            _Spans(spans) if spans else None,
            _Lines(lines) if lines else None,
            _Flags(flags) if flags else None,
            _OneHots(one_hots) if one_hots else None,
            _Ranks(ranks) if ranks else None,
        ]
        self._kinds = [kind for kind in kinds if kind is not None]
        # A row's entries are stored in the order of their features.
        self._order = np.argsort(np.concatenate([kind.firsts for kind in self._kinds]))

        self._line = np.zeros(size)
        for span in spans:
            self._line[span.features] = span.part.line_at_knots()
        ends = [(span.features.start, span.features.stop) for span in spans]
        self._spans = np.array(ends, np.int64).reshape(-1, 2)
        self._typical = _typical_row(size, spans, one_hots)

    def features(self, values: ColumnValues, dtype: DTypeLike) -> SparseFeatures:
        shape = len(values[0]), len(self._order)
        index, value = np.empty(shape, np.uint16), np.empty(shape, dtype)
        step = max(_ENTRIES_AT_ONCE // shape[1], 1)
        for start in range(0, shape[0], step):
            rows = slice(start, start + step)
            some = values if shape[0] <= step else [cells[rows] for cells in values]
            indices, numbers = zip(*(kind.entries(some) for kind in self._kinds), strict=True)
            index[rows] = np.concatenate(indices)[self._order].T
            value[rows] = np.concatenate(numbers)[self._order].T
        return SparseFeatures(index, value, self._spans, self._line, self._typical)


class _Number(NamedTuple):
    """A number, or one phase of a date, with the positions of its column and first feature."""

    column: int
    start: int
    part: Numeric
    is_phase: bool

    @property
    def features(self) -> slice:
        """Its line and its ramps, without its flag."""
        return slice(self.start, self.start + self.part.size - self.part.flagged)

    def read(self, values: ColumnValues) -> Floats:
        cells = values[self.column]
        return phase(self.part.name, cells) if self.is_phase else cells


class _Category(NamedTuple):
    column: int
    start: int
    part: Categorical


class _Entries(Protocol):
    """One kind of entries. ``firsts`` is shaped (entries,), and has the least feature of each."""

    firsts: NDArray[np.intp]

    def entries(self, values: ColumnValues) -> tuple[NDArray[np.intp], Floats]:
        """Return each entry's feature and value."""


class _Clipped:
    """Reads some numbers, fills their gaps, and clips each to its pair of ``limits``."""

    def __init__(self, numbers: list[_Number], limits: list[tuple[float, ...]]) -> None:
        self.numbers = numbers
        self.fills = np.array([[it.part.fill] for it in numbers])
        self.least, self.most = np.array(limits).T[:, :, None]

    def read(self, values: ColumnValues) -> Floats:
        given = np.array([it.read(values) for it in self.numbers], float)
        filled = np.where(np.isnan(given), self.fills, given)
        return np.minimum(np.maximum(filled, self.least), self.most)


class _Spans:
    """Two entries for each span: the knots on either side of the number, with their shares.

    The knots cut the axis into pieces. Those of all spans are numbered together.
    """

    def __init__(self, numbers: list[_Number]) -> None:
        self.clipped = _Clipped(numbers, [it.part.stops or it.part.ends for it in numbers])
        self.knots = [np.array(it.part.knots) for it in numbers]
        starts = np.array([it.start for it in numbers])
        self.firsts = np.concatenate([starts, starts + 1])
        self.first_pieces = np.cumsum([0, *(len(it) + 1 for it in self.knots[:-1])])[:, None]
        features, ends = [], []
        for number, knots in zip(numbers, self.knots, strict=True):
            sides = _sides_of_pieces(knots, number.part.anchors)
            features.append(number.start + sides)
            ends.append(knots[sides])
        self.features = np.hstack(features)
        # Halving first keeps the width of any finite range finite.
        self.half_lefts, half_rights = np.hstack(ends) / 2
        self.half_widths = half_rights - self.half_lefts

    def entries(self, values: ColumnValues) -> tuple[NDArray[np.intp], Floats]:
        numbers = self.clipped.read(values)
        found = [knots.searchsorted(row) for knots, row in zip(self.knots, numbers, strict=True)]
        pieces = self.first_pieces + np.array(found)
        shares = (numbers / 2 - self.half_lefts[pieces]) / self.half_widths[pieces]
        features = self.features.take(pieces, axis=1).reshape(len(self.firsts), -1)
        return features, np.concatenate([1 - shares, shares])


def _sides_of_pieces(knots: Floats, anchors: tuple[float, ...]) -> NDArray[np.intp]:
    """Return the left and the right knot of each piece, shaped (2, knots + 1).

    The two outer pieces extend the line through an end and its anchor.
    """
    left = (np.arange(len(knots) + 1) - 1).clip(0, len(knots) - 2)
    right = left + 1
    if anchors:
        right[0], left[-1] = knots.searchsorted(anchors)
    return np.array([left, right])


class _Lines:
    """An entry for each feature of a number that is no span, which rises from −1 to 1.

    Such a number has no ramps, or in an older model its first feature bends between two knots.
    """

    def __init__(self, numbers: list[_Number]) -> None:
        sources, firsts, ends, limits = [], [], [], []
        for number in numbers:
            part = number.part
            for k, (low, high) in enumerate([(part.low, part.high), *pairwise(part.knots)]):
                sources.append(number)
                firsts.append(number.start + k)
                if low < high:
                    ends.append((low, high))
                    limits.append(part.stops or (low, high))
                else:  # a number with one value has the feature 0
                    ends.append((-1.0, 1.0))
                    limits.append((0.0, 0.0))
        self.clipped = _Clipped(sources, limits)
        self.firsts = np.array(firsts)
        self.half_lows, half_highs = np.array(ends).T[:, :, None] / 2
        self.half_widths = half_highs - self.half_lows

    def entries(self, values: ColumnValues) -> tuple[NDArray[np.intp], Floats]:
        shares = (self.clipped.read(values) / 2 - self.half_lows) / self.half_widths
        return _in_every_row(self.firsts, values), shares * 2 - 1


class _Flags:
    """An entry for each number that was missing in training, which is 1 where it is missing."""

    def __init__(self, numbers: list[_Number]) -> None:
        self.columns = [it.column for it in numbers]
        self.firsts = np.array([it.features.stop for it in numbers])

    def entries(self, values: ColumnValues) -> tuple[NDArray[np.intp], Floats]:
        is_missing = np.isnan([values[j] for j in self.columns])
        return _in_every_row(self.firsts, values), is_missing.astype(float)


class _OneHots:
    """An entry for each category: a 1 at its level, or a 0 at the first level if it is unseen."""

    def __init__(self, categories: list[_Category]) -> None:
        self.columns = [it.column for it in categories]
        self.firsts = np.array([it.start for it in categories])
        self.lasts = np.array([[it.part.size - 1] for it in categories])  # pooled levels share it

    def entries(self, values: ColumnValues) -> tuple[NDArray[np.intp], Floats]:
        positions = np.array([values[j] for j in self.columns])
        levels = np.minimum(np.maximum(positions.astype(np.intp), 0), self.lasts)
        return self.firsts[:, None] + levels, (positions >= 0).astype(float)


class _Ranks:
    """An entry for each feature of an `Ordinal`."""

    def __init__(self, categories: list[_Category]) -> None:
        self.tables = {
            it.column: it.part.features_by_level().T
            for it in categories
            if isinstance(it.part, Ordinal)
        }
        self.firsts = np.concatenate([it.start + np.arange(it.part.size) for it in categories])

    def entries(self, values: ColumnValues) -> tuple[NDArray[np.intp], Floats]:
        features = [table[:, values[j].astype(np.intp)] for j, table in self.tables.items()]
        return _in_every_row(self.firsts, values), np.concatenate(features)


def _in_every_row(features: NDArray[np.intp], values: ColumnValues) -> NDArray[np.intp]:
    return features[:, None].repeat(len(values[0]), axis=1)


def _typical_row(size: int, spans: list[_Number], one_hots: list[_Category]) -> TypicalRow:
    """Take each number's knot at its median, and each category's first and commonest level."""
    groups = [
        (it.features, it.start + int(np.searchsorted(it.part.knots[:-1], it.part.fill)))
        for it in spans
    ]
    groups += [(slice(it.start + 1, it.start + it.part.size), it.start) for it in one_hots]
    stored = np.zeros(size, bool)
    stored[[marked for _, marked in groups]] = True
    return TypicalRow(stored, groups)
