"""The steps of a program: sums, and nonlinear steps that lie between two linear functions.

Every value is a flat float64 vector. Bounds are arrays shaped (regions, size).
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dagnorm._common.arrays import Floats
from dagnorm.network.flat.maps import Indices, Map, Take

TINY = 1e-300  # stands in for a divisor of 0


class Precision(NamedTuple):
    """The number type in which the model runs."""

    unit: float = 2.0**-53
    """The largest relative error of one rounding."""
    underflow: float = 1e-150
    """The largest absolute error of one operation near zero."""
    largest: float = 1e300
    keeps_limits: bool = True
    """Whether a sigmoid never passes 1, and so on. onnxruntime's approximations do pass it."""

    def of_sum(self, terms: int) -> float:
        """Bound the error of a sum in any order, as a share of its terms' absolute sum.

        Types of 16 bits accumulate in float32. The six extra roundings cover a product's own, a
        bias and a scale such as batch norm's. A sum of no terms stands for an exact copy.
        """
        accumulated = (terms + 6) * min(self.unit, 2.0**-24)
        return math.expm1(accumulated + 2 * self.unit) if terms else 0.0


class Step:
    """A vector that is computed from ``sources``. This base class is the program's input."""

    taps = 1
    """How many entries of its source one entry of a nonlinear step reads."""

    def __init__(self, size: int, sources: Sequence[Step] = ()) -> None:
        self.size, self.sources = size, tuple(sources)


class Sum(Step):
    """``Σ maps[i] · sources[i] + shift``. The model adds up to ``terms`` numbers for each entry."""

    def __init__(
        self, size: int, parts: Sequence[tuple[Step, Map]], terms: int, shift: Floats | None = None
    ) -> None:
        super().__init__(size, [source for source, _ in parts])
        self.parts, self.terms = parts, terms
        self.shift = np.zeros(size) if shift is None else shift
        self.shift_terms = np.abs(self.shift)
        """The absolute sum of the numbers from which the model computes the shift."""

    @classmethod
    def of(cls, source: Step, linear_map: Map, terms: int = 0, shift: Floats | None = None) -> Sum:
        return cls(linear_map.size, [(source, linear_map)], terms, shift)


def concatenate(steps: list[Step]) -> Step:
    """Lay steps end to end."""
    if len(steps) == 1:
        return steps[0]
    owner = np.repeat(np.arange(len(steps)), [step.size for step in steps])
    place = np.concatenate([np.arange(step.size) for step in steps])
    takes = [Take(np.where(owner == i, place, -1), step.size) for i, step in enumerate(steps)]
    return Sum(len(owner), list(zip(steps, takes, strict=True)), 0)


class Lines:
    """Linear functions below and above a step, over the bounds on its source.

    Slopes are shaped (regions, taps, size), and intercepts (regions, size). The two functions are
    also kept as a middle one, plus or minus a gap.
    """

    def __init__(
        self, low_slope: Floats, low_intercept: Floats, high_slope: Floats, high_intercept: Floats
    ) -> None:
        self.low_slope, self.high_slope = low_slope, high_slope
        self.low_intercept, self.high_intercept = low_intercept, high_intercept
        self.slope_gap = (high_slope - low_slope) / 2
        self.intercept_gap = (high_intercept - low_intercept) / 2
        self.slope, self.intercept = low_slope + self.slope_gap, low_intercept + self.intercept_gap


class Nonlinear(Step, ABC):
    """Each entry is a function of a few entries of the source: its *taps*."""

    lipschitz = 1.0  # of one entry, against the Euclidean length of its taps
    rounds = False  # whether the model's result has a rounding error of its own
    limits: tuple[float, float] | None = None  # of a function that rises from one to the other

    def __init__(self, source: Step) -> None:
        super().__init__(source.size, [source])

    def gather(self, x: Floats) -> Floats:
        """Read the source as (..., taps, size)."""
        return x[..., None, :]

    def scatter(self, c: Floats) -> Floats:
        """The transpose of `gather`."""
        return c[..., 0, :]

    @abstractmethod
    def value(self, x: Floats) -> Floats: ...

    @abstractmethod
    def derivative(self, x: Floats) -> Floats:
        """Return how fast each entry moves with each of its taps, shaped (rows, taps, size)."""

    @abstractmethod
    def relax(self, low: Floats, high: Floats) -> tuple[Floats, Floats, Lines]:
        """Return the step's bounds and lines in exact arithmetic, given its source's bounds."""

    def error(self, reads: Floats, gives: Floats, precision: Precision) -> Floats:
        """Bound the rounding error, if it `rounds`, given the sizes of the source and result."""
        raise NotImplementedError

    def raised(self, slopes: Floats, x: Floats, amount: Floats) -> Floats:
        """Move the lower line's slopes by ``amount``, so that it rises at x and stays valid."""
        return slopes


class Relu(Nonlinear):
    def value(self, x: Floats) -> Floats:
        return np.maximum(x, 0)

    def derivative(self, x: Floats) -> Floats:
        return self.gather((x > 0).astype(float))

    def relax(self, low: Floats, high: Floats) -> tuple[Floats, Floats, Lines]:
        below, above = np.minimum(low, 0), np.maximum(high, 0)
        chord = above / np.maximum(above - below, TINY)
        lower_slope = chord.round()  # 0 or 1, whichever leaves the smaller gap
        lines = Lines(lower_slope[:, None], np.zeros_like(chord), chord[:, None], -below * chord)
        return low - below, above, lines

    def raised(self, slopes: Floats, x: Floats, amount: Floats) -> Floats:
        return (slopes + amount * np.sign(x)).clip(0, 1)


class Pool(Nonlinear):
    """A function of windows. ``table`` is shaped (taps, size), with −1 for a tap on nothing."""

    def __init__(self, source: Step, table: Indices) -> None:
        super().__init__(source)
        (self.taps, self.size), self.table = table.shape, table
        self.take = Take(table.ravel(), source.size)
        self.absent = np.where(table < 0, -np.inf, 0)

    def gather(self, x: Floats) -> Floats:
        return self.take.forward(x).reshape(*x.shape[:-1], self.taps, self.size)

    def scatter(self, c: Floats) -> Floats:
        return self.take.backward(c.reshape(*c.shape[:-2], -1))


class Maximum(Pool):
    def value(self, x: Floats) -> Floats:
        return (self.gather(x) + self.absent).max(-2)

    def derivative(self, x: Floats) -> Floats:
        return (self.gather(x) + self.absent == self.value(x)[:, None]).astype(float)

    def relax(self, low: Floats, high: Floats) -> tuple[Floats, Floats, Lines]:
        """For any t, the maximum is at most ``t + Σ relu(x − t)``, and each ReLU at most its chord.

        t is chosen so that only one tap can pass it. Any one tap is a lower bound.
        """
        low, high = self.gather(low), self.gather(high)
        lows, highs = low + self.absent, high + self.absent
        least = lows.max(1)
        t = np.maximum(least, np.sort(highs, 1)[:, -2]) if self.taps > 1 else least
        chords = np.maximum(highs - t[:, None], 0) / np.maximum(high - low, TINY)
        best = (lows + highs).argmax(1)[:, None] == np.arange(self.taps)[:, None]
        lines = Lines(best.astype(float), np.zeros_like(t), chords, t - (chords * low).sum(1))
        return least, highs.max(1), lines

    def raised(self, slopes: Floats, x: Floats, amount: Floats) -> Floats:
        """Any average of the taps is a lower bound."""
        best = (x + self.absent).argmax(-2)[..., None, :] == np.arange(self.taps)[:, None]
        return slopes + amount / 2 * (best - slopes)


class LogSumExp(Pool):
    rounds = True

    def value(self, x: Floats) -> Floats:
        return np.logaddexp.reduce(self.gather(x), -2)

    def derivative(self, x: Floats) -> Floats:
        return np.exp(self.gather(x) - self.value(x)[:, None])

    def relax(self, low: Floats, high: Floats) -> tuple[Floats, Floats, Lines]:
        """It is convex, so it is above its tangent. Hoeffding's lemma bounds by how much."""
        middle = low / 2 + high / 2
        centre, radius, height = self.gather(middle), self.gather(high - middle), self.value(middle)
        slopes = np.exp(centre - height[:, None])
        intercept = height - (slopes * centre).sum(1)
        spread = np.sort(radius, 1)[:, -2:].sum(1)
        least, most = self.value(low), self.value(high)
        excess = spread**2 / 8
        is_tangent_tighter = excess < most - height  # otherwise the upper line is flat
        high_slopes = np.where(is_tangent_tighter[:, None], slopes, 0)
        high_intercept = np.where(is_tangent_tighter, intercept + excess, most)
        return least, most, Lines(slopes, intercept, high_slopes, high_intercept)

    def error(self, reads: Floats, gives: Floats, precision: Precision) -> Floats:
        return precision.of_sum(self.taps) * (1 + gives)
