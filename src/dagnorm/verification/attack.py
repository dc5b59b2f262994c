"""Looking for good inputs: random ones, and projected gradient descent (Madry et al., 2018)."""

from dataclasses import replace

import numpy as np

from dagnorm._common.arrays import Floats
from dagnorm.network.flat.maps import Indices
from dagnorm.network.flat.program import Program
from dagnorm.network.flat.steps import Nonlinear, Step, Sum
from dagnorm.verification.clock import Clock
from dagnorm.verification.goals import Goals
from dagnorm.verification.regions import FEW_COORDINATES, Boxes
from dagnorm.verification.sweep import add_to

_FIRST_BUDGET, _MOST_BUDGET = 10**6, 5 * 10**7  # multiplications in one step of all the starts
_MOST_STARTS = 256
_SAMPLES_PER_START = 16  # where coordinates are few. With many, random points all look alike.
_FIRST_STEPS, _MOST_STEPS = 8, 40
_LAST_STEP = 0.01  # as a share of the first


class Attack:
    """Offers points to some goals, in rounds that start small and grow."""

    def __init__(self, program: Program, box: Boxes, goals: Goals) -> None:
        self.program, self.box, self.goals = program, box, goals
        self._random, self._rounds, self._turn = np.random.default_rng(0), 0, 0

    def run(self, sought: Indices, clock: Clock) -> None:
        """Run one round for some of the goals, taking them in turn if they are many."""
        cost = self.program.costs[self.program.output]
        budget = min(_FIRST_BUDGET * 2**self._rounds, _MOST_BUDGET)
        starts = max(1, min(max(budget // cost, len(sought)), _MOST_BUDGET // cost, _MOST_STARTS))
        starts = min(starts, self.goals.most_points)
        aims = sought[(self._turn + np.arange(starts)) % len(sought)]
        points = self._starting_points(aims)
        steps = min(_FIRST_STEPS * 2**self._rounds, _MOST_STEPS)
        # A step of the box's whole width reaches a corner. Later rounds also try shorter ones.
        lengths = 2 ** self._random.uniform(-min(self._rounds, 5), 1, (starts, 1))
        matrices, limits = self.goals.rows(aims)
        for step in range(steps):
            gradient = self._gradient(points, matrices, limits)
            reach = self.box.radius * lengths * _LAST_STEP ** (step / steps)
            low, high = (
                np.maximum(points - reach, self.box.low),
                np.minimum(points + reach, self.box.high),
            )
            points = replace(self.box, low=low, high=high).maximiser(-gradient[:, None])[:, 0]
            if clock.is_up or self.goals.has_candidate:
                break
        self._rounds, self._turn = min(self._rounds + 1, 30), self._turn + starts

    def _starting_points(self, aims: Indices) -> Floats:
        """Return a point for each aim: the best of some random ones, or the best that is known."""
        samples = _SAMPLES_PER_START if self.box.varying.sum() <= FEW_COORDINATES else 1
        samples = min(samples, self.goals.most_points // len(aims))
        points = self._random_points(len(aims) * samples)
        if samples > 1:
            outputs = self.program(self.box.inputs(points))
            self.goals.offer(points, outputs)
            values = self.goals.values(outputs).reshape(len(aims), samples, -1)
            each = np.arange(len(aims))
            points = points[each * samples + values[each, :, aims].argmin(1)]
        if self._rounds % 2 == 0:
            goals, first = np.unique(aims, return_index=True)
            points[first] = self.goals.best_points(goals)
        return points

    def _random_points(self, count: int) -> Floats:
        """Draw from a larger box and project, since extremes often lie on the faces."""
        shares = self._random.uniform(-1.5, 1.5, (count, self.box.low.shape[1]))
        return self.box.nearest(self.box.centre + shares * self.box.radius)

    def _gradient(self, points: Floats, matrices: Floats, limits: Floats) -> Floats:
        """Offer the points, and return the gradient of each one's greatest row."""
        program, slopes = self.program, {}
        for step, known in program.values(self.box.inputs(points)):
            if isinstance(step, Nonlinear):
                slopes[step] = step.derivative(known[step.sources[0]])
        outputs = known[program.output]
        self.goals.offer(points, outputs)
        greatest = ((matrices @ outputs[:, :, None])[:, :, 0] - limits).argmax(1)
        pending: dict[Step, Floats] = {program.output: matrices[np.arange(len(points)), greatest]}
        for step in reversed(program.steps[1:]):
            c = pending.pop(step)
            if isinstance(step, Sum):
                for source, linear_map in step.parts:
                    add_to(pending, source, linear_map.backward(c))
            elif isinstance(step, Nonlinear):
                add_to(pending, step.sources[0], step.scatter(c[:, None] * slopes[step]))
        return pending[program.input]
