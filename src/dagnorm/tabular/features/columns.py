"""How one column of a table becomes features, which lie in [−1, 1] on the training rows.

Each kind of column *reads* a column that `dagnorm.io.tables` has typed into an array of numbers,
and describes its features. ``layout.py`` computes them, for all columns at once.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import numpy as np
import pandas as pd
from scipy.special import bdtrc

from dagnorm._common.arrays import Floats
from dagnorm._common.document import format_count
from dagnorm._common.errors import DagnormError, notify
from dagnorm._common.wording import row_name
from dagnorm.io.tables.categories import Spelled, factorize_spellings, spelling
from dagnorm.io.tables.date_formats import Moments
from dagnorm.io.tables.dates import in_days
from dagnorm.io.tables.schema import Kind

MOST_CATEGORIES = 256
_FENCE = 3  # a value is extreme this many widths outside the middle nine tenths
YEAR = 365.2425  # days
_MOST_QUOTED_LEVELS = 3
_UNLIKELY = 0.01  # a count of unknown categories gets a notice if its chance is below this


@dataclass(frozen=True)
class Numeric:
    """A number, with ``fill`` in place of a missing one.

    Its first feature runs from −1 at ``low`` to 1 at ``high``, and is flat up to the `ends`. One
    ramp from −1 to 1 follows between each two ``knots``, and then, if it is ``flagged``, a 1 where
    the value is missing.

    Attributes:
        stops, anchors: Empty, or one value for each of the `ends`. From an end out to its stop,
            every feature continues at its mean slope between that end and its anchor, which is a
            knot or the other end. The network is the same, so its monotone directions and its
            Lipschitz bounds hold there too.
        is_trend: Whether it rises with time, so that values up to the upper stop are expected.
    """

    kind: ClassVar[Kind] = "number"
    name: str
    low: float
    high: float
    fill: float
    flagged: bool = False
    knots: tuple[float, ...] = ()
    stops: tuple[float, ...] = ()
    anchors: tuple[float, ...] = ()
    is_trend: bool = False

    @classmethod
    def fit(cls, name: str, values: Floats) -> Numeric:
        """Span the bulk of the values. Extreme ones get a ramp, so that they squash nothing."""
        known = np.sort(values[~np.isnan(values)])
        first, middle, last = _quantiles(known, 0.05, 0.5, 0.95)
        if first == last:
            first, last = _quantiles(np.unique(known), 0.05, 0.95)
        reach = _FENCE * (last - first)
        bulk = known[(known >= first - reach) & (known <= last + reach)]
        has_gaps = len(known) < len(values)
        column = cls(name, float(bulk[0]), float(bulk[-1]), fill=middle, flagged=has_gaps)
        return column.with_knots(known[[0, -1]])

    @property
    def size(self) -> int:
        return 1 + len(self.knots[1:]) + self.flagged

    @cached_property
    def ends(self) -> tuple[float, float]:
        """The least and the greatest value in training, or the declared range."""
        return min((self.low, *self.knots[:1])), max((self.high, *self.knots[-1:]))

    @property
    def bends(self) -> Floats:
        """The values between which every feature is linear. None moves beyond the outermost."""
        return np.unique([self.low, self.high, *self.knots, *self.stops])

    @property
    def expected_range(self) -> tuple[float, float]:
        """The `ends`, or for a trend the values up to its upper stop."""
        return (self.ends[0], self.stops[1]) if self.is_trend else self.ends

    @property
    def is_span(self) -> bool:
        """Whether it has ramps, and its first feature is linear between their knots too."""
        return self.low in self.knots and self.high in self.knots

    def with_knots(self, more: Iterable[float]) -> Numeric:
        knots = np.unique([self.low, self.high, *self.knots, *more])
        return replace(self, knots=tuple(knots.tolist()) if len(knots) > 2 else ())

    def with_ramps(self, values: Floats, count: int) -> Numeric:
        """Add about ``count`` ramps: one for each step between few values, or else by quantiles."""
        known = np.sort(values[~np.isnan(values)]).clip(*self.ends)
        distinct = np.unique(known)
        if len(distinct) <= count + 1:
            return self.with_knots(distinct)
        return self.with_knots(_quantiles(known, *np.linspace(0, 1, count + 1)))

    def merge(self, other: Ordered) -> Numeric:
        """Add the knots of another refinement of this column."""
        assert isinstance(other, Numeric)
        return self.with_knots(other.knots)

    def convert(self, weights: Floats, finer: Ordered) -> Floats:
        """Return weights on the features of a column with more knots that give the same sums."""
        assert isinstance(finer, Numeric)
        converted = np.zeros((len(weights), finer.size))
        converted[:, 0] = weights[:, 0]
        if self.knots:
            old, new = np.array(self.knots) / 2, np.array(finer.knots) / 2
            # Each new ramp takes the share of the old ramp's weight that it has of its width.
            within = np.searchsorted(old, new[:-1], side="right") - 1
            shares = np.diff(new) / np.diff(old)[within]
            converted[:, 1 : len(new)] = weights[:, 1 + within] * shares
        if self.flagged:
            converted[:, -1] = weights[:, -1]
        return converted

    def read(self, cells: pd.Series | Floats) -> Floats:
        values = np.asarray(cells)
        if not self.flagged and (missing := np.count_nonzero(np.isnan(values))):
            _note_missing(self.name, int(missing), f"{self.fill:g}")
        return values

    def beyond(self, values: Floats) -> Floats:
        """Return how far each value lies outside the expected range, as a share of its width."""
        low, high = self.expected_range
        if low == high:
            return (np.abs(values - low) > 0).astype(float)
        with np.errstate(over="ignore"):
            distances = np.maximum(low - values, values - high).clip(0)
            return np.nan_to_num(distances / 2 / (high / 2 - low / 2))

    def line_at_knots(self) -> Floats:
        """Return the first feature's value at each knot."""
        knots = np.array(self.knots)
        return _ramp(knots, self.low, self.high) if self.low < self.high else np.zeros(len(knots))

    def moves_past_ends(self) -> Floats:
        """Return how far each feature moves from each end to its stop, shaped (2, features)."""
        moves = np.zeros((2, self.size))
        if self.stops:
            lows, highs = np.array([(self.low, self.high), *itertools.pairwise(self.knots)]).T
            ends, anchors, stops = np.array([self.ends, self.anchors, self.stops])[:, :, None]
            inside = _ramp(ends, lows, highs) - _ramp(anchors, lows, highs)
            moves[:, : len(lows)] = inside * (_share(stops, anchors, ends) - 1)
        return moves

    def lipschitz(self, masses: Floats) -> float:
        """Bound the slope per unit, given the bound for each feature.

        A column with one value has no slope. What moves the prediction is that it is missing.
        """
        if self.ends[0] == self.ends[1]:
            return float(masses[-1]) if self.flagged else 0.0
        ramps = masses[1 : len(self.knots)] / np.diff(np.array(self.knots) / 2)
        line = masses[0] / (self.high / 2 - self.low / 2) if self.low < self.high else 0
        return float(line + ramps.max(initial=0))

    def slopes(self) -> Floats | None:
        """Return how far each feature moves on each piece between two bends, as (pieces, features).

        Every column has this method. One whose values have no order returns None.
        """
        bends = np.unique([self.low, self.high, *self.knots]) / 2
        starts, stops = np.array([(self.low, self.high), *itertools.pairwise(self.knots)]).T / 2
        inside = (starts <= bends[:-1, None]) & (bends[1:, None] <= stops)
        moves = np.zeros((len(bends) - 1, self.size))
        np.divide(
            np.diff(bends)[:, None], stops - starts, out=moves[:, : len(starts)], where=inside
        )
        return 2 * moves


@dataclass(frozen=True)
class Categorical:
    """One feature for each of ``levels``, and a last one for all ``pooled`` levels, if any.

    A feature is 1 in its rows. None stands for missing, and any other category has only zeros.
    A fit ends without pooled levels, but older model files have them.

    Attributes:
        rare_share: The share of the training rows whose levels were too rare to be kept.
    """

    kind: ClassVar[Kind] = "category"
    name: str
    levels: tuple[str | None, ...]
    pooled: tuple[str | None, ...] = ()
    rare_share: float = 0.0

    @classmethod
    def fit(cls, name: str, cells: pd.Series) -> Categorical:
        codes, spellings = factorize_spellings(cells)
        totals: Counter[str | None] = Counter()
        for level, count in zip(spellings, np.bincount(codes).tolist(), strict=False):
            totals[level] += count
        # The commonest come first. Ties are in alphabetical order, with the missing one last.
        present = [level for level, count in totals.items() if count > 0]
        levels = sorted(present, key=lambda level: (-totals[level], level is None, level or ""))
        return cls(name, tuple(levels[:MOST_CATEGORIES]), tuple(levels[MOST_CATEGORIES:]))

    @classmethod
    def declared(cls, name: str, levels: Iterable[object]) -> Categorical:
        return cls(name, tuple(dict.fromkeys(map(spelling, levels))))

    @property
    def size(self) -> int:
        return len(self.levels) + bool(self.pooled)

    def positions(self, levels: Iterable[str | None]) -> Floats:
        """Return the position of each among the levels and then the pooled ones, or −1."""
        known = self._position_by_level
        return np.array([known.get(level, -1) for level in levels], float)

    def read(self, cells: pd.Series | Spelled) -> Floats:
        codes, spellings = cells if isinstance(cells, Spelled) else factorize_spellings(cells)
        values = self.positions(spellings)[codes]
        if len(unseen := codes[values < 0]):
            self._note_unseen(Spelled(unseen, spellings), len(codes))
        return values

    def lipschitz(self, masses: Floats) -> float:
        """Bound the change from one category to another, which moves two features by 1."""
        return float(np.sort(masses)[-2:].sum())

    def slopes(self) -> Floats | None:
        return None

    @cached_property
    def _position_by_level(self) -> dict[str | None, int]:
        return {level: i for i, level in enumerate(self.levels + self.pooled)}

    def _note_unseen(self, unseen: Spelled, all_rows: int) -> None:
        rows = format_count(len(unseen.codes), "row")
        if self.rare_share:
            # Some unknown categories are expected. They may be personal, so none is quoted.
            if bdtrc(len(unseen.codes) - 1, all_rows, self.rare_share) < _UNLIKELY:
                notify(
                    f"Column {self.name!r} has a rare or unseen category in {rows}, which adds "
                    "nothing."
                )
            return
        levels = dict.fromkeys(unseen.spellings[code] for code in np.unique(unseen.codes))
        found = [repr(level) for level in levels if level is not None]
        if None in levels:
            found.append("(missing)")
        quoted = ", ".join(found[:_MOST_QUOTED_LEVELS])
        if len(found) > _MOST_QUOTED_LEVELS:
            quoted += " and more"
        notify(
            f"Column {self.name!r} has an unseen category in {rows}, which adds nothing: {quoted}."
        )


@dataclass(frozen=True)
class Ordinal(Categorical):
    """Categories whose ``levels`` rise, with None last if it is among them.

    A level's feature is 1 from that level up, and −1 below it. Each feature therefore rises with
    the level, as a monotonic constraint needs. A missing category has only its own feature.
    """

    ordered: bool = True  # tells it from other categories in a model file

    def features_by_level(self) -> Floats:
        """Return a row of features for each level, and a last one for an unseen category."""
        features, ranks = np.eye(self.size + 1, self.size), self._ranks
        features[:ranks, :ranks] = 2 * np.tri(ranks) - 1
        return features

    def lipschitz(self, masses: Floats) -> float:
        """Bound the change from one category to another, which moves each feature by at most 2."""
        return 2 * float(masses.sum())

    def slopes(self) -> Floats | None:
        return 2 * np.eye(self.size)[1 : self._ranks]

    @property
    def _ranks(self) -> int:
        return len(self.levels) - (None in self.levels)


def phase(part: str, values: Floats) -> Floats:
    """Return one aspect of dates, which are given as days since 1970."""
    if part == "weekday":
        return (np.floor(values) + 3) % 7  # Monday is 0
    if part == "season":
        return values % YEAR
    if part == "hour":
        return values % 1
    return values


@dataclass(frozen=True)
class Date:
    """A date, as one `Numeric` for each `phase` that the training dates went through.

    The first of the ``parts`` is the trend. The others are named weekday, season and hour.
    """

    kind: ClassVar[Kind] = "date"
    name: str
    parts: tuple[Numeric, ...]

    @classmethod
    def fit(cls, name: str, values: Floats) -> Date:
        trend, known = Numeric.fit("trend", values), values[~np.isnan(values)]
        parts = [trend]
        for part, least_span, knots in (
            ("weekday", 14, np.arange(7.0)),
            ("season", YEAR, np.linspace(0, YEAR, 13)),
            ("hour", 2, np.linspace(0, 1, 9)),
        ):
            if np.ptp(known) >= least_span and np.ptp(phase(part, known)):
                fill = float(phase(part, np.array(trend.fill)))
                parts.append(Numeric(part, 0.0, float(knots[-1]), fill).with_knots(knots))
        return cls(name, tuple(parts))

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    def with_ramps(self, values: Floats, count: int) -> Date:
        finer = (part.with_ramps(phase(part.name, values), count) for part in self.parts)
        return replace(self, parts=tuple(finer))

    def merge(self, other: Ordered) -> Date:
        assert isinstance(other, Date)
        return replace(self, parts=tuple(map(Numeric.merge, self.parts, other.parts)))

    def convert(self, weights: Floats, finer: Ordered) -> Floats:
        assert isinstance(finer, Date)
        pieces = np.split(weights, np.cumsum([part.size for part in self.parts])[:-1], axis=1)
        return np.hstack(list(map(Numeric.convert, self.parts, pieces, finer.parts)))

    def read(self, cells: pd.Series | Moments) -> Floats:
        trend, values = self.parts[0], in_days(cells)
        if not trend.flagged and (missing := np.count_nonzero(np.isnan(values))):
            _note_missing(self.name, int(missing), str(np.datetime64(int(trend.fill // 1), "D")))
        return values

    def beyond(self, values: Floats) -> Floats:
        return self.parts[0].beyond(values)

    def lipschitz(self, masses: Floats) -> float:
        """Bound the change from any date to any other.

        That moves each feature by at most 2, or more where the trend is continued.
        """
        trend = self.parts[0]
        further = np.abs(trend.moves_past_ends()).sum(axis=0)
        return float(2 * masses.sum() + further @ masses[: trend.size])

    def slopes(self) -> Floats | None:
        """A date has an order only if it has no cycles, such as the weekday."""
        return self.parts[0].slopes() if len(self.parts) == 1 else None


@dataclass(frozen=True)
class Unused:
    """A column without features, such as one that was empty in training. Any cell will do."""

    size: ClassVar[int] = 0
    name: str
    kind: Kind = "category"

    def read(self, cells: pd.Series | Floats) -> Floats:
        return np.broadcast_to(np.nan, len(cells))

    def lipschitz(self, masses: Floats) -> float:
        return 0.0

    def slopes(self) -> Floats | None:
        return np.zeros((0, 0))


@dataclass(frozen=True)
class Exposure(Unused):
    """A column of positive numbers that multiply the prediction. It has no features."""

    kind: Kind = "number"
    multiplies: bool = True  # tells it from an unused column in a model file
    low: float = 1.0  # the least and the greatest in the table that was fitted
    high: float = 1.0

    def read(self, cells: pd.Series | Floats) -> Floats:
        values = np.asarray(cells)
        if (wrong := ~(values > 0)).any():
            first = int(wrong.argmax())
            found = "none" if np.isnan(values[first]) else f"{values[first]:g}"
            raise DagnormError(
                f"The exposure {self.name!r} must be above 0, and {row_name(cells, first)} has "
                f"{found}. Correct or drop such rows ({wrong.sum():,} in all)."
            )
        return values


Ordered = Numeric | Date
"""The columns that have a range, and can take ramps."""
Column = Numeric | Date | Categorical | Unused


def number_of(column: Ordered) -> Numeric:
    """Return the number itself, or a date's trend."""
    return column.parts[0] if isinstance(column, Date) else column


def with_number(column: Ordered, number: Numeric) -> Ordered:
    """Replace what `number_of` returns. A date keeps its cycles."""
    if isinstance(column, Date):
        return replace(column, parts=(number, *column.parts[1:]))
    return number


def _note_missing(name: str, rows: int, fill: str) -> None:
    """Give notice of missing values in a column that had none in training."""
    notify(f"Column {name!r} is missing in {format_count(rows, 'row')}, read as {fill}.")


def _quantiles(ordered: Floats, *shares: float) -> list[float]:
    return [float(ordered[round(share * (len(ordered) - 1))]) for share in shares]


def _ramp(values: Floats, low: float | Floats, high: float | Floats) -> Floats:
    """Rise from −1 at ``low`` to 1 at ``high``, and stay flat beyond."""
    return _share(values, low, high).clip(0, 1) * 2 - 1


def _share(values: Floats, start: float | Floats, stop: float | Floats) -> Floats:
    """Return the straight line that is 0 at ``start`` and 1 at ``stop``."""
    # Halving first keeps the width of any finite range finite.
    with np.errstate(over="ignore"):
        return (values / 2 - start / 2) / (stop / 2 - start / 2)
