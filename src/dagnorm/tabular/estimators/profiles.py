"""How each column was distributed in training, and how new values differ from that.

A profile counts a column's rows in bins. New values are compared with it by Fisher's exact test,
and can be moved back to it, which shows what their shift does to the predictions.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dagnorm._common.arrays import Floats
from dagnorm._common.wording import format_number, quote_text
from dagnorm.certificates.display import as_percent
from dagnorm.tabular.features.columns import Categorical, Column, Date, Exposure, Ordered, number_of

Counts = NDArray[np.intp]

_EDGE_QUANTILES = 0, 0.01, 0.05, *np.arange(1, 10) / 10, 0.95, 0.99, 1
_ONE_WAY = 0.5  # A shift is told by its mean if this much of its movement is not cancelled out.


class Difference(NamedTuple):
    """How new values differ: the chance of that, the share of rows involved, and in words."""

    p_value: float
    size: float
    text: str


@dataclass(frozen=True)
class CategoryProfile:
    """The ``counts`` of the rows without a known level, and then of each level's."""

    counts: list[int]

    @property
    def rows(self) -> int:
        return sum(self.counts)

    def compare(self, column: Column, cells: Floats) -> Difference:
        assert isinstance(column, Categorical)
        before, after = np.array(self.counts), _counts(self._bins(cells), len(self.counts))
        p_values = _fisher(before, before.sum(), after, len(cells))
        moves = after / len(cells) - before / before.sum()
        names = ["unseen or rare levels"]
        names += ["missing" if level is None else quote_text(level) for level in column.levels]
        names += ["rare levels"]  # which older models pool
        k = int(moves.argmax())
        text = _share_text(names[k], before[k] / before.sum(), after[k] / len(cells))
        return Difference(_any_of(p_values), float(np.abs(moves).sum() / 2), text)

    def move_back(self, column: Column, cells: Floats, rng: np.random.Generator) -> Floats:
        return _rebalance(self._bins(cells), np.array(self.counts), rng).astype(float) - 1

    def _bins(self, cells: Floats) -> Counts:
        return np.minimum(cells.astype(np.intp) + 1, len(self.counts) - 1)


@dataclass(frozen=True)
class NumberProfile:
    """The ``counts`` and ``means`` of the values up to each of the ``edges``, and above the last.

    An older model file knows only the mean, so its profile has no edges and one bin.
    """

    edges: list[float]
    counts: list[int]
    means: list[float]
    missing: int

    @classmethod
    def fit(cls, cells: Floats) -> NumberProfile | None:
        known = np.sort(cells[~np.isnan(cells)])
        if not len(known):
            return None
        edges = np.unique(known[(np.array(_EDGE_QUANTILES) * (len(known) - 1)).astype(np.intp)])
        bins = np.split(known, np.searchsorted(known, edges, side="right"))
        means = [_mean(values) for values in bins]
        return cls(edges.tolist(), [*map(len, bins)], means, len(cells) - len(known))

    @property
    def rows(self) -> int:
        return sum(self.counts) + self.missing

    @property
    def mean(self) -> float:
        return float(np.array(self.counts) / sum(self.counts) @ self.means)

    def compare(self, column: Column, cells: Floats) -> Difference:
        known, rows = cells[~np.isnan(cells)], self.rows
        missing = len(cells) - len(known)
        before, after = self.missing / rows, missing / len(cells)
        gaps = Difference(
            _any_of(_fisher(np.array([self.missing]), rows, np.array([missing]), len(cells))),
            abs(after - before),
            _share_text("missing", before, after),
        )
        if not len(known):
            return gaps
        compare_values = self._compare_bins if self.edges else self._compare_means
        clearer = min(gaps, compare_values(column, known), key=lambda it: (it.p_value, -it.size))
        return clearer._replace(p_value=min(2 * clearer.p_value, 1.0))

    def move_back(self, column: Column, cells: Floats, rng: np.random.Generator) -> Floats:
        """Give each value the training value of the same rank, and restore the share of gaps."""
        counts, means = np.array(self.counts), np.array(self.means)
        moved, was_missing = cells.copy(), np.isnan(cells)
        known = cells[~was_missing]
        if self.edges:
            order = np.lexsort((rng.random(len(known)), known))  # ties fall at random
            ranks = (np.argsort(order) + 0.5) / len(known)
            bins = np.searchsorted(counts.cumsum() / counts.sum(), ranks)
            stays = bins == np.searchsorted(self.edges, known)
            moved[~was_missing] = np.where(stays, known, means[bins])
        else:
            moved[~was_missing] = known + (self.mean - _mean(known))
        moved[was_missing] = rng.choice(means, was_missing.sum(), p=counts / counts.sum())
        wanted = np.array([counts.sum(), self.missing])
        moved[_rebalance(was_missing.astype(np.intp), wanted, rng) == 1] = np.nan
        return moved

    def _compare_bins(self, column: Column, known: Floats) -> Difference:
        """Compare the shares of the values up to each edge."""
        rows = sum(self.counts)
        before = np.cumsum(self.counts[:-1])
        after = _counts(np.searchsorted(self.edges, known), len(self.counts)).cumsum()[:-1]
        moves = after / len(known) - before / rows
        k = int(np.abs(moves).argmax())
        if abs(moves.sum()) >= _ONE_WAY * np.abs(moves).sum():
            text = _mean_text(column, self.mean, _mean(known))
        else:  # The spread or the shape has changed, so name the tail that changed most.
            edge, shares = _value_text(column, self.edges[k]), (before / rows, after / len(known))
            if shares[0][k] <= 0.5:
                text = _share_text(f"values up to {edge}", shares[0][k], shares[1][k])
            else:
                text = _share_text(f"values above {edge}", 1 - shares[0][k], 1 - shares[1][k])
        return Difference(_any_of(_fisher(before, rows, after, len(known))), abs(moves[k]), text)

    def _compare_means(self, column: Column, known: Floats) -> Difference:
        """Compare the means by a z-test, on a scale where the training range has the width 1."""
        assert isinstance(column, Ordered)
        low, high = number_of(column).ends
        scaled = (known.clip(low, high) - self.mean) / (high - low)
        move = abs(float(scaled.mean()))
        # A few rows may all miss a rare value. Training's variance is then up to the move itself.
        variance = max(float(scaled.var()), move) * (1 / len(known) + 1 / sum(self.counts))
        p_value = math.erfc(move / math.sqrt(2 * variance)) if move else 1.0
        return Difference(p_value, move, _mean_text(column, self.mean, _mean(known)))


Profile = CategoryProfile | NumberProfile


def fit_profile(column: Column, cells: Floats) -> Profile | None:
    """Return the profile of a column's training values, or None if the model does not read it."""
    if isinstance(column, Categorical):
        bins = np.minimum(cells.astype(np.intp) + 1, column.size)
        return CategoryProfile(_counts(bins, column.size + 1).tolist())
    return NumberProfile.fit(cells) if isinstance(column, Ordered | Exposure) else None


def profiles_from_json(
    stored: list[dict[str, Any] | None], columns: Sequence[Column]
) -> tuple[Profile | None, ...]:
    """Undo ``asdict`` for each column's profile. Raise ValueError if one does not fit."""
    profiles: list[Profile | None] = []
    for fields, column in zip(stored, columns, strict=True):
        if fields is None:
            profiles.append(None)
            continue
        if isinstance(column, Categorical):
            profiles.append(CategoryProfile(**fields))
            sizes = {column.size + 1}
        else:
            profiles.append(NumberProfile(**fields))
            sizes = {len(fields["edges"]) + 1, len(fields["means"])}
        if sizes != {len(fields["counts"])}:
            raise ValueError("a profile does not fit its column")
    return tuple(profiles)


def _counts(bins: Counts, size: int) -> Counts:
    return np.bincount(bins, minlength=size)


def _mean(values: Floats) -> float:
    """Return the mean without overflow, or 0 for no values."""
    return float((values / max(len(values), 1)).sum())


def _fisher(before: Counts, rows_before: int, after: Counts, rows_after: int) -> Floats:
    """Return the two-sided p-values of Fisher's exact test, for each pair of counts."""
    from scipy.stats import hypergeom

    draw = rows_before + rows_after, before + after, rows_after
    return 2 * np.minimum(hypergeom.cdf(after, *draw), hypergeom.sf(after - 1, *draw))


def _any_of(p_values: Floats) -> float:
    """Return one p-value for several tests, by Bonferroni's rule."""
    return min(len(p_values) * float(p_values.min()), 1.0)


def _rebalance(bins: Counts, wanted: Counts, rng: np.random.Generator) -> Counts:
    """Move as few rows as possible to other bins, so that the bins have the ``wanted`` shares."""
    shares = _counts(bins, len(wanted)) / len(bins)
    surplus = shares - wanted / wanted.sum()
    lacking = np.maximum(-surplus, 0)
    if not lacking.any():
        return bins
    leaves = rng.random(len(bins)) * shares[bins] < surplus[bins]
    return np.where(leaves, rng.choice(len(wanted), len(bins), p=lacking / lacking.sum()), bins)


def _share_text(what: str, before: float, after: float) -> str:
    return f"{what} from {as_percent(before, digits=2)} to {as_percent(after, digits=2)} of rows"


def _mean_text(column: Column, before: float, after: float) -> str:
    digits = 3
    while digits < 15 and format_number(before, digits - 1) == format_number(after, digits - 1):
        digits += 1
    return (
        f"mean from {_value_text(column, before, digits)} to {_value_text(column, after, digits)}"
    )


def _value_text(column: Column, value: float, digits: int = 3) -> str:
    if isinstance(column, Date):
        return str(np.datetime64(int(value // 1), "D"))
    return format_number(value, digits)
