"""The least and greatest outputs over a box, by branch and bound."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from dagnorm._common.arrays import Floats
from dagnorm._common.errors import DagnormError
from dagnorm._common.progress import progress
from dagnorm._common.wording import argument
from dagnorm.bounds.rounding import text_above, text_below
from dagnorm.network.flat.maps import Indices, one_hot
from dagnorm.network.flat.program import Program
from dagnorm.verification.budget import BUDGET, share_budget
from dagnorm.verification.regions import Boxes
from dagnorm.verification.sweep import BoundSweep

_TOLERANCE = 1e-6  # an end is settled when its gap is this share of the range that was seen
_MOST_STORED = 2**22  # numbers, for the boxes that wait to be split
_TUNING, _QUICK_TUNING = 12, 2  # steps on the lower lines, for a tight and a quick bound
_FEW_COORDINATES = 12  # up to here, many quick bounds gain more than a few tight ones
_WIDEST_FORM = 64  # coordinates, with those that do not vary
_QUICK = 10**7  # a pass of fewer multiplications needs no progress bar


@dataclass(frozen=True, eq=False)
class OutputRange:
    """Where each output lies. Its least value is between ``low`` and ``seen_low``, and its greatest
    between ``seen_high`` and ``high``. The first of each pair is proved, and the other was reached.
    """

    low: Floats
    high: Floats
    seen_low: Floats
    seen_high: Floats
    _inputs: Callable[[int], Any]  # builds `argmin` or `argmax`, which can be large

    @cached_property
    def argmin(self) -> Any:
        """For each output, an input at which it takes the value ``seen_low``."""
        return self._inputs(0)

    @cached_property
    def argmax(self) -> Any:
        """For each output, an input at which it takes the value ``seen_high``."""
        return self._inputs(1)

    def __repr__(self) -> str:
        """Round the proved ends outward and the reached ones inward, so that all stay true."""
        shown = []
        for name in "low", "seen_low", "seen_high", "high":
            write: Any = partial(
                text_below if name in ("low", "seen_high") else text_above, digits=6
            )
            shown.append(f"{name}={np.array2string(getattr(self, name), formatter={'all': write})}")
        return f"OutputRange({', '.join(shown)})"

    def __reduce__(self) -> tuple[Any, ...]:
        ends = self.low, self.high, self.seen_low, self.seen_high
        return OutputRange, (*ends, (self.argmin, self.argmax).__getitem__)


class _Open(NamedTuple):
    """Boxes that wait to be split along ``axis``, with a bound for each end."""

    low: Floats
    high: Floats
    bounds: Floats
    unrounded: Floats  # the bounds without their allowance for rounding
    axis: Indices

    def select(self, rows: Any) -> "_Open":
        return _Open._make(part[rows] for part in self)


class Search:
    """Bound the K outputs of a program over one box, and split it for up to ``seconds``.

    All 2K *ends* are sought as maxima: first those of the outputs, then those of their negatives.
    """

    def __init__(self, program: Program, box: Boxes, seconds: float) -> None:
        if not (isinstance(seconds, int | float | np.number) and 0 <= seconds < np.inf):
            raise DagnormError(
                f"{argument('seconds')} must be a number from 0 up, not {seconds!r}."
            )
        self.program, self.box, self.allowances = program, box, share_budget(program, BUDGET)
        last, started = program.steps[-1], time.monotonic()
        self.outputs, self.deadline = last.size, started + seconds
        sought = np.arange(self.allowances[last])  # other outputs keep their intervals
        self.sought = np.concatenate([sought, sought + last.size])
        fit = _MOST_STORED // ((box.low.size + 2) * sum(step.size for step in program.steps))
        varying = (box.low < box.high).sum()
        self._few = varying <= _FEW_COORDINATES and box.low.size <= _WIDEST_FORM and fit > 1
        self._batch = max(1, (min(4 * program.batch, fit) if self._few else program.batch) // 2)
        self.seen = np.full(2 * last.size, -np.inf)
        self._points, self._which = box.centre, np.zeros(2 * last.size, np.intp)

        with np.errstate(all="ignore"):
            slow = program.costs[last] > _QUICK
            with progress("Bounding", 1) if slow else nullcontext() as advance:
                self.proved = self._bound(box, self.sought, 0, advance)[1][0]
            if seconds and len(sought):
                with progress("Closing the gap", seconds) as advance:
                    self._close_in(time.monotonic() - started, advance)

    def replay(self, move: Callable[[Floats], Floats], run: Callable[[Floats], Floats]) -> None:
        """Take the reached ends from the model itself, since the search ran in float64.

        ``move`` gives the nearest points that the model can take, and ``run`` its outputs there.
        """
        points = move(self._points)
        self.seen = np.full_like(self.seen, -np.inf)
        self._points, self._which = points[:1], np.zeros_like(self._which)
        self._keep_best(points, run(points))

    def result(self, shape: tuple[int, ...], as_inputs: Callable[[Floats], Any]) -> OutputRange:
        """Give the ends a shape. ``as_inputs`` turns rows of coordinates into what users pass."""
        high, low = self.proved.reshape(2, *shape)
        seen_high, seen_low = self.seen.reshape(2, *shape)
        points, which = self._points, self._which.reshape(2, -1)[::-1]
        return OutputRange(
            0 - low, high, 0 - seen_low, seen_high, lambda end: as_inputs(points[which[end]])
        )

    def _bound(
        self, boxes: Boxes, ends: Indices, tuning: int, advance: Any = None
    ) -> tuple[BoundSweep, Floats, Floats]:
        """Return a bound for each box and end, and its part for rounding. Try promising points."""
        quick = self._few and boxes is not self.box
        allowances = {} if quick else self.allowances
        sweep = BoundSweep(self.program, boxes, allowances, tuning, advance, forward=quick)
        low, high = sweep.ends[self.program.steps[-1]]
        bounds = np.fmin(np.concatenate([high, -low], axis=1), np.inf)
        rounding, points = np.zeros_like(bounds), [boxes.centre]
        for part in sweep.parts(len(ends)):
            own = ends[part]
            bound = sweep.upper(self._functions(own)[None].repeat(sweep.count, 0), tuning)
            bounds[:, own] = np.fmin(bounds[:, own], bound.value)
            rounding[:, own] = np.where(bound.value <= bounds[:, own], bound.rounding, 0)
            points.append(boxes.maximiser(bound.c).reshape(-1, boxes.low.shape[1]))
            self._try(np.concatenate(points))
            points = []
        if points:
            self._try(np.vstack([boxes.centre, boxes.low, boxes.high]))
        return sweep, bounds, rounding

    def _functions(self, ends: Indices) -> Floats:
        signs = np.where(ends < self.outputs, 1, -1)
        return one_hot(ends % self.outputs, self.outputs) * signs[:, None]

    def _try(self, points: Floats) -> None:
        self._keep_best(points, self.program(self.box.inputs(points)))

    def _keep_best(self, points: Floats, values: Floats) -> None:
        values = np.fmax(np.concatenate([values, -values], axis=1), -np.inf)
        best = values.max(0)
        if (better := best > self.seen).any():
            which = np.where(better, len(self._points) + values.argmax(0), self._which)
            kept = np.bincount(which, minlength=len(self._points) + len(points)) > 0
            self._points = np.concatenate([self._points, points])[kept]
            self._which, self.seen = kept.cumsum()[which] - 1, np.maximum(self.seen, best)

    def _gaps(self, bounds: Floats) -> Floats:
        """Return the gap at each end that is sought, as a share of the range that was seen."""
        spans = np.tile(self.seen.reshape(2, -1).sum(0), 2) + 1e-30
        return np.nan_to_num((bounds - self.seen) / spans, nan=np.inf)[:, self.sought]

    def _opened(self, boxes: Boxes, ends: Indices, tuning: int, parents: _Open) -> _Open:
        """Bound boxes, and choose for each the axis that most loosens its worst end."""
        sweep, bounds, rounding = self._bound(boxes, ends, tuning)
        unrounded = np.fmin(bounds - 2 * rounding, parents.unrounded)
        worst = self.sought[self._gaps(unrounded).argmax(1)]
        looseness = sweep.looseness(self._functions(worst))
        widths = np.nan_to_num(boxes.radius / self.box.radius)
        scores = np.nan_to_num(looseness / looseness.sum(1, keepdims=True)) + 1e-3 * widths
        divisible = (boxes.low < boxes.cuts) & (boxes.cuts < boxes.high)
        unrounded[~divisible.any(1)] = -np.inf
        axis = np.where(divisible, scores, -1).argmax(1)
        return _Open(boxes.low, boxes.high, np.minimum(bounds, parents.bounds), unrounded, axis)

    def _close_in(self, one_box: float, advance: Callable[[float], None]) -> None:
        """Split the boxes with the widest gaps, until those are settled or the time is up."""
        box, clock, random = self.box, time.monotonic(), np.random.default_rng(0)
        if clock + one_box > self.deadline:
            return
        most_tuning = _QUICK_TUNING if self._few else _TUNING
        tuning = int(min(most_tuning, (self.deadline - clock) / (12 * one_box)))
        whole = _Open(box.low, box.high, self.proved[None], self.proved[None], np.zeros(1, np.intp))
        waiting, settled = self._opened(box, self.sought, tuning, whole), self.seen
        most = max(4, _MOST_STORED // sum(part.size for part in waiting))
        each = (time.monotonic() - clock) * 2  # the seconds for one split, as last measured
        while True:
            gaps = self._gaps(waiting.unrounded)
            order = np.argsort(-gaps.max(1))
            count = min(most, int((gaps.max(1) > _TOLERANCE).sum()))
            settled = np.vstack([settled, waiting.bounds[order[count:]]]).max(0)
            waiting, ends = waiting.select(order[:count]), self.sought[gaps.max(0) > _TOLERANCE]
            advance(time.monotonic() - clock)
            clock, batch = time.monotonic(), self._batch
            affordable = min(self.deadline - clock, max(1, each)) / each
            if (count := int(min(count, max(batch, count // 8), affordable))) < 1:
                break
            if not self._few:
                self._probe(ends, min(batch, count), random)
            found = [waiting.select(slice(count, None))]
            for start in range(0, count, batch):
                rows = np.arange(start, min(start + batch, count))
                parents = waiting.select(rows)
                halves = replace(box, low=parents.low, high=parents.high).halves(parents.axis)
                found.append(self._opened(halves, ends, tuning, waiting.select(np.tile(rows, 2))))
            waiting = _Open._make(map(np.concatenate, zip(*found, strict=True)))
            each = max(time.monotonic() - clock, 1e-6) / count
        self.proved = np.vstack([settled, waiting.bounds]).max(0)

    def _probe(self, ends: Indices, count: int, random: np.random.Generator) -> None:
        """Climb from the best points: the bound on a small box around one points uphill."""
        points = self._points[self._which[random.choice(ends, count)]]
        reach = self.box.radius * 2 ** random.uniform(-7, 1, (count, 1))
        low, high = (
            np.maximum(points - reach, self.box.low),
            np.minimum(points + reach, self.box.high),
        )
        self._bound(replace(self.box, low=low, high=high), ends, 0)
