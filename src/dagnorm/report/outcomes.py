"""Actual and expected totals over groups of the scored rows, per unit of exposure."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dagnorm._common.arrays import Floats
from dagnorm.report.fit_results import MOST_LARGE_LABELS, FitResults

Rows = NDArray[np.intp]

# A label is very large if it passes both this multiple of the ordinary ones and this share of
# the total.
_LARGE_MULTIPLE, _LARGE_SHARE = 2, 0.03


@dataclass(frozen=True)
class Outcomes:
    """One entry for each scored row, times its weight. Of two classes, the rarer counts as 1.

    Attributes:
        capped: The ``actual`` labels, with the few very large ones cut down.
        exposure: It is 1 if the model has none.
        variance: Of a label around its prediction, for rates and chances on independent rows.
    """

    actual: Floats
    capped: Floats
    expected: Floats
    exposure: Floats
    variance: Floats | None

    @classmethod
    def of(cls, fit: FitResults) -> Outcomes:
        actual, expected = fit.y, fit.predictions["network"][:, 0]
        if fit.rarer is not None:
            actual = (fit.y == fit.rarer.position).astype(float)
            expected = fit.predictions["network"][:, fit.rarer.position]
        capped = actual if fit.classes else cap_large_labels(actual)

        variance = None
        if fit.has_margins and fit.rarer is not None:
            variance = fit.weights**2 * expected * (1 - expected)
        elif fit.has_margins and fit.power is not None:
            variance = fit.weights**2 * fit.exposure * (expected / fit.exposure) ** fit.power
            dispersion = np.sum((fit.weights * (capped - expected)) ** 2) / variance.sum()
            variance = dispersion * variance
        weighted = fit.weights * np.array([actual, capped, expected, fit.exposure])
        return cls(weighted[0], weighted[1], weighted[2], weighted[3], variance)

    @property
    def large_labels(self) -> int:
        return int(np.count_nonzero(self.capped < self.actual))

    def rates(self, values: Floats, groups: list[Rows]) -> Floats:
        """Return each group's total of the values, per unit of its exposure."""
        return np.array([values[rows].sum() / self.exposure[rows].sum() for rows in groups])

    def margins(self, groups: list[Rows]) -> Floats:
        """Return two standard errors of each group's actual rate, if the model is right, or 0."""
        if self.variance is None:
            return np.zeros(len(groups))
        exposures = np.array([self.exposure[rows].sum() for rows in groups])
        return 2 * np.sqrt([self.variance[rows].sum() for rows in groups]) / exposures

    def tenths(self) -> list[Rows]:
        """Split the exposure into ten equal parts, from the lowest predicted rate up.

        A row is never split, so few rows give fewer parts.
        """
        counted = np.flatnonzero(self.exposure)
        # Dividing by the exposure leaves rounding noise, which must not rank rows that are tied.
        fractions, exponents = np.frexp(self.expected[counted] / self.exposure[counted])
        rates = np.ldexp(fractions.round(12), exponents)
        rows = counted[rank_rows(rates)[::-1]]
        middles = np.cumsum(self.exposure[rows]) - self.exposure[rows] / 2
        tenth = np.floor(10 * middles / self.exposure.sum())
        return [rows[tenth == k] for k in np.unique(tenth)]


def rank_rows(predictions: Floats) -> Rows:
    """Return the rows from the highest prediction down. Ties are in random order."""
    shuffled = np.random.default_rng(0).permutation(len(predictions))
    return shuffled[np.argsort(-predictions[shuffled], kind="stable")]


def cap_large_labels(y: Floats) -> Floats:
    """Cut down the few amounts that would each decide a group's total."""
    if y.min() < 0 or np.count_nonzero(y) <= MOST_LARGE_LABELS:
        return y
    ordinary = np.sort(y)[-MOST_LARGE_LABELS - 1]
    ordinary_total = np.minimum(y, ordinary).sum()
    return np.minimum(y, max(_LARGE_MULTIPLE * ordinary, _LARGE_SHARE * ordinary_total))
