"""Linear bound propagation (CROWN; Zhang et al., 2018) over a batch of regions.

The bounds hold for the model as it runs. Each step has a *slack*: the most by which rounding, the
model's and our own, can move its entries. Overflow gives NaN, which callers read as no bound.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from dagnorm._common.arrays import Floats
from dagnorm.network.flat.maps import Indices, dot, one_hot
from dagnorm.network.flat.program import Program, add_up
from dagnorm.network.flat.steps import TINY, Lines, Nonlinear, Step, Sum
from dagnorm.verification.budget import urgency
from dagnorm.verification.clock import Clock
from dagnorm.verification.regions import Boxes

_ENTRIES_AT_ONCE = 2**16  # in the coefficients of one step, so that they stay in the cache
_FIRST_MOVE, _MOVE_DECAY = 0.5, 0.75  # of the lower slopes, as they are tuned

Coefficients = dict[Step, Floats]
"""Linear functions of some steps. Each array is shaped (regions, functions, size of the step)."""


class LinearBound(NamedTuple):
    """Upper bounds on some linear functions, shaped (regions, functions).

    Each function is below ``c · inputs`` plus a constant, and ``value`` is the maximum of that.
    """

    value: Floats
    c: Floats
    rounding: Floats
    """The part of the value that is slack, and that splitting would not remove."""


class BoundSweep:
    """Bounds on every step. ``quotas`` says how many entries of each may get a backward pass.

    ``tuning`` is the number of steps on the lower lines for each such pass. Once a ``clock`` is up,
    the remaining entries keep their intervals. ``advance`` moves a progress bar.

    The output is left with intervals, for its caller to improve by `upper`.
    """

    def __init__(
        self,
        program: Program,
        regions: Boxes,
        quotas: Mapping[Step, int],
        tuning: int = 0,
        advance: Callable[[float], None] | None = None,
        clock: Clock | None = None,
    ) -> None:
        self.program, self.regions, self.count = program, regions, len(regions.low)
        self.ends: dict[Step, tuple[Floats, Floats]] = {}
        self.slack: dict[Step, Floats] = {}
        self._lines: dict[Step, Lines] = {}
        self.tuning, self._clock = tuning, clock
        self.is_partial = False
        """Whether the quotas or the time left some entries with intervals that could be tighter."""
        first, last = program.input, program.output
        for step in program.steps:
            if isinstance(step, Sum):
                self._bound_sum(step)
                exact = step.sources == (first,) and self._bound_first_layer(step)
                if step in quotas and not exact and step is not last:
                    self._refine(step, quotas[step], tuning)
            elif isinstance(step, Nonlinear):
                self._bound_nonlinear(step)
            else:  # the model may round its inputs to its own type
                low, high = regions.input_ends()
                precision, sizes = program.precision, np.maximum(high, -low)
                slack = (precision.unit + program.own_rounding) * sizes + precision.underflow
                slack[sizes > precision.largest] = np.nan
                self.ends[step], self.slack[step] = (low - slack, high + slack), slack
            if advance:
                advance(1 / len(program.steps))

    def upper(self, c: Floats, tuning: int = 0) -> LinearBound:
        """Bound linear functions of the output, with ``tuning`` steps on the lower lines."""
        zeros = np.zeros(c.shape[:2])
        return self._tune({self.program.output: c}, zeros, zeros, tuning)

    def batches(self, count: int, functions_each: int = 1) -> Iterator[slice]:
        """Cut ``range(count)`` into runs whose functions are few enough to bound together."""
        size = max(1, _ENTRIES_AT_ONCE // (self.count * self.program.widest * functions_each))
        return (slice(start, start + size) for start in range(0, count, size))

    def entries(self, step: Step, picks: Indices) -> tuple[Coefficients, Floats, Floats]:
        """Write some entries of a step as functions of earlier steps, for the first region.

        Return the coefficients, the constants and the slack. A sum's own rows are read directly,
        which saves a product with rows that are nearly all zeros.
        """
        if not isinstance(step, Sum):
            return {step: one_hot(picks, step.size)}, np.zeros(len(picks)), np.zeros(len(picks))
        return _rows(step, picks), step.shift[picks], self.slack[step][0, picks]

    def looseness(self, c: Floats) -> Floats:
        """Estimate how much each coordinate's width loosens the bound on one function c.

        The gap between a step's lines is charged to its sources, in proportion to their widths.
        """
        tape: Coefficients = {}
        steps, zeros = self.program.steps, np.zeros((self.count, 1))
        self._backward({steps[-1]: c[:, None]}, zeros, zeros, {}, tape)
        widths = {step: high - low for step, (low, high) in self.ends.items()}
        charges = {step: np.zeros_like(width) for step, width in widths.items()}
        for step in reversed(steps):
            if isinstance(step, Sum):
                total = sum(m.absolute.forward(widths[source]) for source, m in step.parts)
                share = charges[step] / np.maximum(total, TINY)
                for source, linear_map in step.parts:
                    charges[source] += linear_map.absolute.backward(share) * widths[source]
            elif isinstance(step, Nonlinear):
                (source,), lines = step.sources, self._lines[step]
                middle = step.gather(self.ends[source][0] + widths[source] / 2)
                gap = (lines.slope_gap * middle).sum(1) + lines.intercept_gap
                charge = charges[step] + gap * np.abs(tape[step][:, 0])
                each = step.gather(widths[source])
                share = charge / np.maximum(each.sum(1), TINY)
                charges[source] += step.scatter(each * share[:, None])
        return self.regions.by_coordinate(charges[steps[0]], tape[steps[0]][:, 0])

    def _bound_sum(self, step: Sum) -> None:
        """Interval arithmetic. One product gives both the radius and the size of the terms."""
        precision, centre, spread = self.program.precision, step.shift, np.zeros(())
        for source, linear_map in step.parts:
            low, high = self.ends[source]
            centre = centre + linear_map.forward((low + high) / 2)
            spread = spread + linear_map.absolute.forward(
                np.array([high - low, np.maximum(high, -low)])
            )
        width, terms = spread[0], spread[1] + step.shift_terms
        share = precision.of_sum(step.terms) + self.program.own_rounding
        slack = share * terms + step.terms * precision.underflow
        if step.terms:
            slack[terms > precision.largest] = np.nan
        radius = width / 2 + slack
        self.ends[step], self.slack[step] = (centre - radius, centre + radius), slack

    def _bound_first_layer(self, step: Sum) -> bool:
        """Give a sum of the inputs exact bounds without a backward pass, if the regions can."""
        if self.regions.fills_ends:
            return True  # intervals are exact
        ((source, linear_map),) = step.parts
        if (exact := self.regions.ends_after(linear_map)) is None:
            return False
        slack = self.slack[step] + linear_map.absolute.forward(self.slack[source])
        self.ends[step] = exact[0] + step.shift - slack, exact[1] + step.shift + slack
        return True

    def _bound_nonlinear(self, step: Nonlinear) -> None:
        low, high = self.ends[step.sources[0]]
        least, most, self._lines[step] = step.relax(low, high)
        reads = step.gather(np.maximum(high, -low)).sum(1)
        slack = self.program.own_rounding * step.lipschitz * reads
        if step.rounds:
            slack += step.error(reads, np.maximum(most, -least), self.program.precision)
            least, most = least - slack, most + slack
        if (limits := step.limits) and self.program.precision.keeps_limits:  # an overflow stays NaN
            least, most = np.maximum(least, limits[0]), np.minimum(most, limits[1])
        self.ends[step], self.slack[step] = (least, most), slack

    def _refine(self, step: Sum, quota: int, tuning: int) -> None:
        """Replace the intervals that matter most by the bounds of backward passes."""
        low, high = self.ends[step]
        scores = urgency(self.program, step, low, high)
        wanted = int((scores > 0).sum(1).max())
        count = min(quota, wanted)
        self.is_partial |= count < wanted
        order, region = np.argsort(-scores)[:, :count], np.arange(self.count)[:, None]
        for part in self.batches(count):
            if self._clock and self._clock.is_up:
                return
            at = region, (picks := order[:, part])
            start = {source: _both_signs(c) for source, c in _rows(step, picks).items()}
            slack = np.tile(self.slack[step][at], 2)
            value = self._tune(start, _both_signs(step.shift[picks]), slack, tuning).value
            high[at] = np.fmin(high[at], value[:, : picks.shape[1]])
            low[at] = np.fmax(low[at], -value[:, picks.shape[1] :])

    def _backward(
        self,
        start: Coefficients,
        level: Floats,
        rounding: Floats,
        low_slopes: Coefficients,
        tape: Coefficients | None = None,
    ) -> LinearBound:
        """Send coefficients back to the input, by upper lines where they are positive."""
        pending = dict(start)
        for step in reversed(self.program.steps):
            if step not in pending:
                continue
            c = pending.pop(step)
            if tape is not None:
                tape[step] = c
            sizes = np.abs(c)
            rounding = rounding + dot(sizes, self.slack[step])
            if isinstance(step, Sum):
                level = level + c @ step.shift
                for source, linear_map in step.parts:
                    add_to(pending, source, linear_map.backward(c))
            elif isinstance(step, Nonlinear):
                lines = self._lines[step]
                level = level + dot(c, lines.intercept) + dot(sizes, lines.intercept_gap)
                slope, gap = lines.slope[:, None], lines.slope_gap[:, None]
                if step in low_slopes:
                    gap = (lines.high_slope[:, None] - low_slopes[step]) / 2
                    slope = low_slopes[step] + gap
                before = c[:, :, None] * slope
                before += sizes[:, :, None] * gap
                add_to(pending, step.sources[0], step.scatter(before))
        return LinearBound(level + rounding + self.regions.maximum(c), c, rounding)

    def _tune(
        self, start: Coefficients, level: Floats, rounding: Floats, tuning: int
    ) -> LinearBound:
        """Keep the best of several passes, each with its own lower lines for each function.

        The bound is the relaxed network's value at one point. So each step runs that network
        there, and raises the lower lines at the values that they meet.
        """
        tape: Coefficients | None = {} if tuning else None
        slopes: Coefficients = {}
        best = bound = self._backward(start, level, rounding, slopes, tape)
        for turn in range(tuning if self._lines else 0):
            assert tape is not None
            known = {self.program.input: self.regions.inputs(self.regions.maximiser(bound.c))}
            for step in reversed(tape):
                if isinstance(step, Sum):
                    known[step] = add_up(step, known)
                elif isinstance(step, Nonlinear):
                    lines, x = self._lines[step], step.gather(known[step.sources[0]])
                    slope, lower = slopes.get(step, lines.low_slope[:, None]), tape[step] < 0
                    below = (slope * x).sum(2) + lines.low_intercept[:, None]
                    above = (lines.high_slope[:, None] * x).sum(2) + lines.high_intercept[:, None]
                    known[step] = np.where(lower, below, above)
                    free = lines.slope_gap.any(1, keepdims=True) & lower
                    move = np.where(free[:, :, None], _FIRST_MOVE * _MOVE_DECAY**turn, 0)
                    slopes[step] = step.raised(slope, x, move)
            bound = self._backward(start, level, rounding, slopes, tape)
            better = bound.value < best.value
            c = np.where(better[:, :, None], bound.c, best.c)
            best = LinearBound(np.where(better, bound.value, best.value), c, best.rounding)
        return best


def add_to(pending: Coefficients, step: Step, c: Floats) -> None:
    pending[step] = pending[step] + c if step in pending else c


def _rows(step: Sum, picks: Indices) -> Coefficients:
    rows: Coefficients = {}
    for source, linear_map in step.parts:
        add_to(rows, source, linear_map.rows(picks))
    return rows


def _both_signs(rows: Floats) -> Floats:
    return np.concatenate([rows, -rows], axis=1)
