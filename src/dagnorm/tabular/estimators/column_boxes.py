"""Boxes of a table's columns, over which a linear function of the features is maximised.

A column's features are piecewise linear in its value. So a linear function of them is largest at
an end of the column's range or at a knot, and the columns can be taken one at a time.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from dagnorm._common.arrays import Floats, Mask
from dagnorm.network.flat.maps import Map
from dagnorm.tabular.features.columns import YEAR, Date, Numeric, phase
from dagnorm.tabular.features.encoding import Encoding
from dagnorm.verification.regions import Boxes

_MISSING = 2.0  # the coordinate of a missing value, in a range whose own run from 0 to 1
_MOST_REMEMBERED = 2**23  # numbers
_PERIODS = {"weekday": 7, "season": YEAR, "hour": 1}


@dataclass(frozen=True)
class Span:
    """The values that a column may take: a list of ``marks``, or the range between two.

    A search gives it one coordinate: a position in the list, or the share of the way up the range.
    """

    marks: Floats
    is_list: bool = False
    missing: bool = False
    is_date: bool = False

    @property
    def last(self) -> float:
        """The greatest coordinate."""
        if self.is_list:
            return len(self.marks) - 1
        return _MISSING if self.missing else float(self.marks[0] < self.marks[1])

    def value(self, at: Floats) -> Floats:
        if self.is_list:
            return self.marks[at.astype(int)]
        low, high = self.marks
        inner = low + at * (high / 2 - low / 2) * 2
        if self.is_date:  # whole seconds, which survive being written as dates
            inner = (inner * 86_400).round() / 86_400
        inner = np.where(at > 0, np.where(at < 1, inner.clip(low, high), high), low)
        return np.where(at < _MISSING, inner, np.nan)

    def coordinate(self, values: Floats) -> Floats:
        if self.is_list:
            return np.searchsorted(self.marks, values).astype(float)
        low, high = self.marks / 2
        return np.nan_to_num((values / 2 - low) / (high - low or 1), nan=_MISSING)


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
    images: dict[tuple[Any, ...], Floats]  # shared by all the boxes of a search

    fills_ends = False

    @classmethod
    def of(cls, encoding: Encoding, spans: Sequence[Span]) -> Self:
        pieces, start = [], 0
        for j, (column, span) in enumerate(zip(encoding.columns, spans, strict=True)):
            for part in column.parts if isinstance(column, Date) else [column] * bool(column.size):
                if isinstance(part, Numeric):
                    knots = np.array([*sorted({part.low, part.high, *part.knots}), np.nan])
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
        self.low = np.where(self._lists | (self.low > 1), np.ceil(self.low), self.low)
        self.high = self._snapped(self.high)

    @cached_property
    def centre(self) -> Floats:
        return self._snapped((self.low + self.high) / 2)

    @property
    def cuts(self) -> Floats:
        return np.where(self._lists, self.centre + 0.5, np.where(self.high > 1, 1.5, self.centre))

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

    def image(self, map: Map) -> Floats:
        """Boxes share their columns' intervals, so each interval's part is worked out once."""
        form = np.zeros((len(self.low), len(self.spans) + 2, map.size))
        if len(self.images) * 3 * map.size > _MOST_REMEMBERED:
            self.images.clear()
        for at, piece in enumerate(self.pieces):
            j = piece.column
            for box, ends in enumerate(zip(self.low[:, j], self.high[:, j], strict=True)):
                if (key := (map, at, *ends)) not in self.images:
                    self.images[key] = self._piece_image(map, at, box)
                form[box, [0, j + 1, -1]] += self.images[key]
        return form

    def _piece_image(self, map: Map, at: int, box: int) -> Floats:
        """Return the middle, the slope and the error of the chord between a box's two ends."""
        piece, inside = self.pieces[at], self._inside[at][box]
        features = np.zeros((2 + inside.sum(), self.encoding.size))
        features[:2, piece.features] = self._at_ends[box, :, piece.features]
        features[2:, piece.features] = piece.at_knots[inside]
        values, span = map.forward(features), self.spans[piece.column]
        low, high = span.value(self._ends[box, :, piece.column]) / 2
        slope, places = np.zeros(map.size), np.zeros(len(values))
        if low < high and not (piece.period or span.is_list):
            shares = np.nan_to_num((piece.knots[inside] / 2 - low) / (high - low))
            slope, places = (values[1] - values[0]) / 2, 2 * np.append([0, 1], shares) - 1
        rest = values - places[:, None] * slope
        return np.array([(rest.max(0) + rest.min(0)) / 2, slope, np.ptp(rest, axis=0) / 2])

    def by_coordinate(self, looseness: Floats, c: Floats) -> Floats:
        """A date's cycles are maximised apart from its trend, which loosens the bound too."""
        charges = np.zeros_like(self.low)
        for piece, scores in self._scores(np.stack([c, -c], 1)):
            cycle = scores.max(2).sum(1) if piece.period else 0
            charges[:, piece.column] += looseness[:, piece.features].sum(1) + cycle
        return charges

    @cached_property
    def _lists(self) -> Mask:
        return np.array([span.is_list for span in self.spans])

    def _snapped(self, at: Floats) -> Floats:
        """Move coordinates down to the nearest that stand for a value."""
        return np.where(self._lists | (at > 1), np.floor(at), at)

    @cached_property
    def _ends(self) -> Floats:
        """Each box's two ends, shaped (boxes, 2, columns), leaving a missing value aside."""
        high = np.where(self._lists, self.high, self.high.clip(max=1))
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
            inside[:, -1] = span.missing & (self.high[:, piece.column] == _MISSING)
            found.append(inside)
        return found

    def _scores(self, c: Floats) -> Iterator[tuple[_Piece, Floats]]:
        """Yield each piece's part of ``c · features`` at the two ends, and then at its knots."""
        for piece, inside in zip(self.pieces, self._inside, strict=True):
            own = c[:, :, piece.features]
            at_knots = np.where(inside[:, None], own @ piece.at_knots.T, -np.inf)
            yield piece, np.concatenate([own @ self._at_ends[:, :, piece.features].mT, at_knots], 2)
