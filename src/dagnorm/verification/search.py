"""Branch and bound: raising the lower bounds on some goals over one box.

The whole box is bounded first, as tightly as the time allows. The goals that this leaves open are
then searched part by part, with some of the time going to an attack.
"""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property

import numpy as np

from dagnorm._common.arrays import Floats
from dagnorm._common.progress import progress
from dagnorm.network.flat.maps import Indices
from dagnorm.network.flat.program import Program
from dagnorm.verification.attack import Attack
from dagnorm.verification.box_splitting import bound_and_push, bound_goals, halve
from dagnorm.verification.budget import BUDGET, share_budget
from dagnorm.verification.clock import Clock
from dagnorm.verification.compiled.reduction import Reduction, has_only_relus
from dagnorm.verification.dag_splitting import DagSplitter
from dagnorm.verification.frontier import BoxPart, DagPart, Entry, Frontier
from dagnorm.verification.goals import Goals
from dagnorm.verification.regions import FEW_COORDINATES, Boxes
from dagnorm.verification.sweep import BoundSweep

# The budget for each second. Most steps need less than their quota, so this takes less than that.
_RATE = 10**11
_BUDGET_GROWTH = 32  # from one sweep of the whole box to the next
_QUICK = 10**7  # a pass of fewer multiplications needs no progress bar
_STRETCH = 0.02  # seconds between two looks at the attack, the progress bar and Ctrl-C
_ATTACK_SHARE = 0.15  # of the time
_WHOLE_BOX_SHARE = 0.3  # of the time that is left, for each further sweep of the whole box
_QUICK_PASSES, _QUICK_BUDGET = 200, 10**8  # a quick bound's budget is the larger of these
_TUNING, _QUICK_TUNING = 12, 2  # steps on the lower lines, for the whole box and for a part


class BranchAndBound:
    """Call `bound_whole_box`, and then run `refine` for as long as there is time.

    Attributes:
        rounding: The part of each goal's bound on the whole box that allows for rounding.
    """

    def __init__(self, program: Program, box: Boxes, goals: Goals, clock: Clock) -> None:
        self.program, self.box, self.goals, self.clock = program, box, goals, clock
        count = len(goals.reached)
        self.rounding, self._whole_box_bounds = np.zeros(count), np.full(count, -np.inf)
        self._sought = np.arange(count)  # the goals that the budget can pay for
        self._is_split = np.zeros(count, bool)
        self._is_few = int(box.varying.sum()) <= FEW_COORDINATES
        self._frontier = Frontier(goals)
        self._attack_seconds, self._compiles = 0.0, has_only_relus(program) and box.can_compile

    def lower_bounds(self) -> Floats:
        """Return what has been proved of each goal."""
        by_parts = np.where(self._is_split, self._frontier.lower_bounds(), -np.inf)
        return np.fmax(self._whole_box_bounds, by_parts)

    def is_exhausted(self) -> bool:
        """Whether more time would gain nothing."""
        is_done = self._is_split | (self._whole_box_bounds > self.goals.target)
        return bool(is_done.all()) and self._frontier.peek() is None

    def attack(self) -> None:
        """Run one round of the attack on the goals that are open."""
        started = self.clock.elapsed
        sought = self._frontier.goals_waiting() if self._is_split.any() else self._open_goals()
        if len(sought):
            self._attack.run(sought, self.clock)
        self._attack_seconds += self.clock.elapsed - started

    def bound_whole_box(
        self, budget: float | None = None, tuning: int = 0, *, in_time: bool = False
    ) -> None:
        """Sweep the box. If that must be ``in_time``, what is left at the end keeps intervals."""
        program, started = self.program, self.clock.elapsed
        self._budget = BUDGET if budget is None else budget
        self._quotas = share_budget(program, self._budget)
        clock = self.clock if in_time else None
        is_slow = program.costs[program.output] > _QUICK and not in_time
        with progress("Bounding", 1) if is_slow else nullcontext() as advance:
            self._sweep = BoundSweep(program, self.box, self._quotas, tuning, advance, clock)
        intervals = self.goals.interval_bounds(*self._sweep.ends[program.output])
        self._whole_box_bounds = np.fmax(self._whole_box_bounds, intervals[0])
        self._sought = self.goals.affordable(self._quotas[program.output])
        self._bound_outputs(tuning, clock)
        if not len(self._sought):  # no bound has suggested a point
            points = np.vstack([self.box.centre, self.box.low, self.box.high])
            self.goals.offer(points, program(self.box.inputs(points)))
        self._sweep_seconds = self.clock.elapsed - started

    def refine(self) -> Iterator[None]:
        """Work until all is settled or the time is up. Yield after each short stretch of work."""
        yield from self._tighten_whole_box()
        goals = self._open_goals()
        if not len(goals) or self.clock.left < self._sweep_seconds / (1 + self._sweep.tuning):
            return
        self._is_split[goals] = True
        bounds = self._whole_box_bounds[goals]
        if not (self._compiles and self._push_dags(self._sweep, goals, bounds)):
            for goal, bound in zip(goals, bounds, strict=True):
                self._frontier.push(goal, bound, BoxPart(self.box.low[0], self.box.high[0]))
        dags, worked = DagSplitter(self.program, self.box, self._frontier, self.clock), 0.0
        while (entry := self._frontier.peek()) and not self.clock.is_up:
            started = self.clock.elapsed
            if self._attack_seconds + self._sweep_seconds < _ATTACK_SHARE * worked:
                self.attack()
            elif isinstance(entry.part, DagPart):
                dags.run(min(_STRETCH, self.clock.left))
            else:
                self._split_boxes()
            self._frontier.make_room()
            worked += self.clock.elapsed - started
            yield

    @cached_property
    def _attack(self) -> Attack:
        return Attack(self.program, self.box, self.goals)

    def _open_goals(self) -> Indices:
        return self._sought[(self._whole_box_bounds <= self.goals.target)[self._sought]]

    def _bound_outputs(self, tuning: int, clock: Clock | None) -> None:
        goals = self._open_goals()
        for batch in self._sweep.batches(len(goals), self.goals.row_count):
            if clock and clock.is_up:
                return
            own = goals[batch]
            found = bound_goals(self._sweep, self.goals, own[None], tuning)
            self._whole_box_bounds[own] = np.fmax(self._whole_box_bounds[own], found.bounds[0])
            self.rounding[own] = found.rounding[0]

    def _is_cut_short(self) -> bool:
        """Whether a larger budget would tighten the bounds on the whole box enough to matter."""
        if len(self._sought) < len(self.goals.reached):
            return True
        return self._sweep.is_partial and not self._is_few

    def _tighten_whole_box(self) -> Iterator[None]:
        """Lift the budget, and then tune the lines, as long as that is needed and there is time.

        With few coordinates, splitting the box gains more than either.
        """
        while self._is_cut_short() and not self.is_exhausted():
            budget = min(max(_BUDGET_GROWTH * self._budget, _QUICK_BUDGET), _RATE * self.clock.left)
            if budget < 2 * self._budget:
                break
            self.bound_whole_box(budget, in_time=True)
            yield
        if self._is_few or not len(self._open_goals()):
            return
        self.attack()
        yield
        self._bound_outputs(_TUNING, Clock(max(0, _WHOLE_BOX_SHARE * self.clock.left)))
        yield
        # A step of tuning takes about as long as three passes without it.
        tuning = int(min(_TUNING, _WHOLE_BOX_SHARE * self.clock.left / (3 * self._sweep_seconds)))
        if tuning > 0 and len(self._open_goals()):
            self.attack()
            yield
            self.bound_whole_box(self._budget, tuning, in_time=True)
            yield

    def _push_dags(self, sweep: BoundSweep, goals: Indices, bounds: Floats) -> bool:
        """Hand a sweep's box to the compiled search, once for each goal, if that can take it."""
        reduction, rows = Reduction(sweep), len(goals) * self.goals.row_count
        if not reduction.applies(rows, _RATE * self.clock.left, splits_inputs=self._is_few):
            self._compiles = self._is_few  # only then does a split leave far fewer ReLUs open
            return False
        parts = reduction.parts(*self.goals.rows(goals))
        for goal, bound, part in zip(goals, bounds, parts, strict=True):
            self._frontier.push(goal, bound, DagPart(*part))
        return True

    def _split_boxes(self) -> None:
        """Halve and bound a batch of boxes, unless the compiled search can take the next one."""
        entries: list[Entry[BoxPart]] = []
        batch = 1 if self._compiles else min(self.program.batch, self.goals.most_points)
        while 2 * len(entries) < batch and (entry := self._frontier.pop(BoxPart)):
            entries.append(entry)
        if self._compiles:
            _, _, goal, bound, part = entries[0]
            sweep = self._sweep_parts(replace(self.box, low=part.low[None], high=part.high[None]))
            if self._push_dags(sweep, np.array([goal]), np.array([bound])):
                return
        boxes, parents = halve(self.box, entries)
        bound_and_push(self._sweep_parts(boxes), parents, _QUICK_TUNING, self.box, self._frontier)

    def _sweep_parts(self, boxes: Boxes) -> BoundSweep:
        quotas = self._quotas
        if self._is_few:  # many quick bounds then gain more than a few tight ones
            passes = _QUICK_PASSES * self.program.costs[self.program.output]
            quotas = share_budget(self.program, max(passes, _QUICK_BUDGET))
        return BoundSweep(self.program, boxes, quotas, clock=self.clock)
