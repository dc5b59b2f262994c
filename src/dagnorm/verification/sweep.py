"""Linear bound propagation (CROWN; Zhang et al., 2018) over a batch of regions.

The bounds hold for the model as it runs. Each step has a *slack*: the most by which rounding, the
model's and our own, can move its entries. Overflow gives NaN, which callers read as no bound.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from dagnorm._common.arrays import Floats
from dagnorm.network.flat.maps import dot
from dagnorm.network.flat.program import Program, add_up
from dagnorm.network.flat.steps import TINY, Lines, Nonlinear, Pool, Step, Sum
from dagnorm.verification.budget import urgency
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
    """Bounds on every step. ``allowances`` says how many entries of each may get a backward pass.

    With ``forward``, each step also gets a linear form in the coordinates (see `Boxes.image`).
    Where those are few, that is nearly as tight as backward passes, and far cheaper.

    The output is left with intervals, for its caller to improve by `upper`.
    """

    def __init__(
        self,
        program: Program,
        regions: Boxes,
        allowances: Mapping[Step, int],
        tuning: int = 0,
        advance: Callable[[float], None] | None = None,
        *,
        forward: bool = False,
    ) -> None:
        self.program, self.regions, self.count = program, regions, len(regions.low)
        self.ends: dict[Step, tuple[Floats, Floats]] = {}
        self._slack: dict[Step, Floats] = {}
        self._lines: dict[Step, Lines] = {}
        self._forms: dict[Step, Floats] = {}
        first, last = program.steps[0], program.steps[-1]
        for step in program.steps:
            if isinstance(step, Sum):
                self._bound_sum(step)
                if forward and step is not last:
                    self._carry_form(step)
                exact = regions.fills_ends and step.sources == (first,)
                if step in allowances and not exact and step is not last:
                    self._refine(step, allowances[step], tuning)
            elif isinstance(step, Nonlinear):
                self._bound_nonlinear(step)
            else:  # the model may round its inputs to its own type
                low, high = regions.input_ends()
                precision, sizes = program.precision, np.maximum(high, -low)
                slack = (precision.unit + program.own_rounding) * sizes + precision.underflow
                slack[sizes > precision.largest] = np.nan
                self.ends[step], self._slack[step] = (low - slack, high + slack), slack
            if advance:
                advance(1 / len(program.steps))

    def upper(self, c: Floats, tuning: int = 0) -> LinearBound:
        """Bound linear functions of the output, with ``tuning`` steps on the lower lines."""
        zeros = np.zeros(c.shape[:2])
        return self._tuned({self.program.steps[-1]: c}, zeros, zeros, tuning)

    def parts(self, functions: int) -> Iterator[slice]:
        """Cut a number of functions into runs that are small enough to bound together."""
        step = max(1, _ENTRIES_AT_ONCE // (self.count * self.program.widest))
        return (slice(start, start + step) for start in range(0, functions, step))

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
                for source, map in step.parts:
                    charges[source] += map.absolute.backward(share) * widths[source]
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
        for source, map in step.parts:
            low, high = self.ends[source]
            centre = centre + map.forward((low + high) / 2)
            spread = spread + map.absolute.forward(np.array([high - low, np.maximum(high, -low)]))
        width, terms = spread[0], spread[1] + step.shift_terms
        share = precision.of_sum(step.terms) + self.program.own_rounding
        slack = share * terms + step.terms * precision.underflow
        if step.terms:
            slack[terms > precision.largest] = np.nan
        radius = width / 2 + slack
        self.ends[step], self._slack[step] = (centre - radius, centre + radius), slack

    def _bound_nonlinear(self, step: Nonlinear) -> None:
        low, high = self.ends[step.sources[0]]
        least, most, self._lines[step] = step.relax(low, high)
        reads = step.gather(np.maximum(high, -low)).sum(1)
        slack = self.program.own_rounding * step.lipschitz * reads
        if step.rounds:
            slack += step.error(reads, np.maximum(most, -least), self.program.precision)
            least, most = least - slack, most + slack
        limits = getattr(step, "limits", None)
        if limits and self.program.precision.keeps_limits:  # an overflow stays NaN
            least, most = np.maximum(least, limits[0]), np.minimum(most, limits[1])
        self.ends[step], self._slack[step] = (least, most), slack

    def _carry_form(self, step: Sum) -> None:
        """Find a sum's form from those of its sources, and narrow its bounds by it."""
        form = np.zeros((self.count, self.regions.low.shape[1] + 2, step.size))
        form[:, 0], form[:, -1] = step.shift, self._slack[step]
        for source, map in step.parts:
            if source is self.program.steps[0]:
                form += self.regions.image(map)
                error = self._slack[source]
            else:
                own = self._form(source)
                form[:, :-1] += map.forward(own[:, :-1])
                error = own[:, -1] + self.program.own_rounding * np.abs(own).sum(1)
            form[:, -1] += map.absolute.forward(error)
        (low, high), radius = self.ends[step], np.abs(form[:, 1:]).sum(1)
        self.ends[step] = (
            np.maximum(low, form[:, 0] - radius),
            np.minimum(high, form[:, 0] + radius),
        )
        self._forms[step] = form

    def _form(self, step: Step) -> Floats:
        """An activation lies between two lines of the upper one's slope. Others keep intervals."""
        if step not in self._forms:
            (source,), (low, high), lines = step.sources, self.ends[step], self._lines[step]
            if isinstance(step, Pool) or not source.sources:
                form = np.zeros((self.count, self.regions.low.shape[1] + 2, step.size))
                form[:, 0], form[:, -1] = (low + high) / 2, (high - low) / 2
            else:
                form = self._form(source) * lines.high_slope
                form[:, 0] += lines.intercept
                form[:, -1] = np.abs(form[:, -1]) + lines.intercept_gap + self._slack[step]
            self._forms[step] = form
        return self._forms[step]

    def _refine(self, step: Sum, allowance: int, tuning: int) -> None:
        """Replace the intervals that matter most by the bounds of backward passes."""
        low, high = self.ends[step]
        scores = urgency(self.program, step, low, high)
        count = min(allowance, int((scores > 0).sum(1).max()))
        order, region = np.argsort(-scores)[:, :count], np.arange(self.count)[:, None]
        for part in self.parts(count):
            at = region, (picks := order[:, part])
            start: Coefficients = {}
            for source, map in step.parts:
                _add(start, source, _both_signs(map.rows(picks)))
            slack = np.tile(self._slack[step][at], 2)
            value = self._tuned(start, _both_signs(step.shift[picks]), slack, tuning).value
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
            rounding = rounding + dot(sizes, self._slack[step])
            if isinstance(step, Sum):
                level = level + c @ step.shift
                for source, map in step.parts:
                    _add(pending, source, map.backward(c))
            elif isinstance(step, Nonlinear):
                lines = self._lines[step]
                level = level + dot(c, lines.intercept) + dot(sizes, lines.intercept_gap)
                slope, gap = lines.slope[:, None], lines.slope_gap[:, None]
                if step in low_slopes:
                    gap = (lines.high_slope[:, None] - low_slopes[step]) / 2
                    slope = low_slopes[step] + gap
                before = c[:, :, None] * slope
                before += sizes[:, :, None] * gap
                _add(pending, step.sources[0], step.scatter(before))
        return LinearBound(level + rounding + self.regions.maximum(c), c, rounding)

    def _tuned(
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
            known = {self.program.steps[0]: self.regions.inputs(self.regions.maximiser(bound.c))}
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


def _add(pending: Coefficients, step: Step, c: Floats) -> None:
    pending[step] = pending[step] + c if step in pending else c


def _both_signs(rows: Floats) -> Floats:
    return np.concatenate([rows, -rows], axis=1)
