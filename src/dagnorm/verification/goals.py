"""What a search is after. Each *goal* is to minimise the greatest of some rows ``A y − b``.

An unsafe set of outputs y is reached exactly if that minimum is at most 0. The least value of an
output is a goal with one row, and so is minus its greatest value.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from dagnorm._common.arrays import Floats
from dagnorm.network.flat.maps import Indices, one_hot

_TOLERANCE = 1e-6  # an end of a range is settled when its gap is this share of the range reached
_GAP_PER_VISIT = 0.3  # the share of a part's gap that is closed before other parts get a turn
_MOST_VALUES = 2**21
_TINY = 1e-300


class Goals(ABC):
    """Some goals, and the best input that is known for each.

    Attributes:
        reached: The least value that an input has given.
        target: A part of the box is done with once its lower bound is above this. It only falls,
            so when no part is left, it is itself a lower bound on the whole box.
    """

    row_count = 1
    is_decision = False
    has_candidate = False
    """Whether a point was found that may end the search, once the model confirms it."""

    def __init__(self, count: int, start: Floats, target: float) -> None:
        self.reached, self.target = np.full(count, np.inf), np.full(count, target)
        self._points, self._point_of = start[None], np.zeros(count, np.intp)

    @abstractmethod
    def rows(self, goals: Indices) -> tuple[Floats, Floats]:
        """Return A, shaped (goals, rows, outputs), and b, shaped (goals, rows)."""

    @abstractmethod
    def values(self, outputs: Floats) -> Floats:
        """Return each goal's greatest row, for each row of outputs."""

    @abstractmethod
    def interval_bounds(self, low: Floats, high: Floats) -> Floats:
        """Bound each goal from below, for each row of bounds on the outputs."""

    @abstractmethod
    def priority(self, goal: int, bound: float) -> float:
        """Rank a part by its lower bound. The part with the least priority is split first."""

    @abstractmethod
    def enough(self, goal: int, bound: float) -> float:
        """Return how far to raise a part's bound before turning to other parts."""

    @abstractmethod
    def _lower_targets(self) -> None:
        """Follow a fall in `reached`."""

    @property
    def most_points(self) -> int:
        """How many points to try at once, since each is tried on every row of every goal."""
        return max(1, _MOST_VALUES // (len(self.reached) * self.row_count))

    def affordable(self, outputs: int) -> Indices:
        """Return the goals to work on, if the budget pays for so many outputs."""
        return np.arange(len(self.reached))

    def best_points(self, goals: Indices) -> Floats:
        return self._points[self._point_of[goals]]

    def distinct_points(self) -> Floats:
        """Return the goals' best points, each once."""
        return self._points

    def offer(self, points: Floats, outputs: Floats) -> None:
        """Keep those of some points that are the best yet for a goal."""
        values = np.fmin(self.values(outputs), np.inf)  # an overflow's NaN reaches nothing
        least = values.min(0)
        if (is_better := least < self.reached).any():
            point_of = np.where(is_better, len(self._points) + values.argmin(0), self._point_of)
            is_kept = np.bincount(point_of, minlength=len(self._points) + len(points)) > 0
            self._points = np.concatenate([self._points, points])[is_kept]
            self._point_of = is_kept.cumsum()[point_of] - 1
            self.reached = np.minimum(self.reached, least)
            self._lower_targets()

    def give_up(self, goal: int, bound: float) -> None:
        """Accept a part's lower bound as the best that can be proved for a goal."""
        self.target[goal] = min(self.target[goal], bound - abs(bound) * 2.0**-50 - _TINY)


class UnsafeSets(Goals):
    """One goal for each set ``A y ≤ b``. A target that is still 0 at the end is a proof."""

    is_decision = True

    def __init__(self, sets: Sequence[tuple[Floats, Floats]], start: Floats) -> None:
        super().__init__(len(sets), start, 0.0)
        self.row_count = max(len(b) for _, b in sets)
        repeated = [np.arange(self.row_count) % len(b) for _, b in sets]
        self._A = np.array([A[rows] for (A, _), rows in zip(sets, repeated, strict=True)])
        self._b = np.array([b[rows] for (_, b), rows in zip(sets, repeated, strict=True)])
        self._deeper = self.target.copy()
        self._matrix = self._A.reshape(self._b.size, -1).T

    def rows(self, goals: Indices) -> tuple[Floats, Floats]:
        return self._A[goals], self._b[goals]

    def values(self, outputs: Floats) -> Floats:
        return self._greatest_row(outputs @ self._matrix)

    def interval_bounds(self, low: Floats, high: Floats) -> Floats:
        least = low @ np.maximum(self._matrix, 0) + high @ np.minimum(self._matrix, 0)
        terms = np.maximum(high, -low) @ np.abs(self._matrix)
        return self._greatest_row(least - terms * (len(self._matrix) + 4) * 2.0**-52)

    def priority(self, goal: int, bound: float) -> float:
        return bound

    def enough(self, goal: int, bound: float) -> float:
        return np.inf

    def take_candidates(self) -> Floats:
        """Return the unsafe points, deepest first, unless none is new since the last call."""
        unsafe = np.flatnonzero(self.has_candidate & (self.reached <= 0))
        self.has_candidate = False
        return self.best_points(unsafe[np.argsort(self.reached[unsafe])])

    def _lower_targets(self) -> None:
        """A set that was reached, but not by the model as it runs, calls for a deeper point."""
        deeper = np.where(self.reached <= 0, 2 * self.reached - _TINY, 0)
        self.has_candidate |= bool((deeper < self._deeper).any())
        self._deeper, self.target = deeper, np.minimum(self.target, deeper)

    def _greatest_row(self, products: Floats) -> Floats:
        return (products.reshape(-1, *self._b.shape) - self._b).max(2)


class OutputEnds(Goals):
    """The least value of each output, and then the least value of each output's negative."""

    def __init__(self, outputs: int, start: Floats) -> None:
        super().__init__(2 * outputs, start, np.inf)
        self._outputs, self._spans = outputs, np.ones(2 * outputs)

    def rows(self, goals: Indices) -> tuple[Floats, Floats]:
        signs = np.where(goals < self._outputs, 1.0, -1.0)
        matrix = one_hot(goals % self._outputs, self._outputs) * signs[:, None]
        return matrix[:, None], np.zeros((len(goals), 1))

    def values(self, outputs: Floats) -> Floats:
        return np.concatenate([outputs, -outputs], axis=1)

    def interval_bounds(self, low: Floats, high: Floats) -> Floats:
        return np.concatenate([low, -high], axis=1)

    def priority(self, goal: int, bound: float) -> float:
        """The widest gap comes first, as a share of the range that its output has reached."""
        return np.fmax((bound - self.reached[goal]) / self._spans[goal], -np.inf)

    def enough(self, goal: int, bound: float) -> float:
        return bound + _GAP_PER_VISIT * (self.reached[goal] - bound)

    def affordable(self, outputs: int) -> Indices:
        return np.concatenate([np.arange(outputs), np.arange(outputs) + self._outputs])

    def _lower_targets(self) -> None:
        least, negated_most = self.reached.reshape(2, -1)
        self._spans = np.concatenate([1e-30 - (least + negated_most)] * 2)
        self.target = np.fmin(self.target, self.reached - _TOLERANCE * self._spans)
