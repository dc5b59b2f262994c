"""Prediction intervals and sets, from the scores of rows not used for training or tuning."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dagnorm.arrays import Floats
from dagnorm.bounds.arguments import number
from dagnorm.bounds.rounding import above
from dagnorm.errors import DagnormError

_KEPT = 4096
_NEVER_COVERED = 2.0  # the score of a label that is none of the model's classes


@dataclass(frozen=True, eq=False)
class Calibration:
    """Sorted ``scores`` and their ``ranks`` from 1 to n.

    Of more than 4,096, those kept lie closest together at the top. A rank that was dropped is
    answered by the next one kept, which only widens the result.
    """

    scores: Floats
    ranks: Floats

    @classmethod
    def for_intervals(cls, predictions: Floats, scales: Floats, y: Floats) -> Calibration:
        """Score each row by its absolute error, in units of its positive scale."""
        return cls._of(np.abs(y - predictions) / scales)

    @classmethod
    def for_sets(cls, probabilities: Floats, labels: NDArray[Any]) -> Calibration:
        """Score each row by 1 less its label's probability. A label is an index, or −1."""
        own = probabilities[np.arange(len(labels)), labels.astype(np.intp)]
        return cls._of(np.where(labels < 0, _NEVER_COVERED, 1 - own))

    @classmethod
    def _of(cls, scores: Floats) -> Calibration:
        n = len(scores)
        from_top = np.arange(1, n + 1) if n <= _KEPT else np.geomspace(1, n, _KEPT).round()
        ranks = np.unique(n + 1 - from_top).astype(np.intp)
        return cls(np.sort(scores).astype(np.float64)[ranks - 1], ranks.astype(np.float64))

    @property
    def n(self) -> int:
        """The number of calibration rows."""
        return int(self.ranks[-1])

    def intervals(self, predictions: Floats, scales: Floats, coverage: float) -> Floats:
        """Return the lower and upper end for each row. They are not clipped to any range."""
        reach = above(self._threshold(coverage)) * scales
        return np.column_stack([predictions - reach, predictions + reach])

    def sets(self, probabilities: Floats, coverage: float) -> NDArray[np.bool_]:
        """Return, for each row and class, whether the class is in the row's set."""
        if (threshold := self._threshold(coverage)) == _NEVER_COVERED:
            raise DagnormError(
                f"No sets reach a coverage of {coverage:g}: too many calibration rows have a class "
                "that the model never saw. Lower the coverage, or fit on rows of every class."
            )
        return 1 - probabilities <= threshold

    def _threshold(self, coverage: float) -> float:
        """Return the k-th smallest score, for ``k = ⌈(n + 1) · coverage⌉``."""
        if not 0 < number(coverage, "coverage") < 1:
            raise DagnormError(
                f"coverage must lie strictly between 0 and 1, not {coverage}. Pass 0.9 to cover "
                "9 labels in 10."
            )
        share = Fraction(repr(float(coverage)))  # as typed: the float 0.9 is above 9/10
        rank = math.ceil((self.n + 1) * share)
        if rank > self.n:
            raise DagnormError(
                f"A coverage of {coverage} needs {math.ceil(share / (1 - share)):,} calibration "
                f"rows, and the model has {self.n:,}. Lower the coverage, or calibrate on more."
            )
        return float(self.scores[np.searchsorted(self.ranks, rank)])

    def to_arrays(self) -> dict[str, Floats]:
        return {"calibration.scores": self.scores, "calibration.ranks": self.ranks}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Floats]) -> Calibration | None:
        """Undo `to_arrays`, among other arrays. Return None if there is no calibration."""
        if "calibration.scores" not in arrays:
            return None
        scores, ranks = arrays["calibration.scores"], arrays["calibration.ranks"]
        if not (
            scores.ndim == 1
            and scores.shape == ranks.shape != (0,)
            and (scores >= np.append(0, scores[:-1])).all()
            and (np.diff(ranks, prepend=0) >= 1).all()
            and np.isfinite(ranks[-1])
        ):
            raise ValueError("the calibration is not a list of sorted scores with their ranks")
        return cls(scores, ranks)


def calibrated(calibration: Calibration | None) -> Calibration:
    """Return an estimator's calibration, or say how to get one."""
    if calibration is None:
        raise DagnormError(
            "This model has no calibration rows, which intervals and sets need. Fit it with "
            "holdout=0.2, or call calibrate(X, y) on rows not used for training or tuning."
        )
    return calibration
