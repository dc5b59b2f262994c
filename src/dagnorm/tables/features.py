"""How one column of a table becomes features in [−1, 1]."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from dagnorm.arrays import Floats
from dagnorm.document import counted
from dagnorm.errors import notify
from dagnorm.tables.cells import numbers, spelled, spelling

MOST_CATEGORIES = 256


@dataclass(frozen=True)
class Numeric:
    """A number, clipped to ``[low, high]``, with ``fill`` in place of a missing one.

    Its first feature runs from −1 at ``low`` to 1 at ``high``. One ramp from −1 to 1 follows
    between each two ``knots``, and then, if it is ``flagged``, a 1 where the value is missing.
    """

    name: str
    low: float
    high: float
    fill: float
    flagged: bool = False
    knots: tuple[float, ...] = ()

    @classmethod
    def fit(cls, name: str, cells: pd.Series) -> Numeric:
        values = numbers(name, cells)
        known = values[~np.isnan(values)]
        if not len(known):
            return cls(name, 0.0, 0.0, 0.0, flagged=True)
        middle = float(np.quantile(known, 0.5, method="nearest"))
        return cls(name, float(known.min()), float(known.max()), middle, len(known) < len(values))

    @property
    def size(self) -> int:
        return 1 + len(self.knots[1:]) + self.flagged

    def with_ramps(self, values: Floats, count: int) -> Numeric:
        """Put up to ``count`` ramps between the quantiles of the values."""
        known = values[~np.isnan(values)] if self.low < self.high else [self.low]
        knots = np.unique(np.quantile(known, np.linspace(0, 1, count + 1), method="nearest"))
        return replace(self, knots=tuple(knots.tolist()) if len(knots) > 2 else ())

    def read(self, cells: pd.Series) -> Floats:
        values = numbers(self.name, cells)
        if not self.flagged and (missing := int(np.isnan(values).sum())):
            rows = counted(missing, "row")
            notify(f"Column {self.name!r} is missing in {rows}, read as {self.fill:g}.")
        return values

    def write(self, values: Floats, out: Floats) -> None:
        """Fill ``out`` (features, rows). The first feature still passes ±1 outside the range."""
        missing = np.isnan(values)
        values = np.where(missing, self.fill, values)
        out[0] = _stretched(values, self.low, self.high) if self.low < self.high else 0
        if self.knots:
            knots = np.array(self.knots)[:, None]
            out[1 : len(knots)] = _stretched(values, knots[:-1], knots[1:]).clip(-1, 1)
        if self.flagged:
            out[-1] = missing

    def lipschitz(self, masses: Floats) -> float:
        """Bound the slope per unit of the column, given the bound for each of its features."""
        if self.low == self.high:
            return 0.0
        ramps = masses[1 : len(self.knots)] / np.diff(np.array(self.knots) / 2)
        return float(masses[0] / (self.high / 2 - self.low / 2) + ramps.max(initial=0))


@dataclass(frozen=True)
class Categorical:
    """One feature for each of ``levels``, which is 1 in its rows. None stands for missing."""

    name: str
    levels: tuple[str | None, ...]

    @classmethod
    def fit(cls, name: str, cells: pd.Series) -> Categorical:
        codes, spellings = spelled(cells)
        counts = np.bincount(codes, minlength=len(spellings)).tolist()
        totals: dict[str | None, int] = {}
        for level, count in zip(spellings, counts, strict=True):
            totals[level] = totals.get(level, 0) + count
        levels = sorted(filter(totals.get, totals), key=lambda k: (-totals[k], k is None, k or ""))
        return cls(name, tuple(levels[:MOST_CATEGORIES]))

    @classmethod
    def declared(cls, name: str, levels: Iterable[Any]) -> Categorical:
        return cls(name, tuple(dict.fromkeys(map(spelling, levels))))

    @property
    def size(self) -> int:
        return len(self.levels)

    def read(self, cells: pd.Series) -> Floats:
        """Return each row's position among the levels, or −1."""
        codes, spellings = spelled(cells)
        positions = {level: i for i, level in enumerate(self.levels)}
        values = np.array([positions.get(level, -1) for level in spellings], float)[codes]
        if len(unseen := codes[values < 0]):
            found = [spellings[code] for code in np.unique(unseen)[:4]]
            shown = ["(missing)" if level is None else repr(level) for level in found[:3]]
            notify(
                f"Column {self.name!r} has an unseen category in {counted(len(unseen), 'row')}, "
                f"encoded as zeros: {', '.join(shown)}{' and more' * (len(found) > 3)}."
            )
        return values

    def write(self, values: Floats, out: Floats) -> None:
        out[:] = values == np.arange(self.size)[:, None]

    def lipschitz(self, masses: Floats) -> float:
        """Bound the change from one category to another, which moves two features by 1."""
        return float(np.sort(masses)[-2:].sum())


Column = Numeric | Categorical


def _stretched(values: Floats, low: Any, high: Any) -> Floats:
    # Halving first keeps the width of any finite range finite.
    with np.errstate(over="ignore"):
        return ((values / 2 - low / 2) / (high / 2 - low / 2) * 2 - 1).clip(-2, 2)
