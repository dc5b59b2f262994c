"""The largest ball around each row on which linear bounds prove the predicted class."""

from typing import NamedTuple

import numpy as np

from dagnorm._common.arrays import Floats
from dagnorm.network.flat.maps import Indices, dot, one_hot
from dagnorm.network.flat.program import Program
from dagnorm.verification.budget import share_budget
from dagnorm.verification.regions import Balls, Boxes
from dagnorm.verification.sweep import BoundSweep

MOST_COST = 10**9  # multiplications in one pass, times the number of classes
_BUDGET = 6 * 10**9  # multiplications for one trial on one row
_TUNED_RIVALS = 3  # the classes nearest to the leader, whose bounds are worth tuning
_LEAP = 16  # the most by which one trial's radius differs from the last
_FIRST_SHARE = 0.6  # the first radius, as a share of the one that the row's gradient suggests
_FIRST_POWER = 1.7  # the first guess at how the loss grows with the radius


class _Round(NamedTuple):
    most_trials: int
    close_enough: float  # the logarithm of the lost share, from where a row needs no more trials
    tuning: int


_ROUNDS = _Round(8, 0.4, 0), _Round(3, 0.015, 6)  # a rough search, and then a tuned one


class BallSearch:
    """Find radii in ℓ2 or else in ℓ∞, within which the predicted class leads by over ``lead``."""

    def __init__(self, program: Program, lead: float, *, euclidean: bool) -> None:
        self.program, self.lead, self.euclidean = program, lead, euclidean
        self.quotas = share_budget(program, _BUDGET)

    def __call__(self, X: Floats, scores: Floats) -> Floats:
        """Seek the radius at which the bound on a margin has lost all of the row's own margin.

        The loss grows roughly as a power of the radius, so secant steps on logarithms are quick.
        """
        guess, _ = self._trial(X, scores, np.zeros(len(X)), 0)
        proved = np.zeros(len(X))
        radius = np.where(guess < np.inf, _FIRST_SHARE * guess, 1)
        power = np.full(len(X), _FIRST_POWER)
        for most_trials, close_enough, tuning in _ROUNDS:
            rows = np.flatnonzero(guess > 0)
            last_step, last_excess = np.zeros((2, len(X)))  # both are logarithms
            for _ in range(most_trials):
                if not len(rows):
                    break
                tried = radius[rows]
                reach, lost = self._trial(X[rows], scores[rows], tried, tuning)
                proved[rows] = np.maximum(proved[rows], np.minimum(reach, tried))
                excess = np.log(lost.clip(1e-9, 1e9))
                secant = (excess - last_excess[rows]) / last_step[rows]
                power[rows] = np.where(np.isfinite(secant), secant, power[rows]).clip(0.5, 20)
                factor = np.exp(-excess / power[rows]).clip(1 / _LEAP, _LEAP)
                radius[rows] = np.maximum(tried * factor, proved[rows])
                last_step[rows], last_excess[rows] = np.log(radius[rows] / tried), excess
                rows = rows[np.abs(excess) > close_enough]
        return proved

    def _trial(self, X: Floats, scores: Floats, radius: Floats, tuning: int) -> tuple[Floats, ...]:
        """Bound each margin over a ball by a linear function, which holds only in that ball.

        Return how far from each row those functions stay safe, and the greatest share of a margin
        that is lost in the ball.
        """
        balls = (Balls if self.euclidean else Boxes)(X - radius[:, None], X + radius[:, None])
        sweep, classes = BoundSweep(self.program, balls, self.quotas), scores.shape[1]
        rows, labels = np.arange(len(X))[:, None], scores.argmax(1)[:, None]
        rivals = (labels + np.arange(1, classes)) % classes
        low, high = sweep.ends[self.program.output]
        least = np.fmax(low[rows, labels] - high[rows, rivals] - self.lead, -np.inf)
        reach = np.where(least > 0, radius[:, None], 0)

        def improve(picks: Indices, tuning: int) -> None:
            at = rows, picks
            bound = sweep.upper(one_hot(rivals[at], classes) - one_hot(labels, classes), tuning)
            margin = -bound.value - self.lead
            at_row = margin + balls.maximum(bound.c) - dot(bound.c, X)
            slope = np.linalg.norm(bound.c, 2 if self.euclidean else 1, axis=2)
            reach[at] = np.fmax(reach[at], at_row / (slope * (1 + self.program.own_rounding)))
            least[at] = np.fmax(least[at], margin)

        for part in sweep.batches(classes - 1):
            improve(np.arange(classes - 1)[None, part], 0)
        if tuning:
            improve(np.argsort(reach)[:, :_TUNED_RIVALS], tuning)
        return reach.min(1), 1 - (least / (scores[rows, labels] - scores[rows, rivals])).min(1)
