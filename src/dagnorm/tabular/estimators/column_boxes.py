"""Boxes of a table's columns, over which a linear function of the features is maximised.

A column's features are piecewise linear in its value. So a linear function of them is largest at
an end of the column's range or at a knot, and the columns can be taken one at a time.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from dagnorm._common.arrays import Floats, Mask
from dagnorm.network.flat.maps import Map
from dagnorm.tabular.features.columns import YEAR, Date, Numeric, phase
from dagnorm.tabular.features.encoding import Encoding
from dagnorm.verification.regions import Boxes, Knots

_SECONDS_A_DAY = 86_400
_MOST_REMEMBERED = 2**23  # numbers
_PERIODS = {"weekday": 7, "season": YEAR, "hour": 1}


@dataclass(frozen=True)
class Span:
    """The values that a column may take: a list of ``marks``, or the range that they span.

    A search gives it one coordinate, which counts marks. A range's inner marks are the knots where
    its features bend, and a ``missing`` value comes after its last.
    """

    marks: Floats
    is_list: bool = False
    missing: bool = False
    is_date: bool = False

    @property
    def last(self) -> int:
        """The greatest coordinate."""
        return len(self.marks) - 1 + self.missing

    @property
    def whole_from(self) -> int:
        """Above this coordinate, only whole ones stand for a value."""
        return 0 if self.is_list else len(self.marks) - 1

    def value(self, at: Floats) -> Floats:
        if self.is_list:
            return self.marks[at.astype(int)]
        end = len(self.marks) - 1
        left = np.minimum(at.astype(int), end)
        low, high, share = self.marks[left], self.marks[np.minimum(left + 1, end)], at - left
        inner = low + share * (high / 2 - low / 2) * 2  # halving keeps any finite width finite
        if self.is_date:  # whole seconds, which survive being written as dates
            inner = (inner * _SECONDS_A_DAY).round() / _SECONDS_A_DAY
        return np.where(at > end, np.nan, np.where(share > 0, inner.clip(low, high), low))

    def coordinate(self, values: Floats) -> Floats:
        if self.is_list:
            return np.searchsorted(self.marks, values).astype(float)
        at = np.interp(values / 2, self.marks / 2, np.arange(len(self.marks)))
        return np.where(np.isnan(values), len(self.marks), at)


class _Piece(NamedTuple):
    """The features of a column, or of one part of a date, with their values at each knot."""

    column: int
    features: slice
    period: str | None
    knots: Floats  # the last stands for a missing value
    at_knots: Floats


@dataclass
class ColumnBoxes(Boxes):
    encoding: Encoding
    spans: Sequence[Span]
    pieces: Sequence[_Piece]
    remembered: dict[tuple[Map, int, float, float], Floats]  # shared by a search's boxes

    fills_ends = False

    @classmethod
    def of(cls, encoding: Encoding, spans: Sequence[Span]) -> Self:
        pieces, start = [], 0
        for j, (column, span) in enumerate(zip(encoding.columns, spans, strict=True)):
            if not column.size:
                continue
            for part in column.parts if isinstance(column, Date) else [column]:
                if isinstance(part, Numeric):
                    knots = np.append(part.bends, np.nan)
                else:
                    knots = span.marks[[*range(len(span.marks)), -1]]
                period = part.name if part is not column and part.name in _PERIODS else None
                at_knots = Encoding((part,)).features([knots]).dense()
                pieces.append(
                    _Piece(j, slice(start, start := start + part.size), period, knots, at_knots)
                )
        high = np.array([[span.last for span in spans]], float)
        return cls(0 * high, high, encoding, spans, pieces, {})

    def __post_init__(self) -> None:
        self.low = np.where(self.low > self._whole_from, np.ceil(self.low), self.low)
        self.high = self._round_down(self.high)

    @cached_property
    def centre(self) -> Floats:
        return self._round_down((self.low + self.high) / 2)

    @property
    def cuts(self) -> Floats:
        between_whole_values = np.maximum(self.centre, self._whole_from) + 0.5
        return np.where(self.high > self._whole_from, between_whole_values, self.centre)

    @property
    def can_compile(self) -> bool:
        """A date's features jump from day to day, which knots cannot express."""
        return not self.varying[0, [span.is_date for span in self.spans]].any()

    def nearest(self, points: Floats) -> Floats:
        return self._round_down(super().nearest(points))

    def knots(self) -> Knots:
        low, high, varying = self.low[0], self.high[0], np.flatnonzero(self.varying[0])
        places = [np.arange(np.floor(low[j]), np.ceil(high[j]) + 1) for j in varying]
        columns = np.repeat(varying, [len(own) for own in places])
        points = np.tile(low, (1 + len(columns), 1))
        points[1 + np.arange(len(columns)), columns] = np.concatenate([np.zeros(0), *places])
        features, owners = self.inputs(points), self.encoding.owners
        return Knots(
            fixed=np.where(np.isin(owners, varying), 0, features[0]),
            inputs=np.where(owners == columns[:, None], features[1:], 0),
            origins=np.searchsorted(columns, varying) - low[varying].astype(np.intp),
            whole_from=self._whole_from[varying],
        )

    def input_ends(self) -> tuple[Floats, Floats]:
        low, high = self._at_ends.min(1), self._at_ends.max(1)
        for piece, inside in zip(self.pieces, self._inside, strict=True):
            span = self.spans[piece.column]
            if not (piece.period or span.is_list or span.missing):
                continue  # each feature rises with the value
            at_knots, own = np.where(inside[:, :, None], piece.at_knots, np.nan), piece.features
            low[:, own] = np.fmin(low[:, own], np.fmin.reduce(at_knots, 1))
            high[:, own] = np.fmax(high[:, own], np.fmax.reduce(at_knots, 1))
        return low, high

    def inputs(self, points: Floats) -> Floats:
        rows = points.reshape(-1, len(self.spans))
        values = [span.value(at) for span, at in zip(self.spans, rows.T, strict=True)]
        return self.encoding.features(values).dense().reshape(*points.shape[:-1], -1)

    def maximum(self, c: Floats) -> Floats:
        return sum((scores.max(2) for _, scores in self._scores(c)), np.zeros(c.shape[:2]))

    def maximiser(self, c: Floats) -> Floats:
        """For a date this follows the trend alone, and leaves its cycles to further splitting."""
        points = self.centre[:, None].repeat(c.shape[1], 1)
        for piece, scores in self._scores(c):
            if piece.period is None:
                j, best = piece.column, scores.argmax(2)
                knot = self.spans[j].coordinate(piece.knots)[best - 2]
                ends = self._ends[:, None, :, j]
                knot = knot.clip(ends[..., 0], self.high[:, None, j])
                points[:, :, j] = np.select(
                    [best == 0, best == 1], [ends[..., 0], ends[..., 1]], knot
                )
        return points

    def ends_after(self, linear_map: Map) -> tuple[Floats, Floats]:
        """Boxes share their columns' intervals, so each interval's part is worked out once."""
        ends = np.zeros((len(self.low), 2, linear_map.size))
        if len(self.remembered) * 2 * linear_map.size > _MOST_REMEMBERED:
            self.remembered.clear()
        for at, (piece, inside) in enumerate(zip(self.pieces, self._inside, strict=True)):
            j = piece.column
            for box, interval in enumerate(zip(self.low[:, j], self.high[:, j], strict=True)):
                if (key := (linear_map, at, *interval)) not in self.remembered:
                    features = np.zeros((2 + inside[box].sum(), self.encoding.size))
                    features[:2, piece.features] = self._at_ends[box, :, piece.features]
                    features[2:, piece.features] = piece.at_knots[inside[box]]
                    values = linear_map.forward(features)
                    self.remembered[key] = np.array([values.min(0), values.max(0)])
                ends[box] += self.remembered[key]
        return ends[:, 0], ends[:, 1]

    def by_coordinate(self, looseness: Floats, c: Floats) -> Floats:
        """A date's cycles are maximised apart from its trend, which loosens the bound too."""
        charges = np.zeros_like(self.low)
        for piece, scores in self._scores(np.stack([c, -c], 1)):
            cycle = scores.max(2).sum(1) if piece.period else 0
            charges[:, piece.column] += looseness[:, piece.features].sum(1) + cycle
        return charges

    @cached_property
    def _whole_from(self) -> Floats:
        return np.array([span.whole_from for span in self.spans], float)

    def _round_down(self, at: Floats) -> Floats:
        """Move coordinates down to the nearest that stand for a value."""
        return np.where(at > self._whole_from, np.floor(at), at)

    @cached_property
    def _ends(self) -> Floats:
        """Each box's two ends, shaped (boxes, 2, columns), leaving a missing value aside."""
        high = np.minimum(self.high, [len(span.marks) - 1 for span in self.spans])
        return np.stack([self.low, np.maximum(self.low, high)], 1)

    @cached_property
    def _at_ends(self) -> Floats:
        return self.inputs(self._ends)

    @cached_property
    def _inside(self) -> list[Mask]:
        """For each piece, which of its knots each box holds."""
        found = []
        for piece in self.pieces:
            span = self.spans[piece.column]
            low, high = span.value(self._ends[:, :, piece.column]).T[:, :, None]
            if piece.period is None:
                inside = (low <= piece.knots) & (piece.knots <= high)
            else:
                period = _PERIODS[piece.period]
                wait = period - (phase(piece.period, low) - piece.knots) % period
                inside = wait <= high - (np.floor(low) if piece.period == "weekday" else low)
            inside[:, -1] = span.missing & (self.high[:, piece.column] == span.last)
            found.append(inside)
        return found

    def _scores(self, c: Floats) -> Iterator[tuple[_Piece, Floats]]:
        """Yield each piece's part of ``c · features`` at the two ends, and then at its knots."""
        for piece, inside in zip(self.pieces, self._inside, strict=True):
            own = c[:, :, piece.features]
            at_knots = np.where(inside[:, None], own @ piece.at_knots.T, -np.inf)
            yield piece, np.concatenate([own @ self._at_ends[:, :, piece.features].mT, at_knots], 2)
