"""The thresholds of intervals and sets, from the scores of rows not used for training or tuning."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from dagnorm._common.arrays import Floats
from dagnorm._common.errors import DagnormError
from dagnorm.bounds.arguments import number
from dagnorm.tabular.targets import ManyClasses, Target

_KEPT = 4096  # scores in each stratum
_FEWEST_OWN_ROWS = 10  # classes that expect fewer calibration rows share one stratum
# A model file keeps the thresholds of this many coverages, or of one for each 50 rows if more.
_FEWEST_SAVED, _ROWS_PER_SAVED_SCORE = 5, 50
# The coverages whose thresholds a model file keeps, in thousandths, the most usual first.
_USUAL_COVERAGES = (900, 950, 800, 990, 500, 850, 750, 700, 975, 600, 980, 995, 999)
_SAVED_COVERAGES = tuple(dict.fromkeys([*_USUAL_COVERAGES, *range(990, 0, -10)]))


@dataclass(frozen=True, eq=False)
class Calibration:
    """Conformal ``scores``, sorted within their ``strata``, with their ``ranks`` there from 1 up.

    Stratum 0 holds every row. A classifier also has one for each class, or for all rare classes
    together, and ``column_strata`` names the one that serves each column of the predictions.

    A stratum keeps 4,096 scores at most, which lie closest together at the top. A rank that was
    dropped is answered by the next one kept, which only widens the result.
    """

    scores: Floats
    ranks: Floats
    strata: Floats
    column_strata: Floats

    @classmethod
    def fit(
        cls, target: Target, predictions: Floats, reach: Floats | None, y: Floats
    ) -> Calibration:
        scores = target.conformal_scores(predictions, reach, y)
        by_stratum = {0: scores}
        column_strata = np.zeros((1, 1))
        if isinstance(target, ManyClasses):
            has_own = target.shares * len(y) >= _FEWEST_OWN_ROWS
            class_strata = np.where(has_own, 1 + np.cumsum(has_own), 1)
            is_known = y >= 0
            row_strata = class_strata[y[is_known].astype(np.intp)]
            for stratum in np.unique(row_strata):
                by_stratum[stratum] = scores[is_known][row_strata == stratum]
            column_strata = class_strata[None].astype(float)
            if not is_known.all():
                # A class that the model lacks is never covered, and the others must make up for
                # it. So each class must also reach the threshold of stratum 0.
                column_strata = np.vstack([column_strata, np.zeros(len(class_strata))])

        parts = []
        for stratum, own in by_stratum.items():
            ranks = _kept_ranks(len(own))
            parts.append([np.sort(own)[ranks - 1], ranks, np.full(len(ranks), stratum)])
        kept_scores, kept_ranks, strata = np.hstack(parts).astype(float)
        return cls(kept_scores, kept_ranks, strata, column_strata)

    def __post_init__(self) -> None:
        """Check the arrays, which may come from a damaged file."""
        same = np.diff(self.strata) == 0
        if not (
            self.scores.ndim == 1
            and self.scores.shape == self.ranks.shape == self.strata.shape != (0,)
            and self.strata[0] == 0
            and (self.scores >= 0).all()
            and (self.scores[1:] >= self.scores[:-1])[same].all()
            and (np.diff(self.ranks) >= 1)[same].all()
            and np.isfinite(self.ranks).all()
        ):
            raise ValueError("the calibration is not a list of sorted scores with their ranks")

    def count_twice(self) -> Calibration:
        """Keep every threshold, and let the largest score answer the coverages of twice the rows.

        Those have no guarantee. It is for one stratum of rows in an order, which have none anyway.
        """
        ranks = 2 * self.ranks
        ranks[-1] += 1  # so that n + 1 doubles
        return replace(self, ranks=ranks)

    def thin(self) -> Calibration:
        """Keep only the largest score and the thresholds of the usual coverages.

        Whoever knows a row but for one cell can compute its possible scores and look them up, so a
        model file holds the scores of few rows.
        """
        kept: list[int] = []
        for stratum in np.unique(self.strata):
            own = np.flatnonzero(self.strata == stratum)
            rows = int(self.ranks[own[-1]])
            coverages = _SAVED_COVERAGES[: max(_FEWEST_SAVED, rows // _ROWS_PER_SAVED_SCORE)]
            ranks = [min(math.ceil((rows + 1) * it / 1000), rows) for it in coverages]
            kept.extend(own[np.unique(np.searchsorted(self.ranks[own], [*ranks, rows]))])
        return replace(
            self, scores=self.scores[kept], ranks=self.ranks[kept], strata=self.strata[kept]
        )

    def thresholds(self, coverage: float) -> Floats:
        """Return, for each column, the ``⌈(n + 1) · coverage⌉``-th least of its stratum's n scores.

        It is infinite for a stratum with too few rows. Where ``column_strata`` has two rows, the
        larger threshold counts.
        """
        if not 0 < number(coverage, "coverage") < 1:
            raise DagnormError(
                f"coverage must lie strictly between 0 and 1, not {coverage}. Pass 0.9 to cover "
                "9 labels in 10."
            )
        share = Fraction(repr(float(coverage)))  # as typed: the float 0.9 is above 9/10
        rows = int(self.ranks[self.strata == 0][-1])
        needed = math.ceil(share / (1 - share))
        if rows < needed:
            raise DagnormError(
                f"A coverage of {coverage} needs {needed:,} calibration rows, and the model has "
                f"{rows:,}. Lower the coverage, or calibrate on more."
            )

        def threshold(stratum: float) -> float:
            own = self.strata == stratum
            ranks, scores = self.ranks[own], self.scores[own]
            rank = math.ceil((int(ranks.max(initial=0)) + 1) * share)
            return float(np.append(scores, np.inf)[np.searchsorted(ranks, rank)])

        return np.vectorize(threshold, [float])(self.column_strata).max(axis=0)


def _kept_ranks(n: int) -> NDArray[np.intp]:
    """Return all ranks, or of too many a geometric sequence down from the highest."""
    from_top = np.arange(1, n + 1) if n <= _KEPT else np.geomspace(1, n, _KEPT).round()
    return np.unique(n + 1 - from_top).astype(np.intp)
