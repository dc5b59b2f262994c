"""Lines around any activation, from its values and its `ActivationRule` alone, and the softmax."""

import math
from collections.abc import Callable

import numpy as np

from dagnorm._common.arrays import Floats
from dagnorm.network.flat.maps import Matrix, Scale, Take
from dagnorm.network.flat.steps import TINY, Lines, LogSumExp, Nonlinear, Precision, Step, Sum

_REACH = 12  # the table of slopes runs to ±sinh(12), about 80,000
_TABLE_CELLS = 2048  # in that table
_CELLS = 16  # in the grid between the bounds of one entry
_MOST_VALUES = 2**20  # grids are coarser where they would hold more
_MOST_DIFFERENCES = 2**21  # between two logits, each of which a softmax bounds as one function


class Curve(Nonlinear):
    """``function`` entry by entry, on vectors that have ``shape`` in the model.

    On a cell of width h where the slope varies by v, a function is within ``h v / 4`` of its chord.
    A table of chords shows where the slope turns. The part of ``bend`` that the table does not
    account for may hide anywhere, and is added to every v.

    ``lipschitz`` and ``bend`` are numbers, or arrays if the function differs by channel. ``limits``
    are given for a function that is known to rise from one to the other. If the model
    ``takes_exp`` of the input on the way, a large input overflows.
    """

    rounds = True

    def __init__(
        self,
        source: Step,
        function: Callable[[Floats], Floats],
        lipschitz: Floats | float,
        bend: Floats | float,
        shape: tuple[int, ...] | None = None,
        limits: tuple[float, float] | None = None,
        takes_exp: bool = False,
    ) -> None:
        super().__init__(source)
        self.function, self.shape, self.limits = function, shape or (self.size,), limits
        self.takes_exp = takes_exp
        self.lipschitz, channels = float(np.max(lipschitz)), np.shape(lipschitz)
        count = math.prod(channels)
        self._channel = np.broadcast_to(np.arange(count).reshape(channels), self.shape).ravel()

        cells = max(32, min(_TABLE_CELLS, _MOST_VALUES // count))
        grid = np.sinh(np.linspace(-_REACH, _REACH, cells + 1))[:, None]
        values = function(grid.repeat(count, 1).reshape(-1, *channels)).reshape(-1, count)
        slopes = np.diff(values, axis=0) / np.diff(grid, axis=0)
        self._turned = np.abs(np.diff(slopes, axis=0, prepend=slopes[:1])).cumsum(0)
        self._hidden = (np.ravel(bend) - self._turned[-1]).clip(0) + 1e-8 * self.lipschitz
        self.slopes = (
            max(float((slopes - self._hidden).min()), -self.lipschitz),
            min(float((slopes + self._hidden).max()), self.lipschitz),
        )
        """The least and the greatest slope that it can have."""

    def value(self, x: Floats) -> Floats:
        return self.function(x.reshape(-1, *self.shape)).reshape(x.shape)

    def derivative(self, x: Floats) -> Floats:
        """A central difference, which is close enough to point an attack downhill."""
        step = 1e-4 * (1 + np.abs(x))
        return self.gather((self.value(x + step) - self.value(x - step)) / (2 * step))

    def relax(self, low: Floats, high: Floats) -> tuple[Floats, Floats, Lines]:
        # Equal steps in arcsinh keep cells narrow near zero, where activations bend.
        cells = max(2, min(_CELLS, _MOST_VALUES // self.size))
        places = np.linspace(np.arcsinh(low), np.arcsinh(high), cells + 1)
        grid = np.sinh(places).clip(low, high)
        grid[0], grid[-1] = low, high
        values, widths, last = self.value(grid), np.diff(grid, axis=0), len(self._turned) - 1
        in_table = (places + _REACH) * ((last + 1) / (2 * _REACH))
        at = np.nan_to_num(in_table).clip(0, last).astype(int)
        # Two more cells on each side cover the turns that the table places just outside.
        before, after = (at[:-1] - 2).clip(0), (at[1:] + 2).clip(max=last)
        turns = self._turned[after, self._channel] - self._turned[before, self._channel]
        sway = widths * (turns + self._hidden[self._channel]).clip(max=2 * self.lipschitz)

        slope = (values[-1] - values[0]) / np.maximum(high - low, TINY)
        slope = slope.clip(*self.slopes)
        below, above = _extremes(values - slope * grid, sway)
        least, most = (values[0], values[-1]) if self.limits else _extremes(values, sway)
        return least, most, Lines(slope[:, None], below, slope[:, None], above)

    def error(self, reads: Floats, gives: Floats, precision: Precision) -> Floats:
        unit = max(8 * precision.unit, 2.0**-32)  # softplus jumps by that much at its threshold
        error = unit * (gives + self.lipschitz * (1 if self.limits else 1 + reads))
        return np.where(self.takes_exp & (reads > math.log(precision.largest)), np.nan, error)


def _extremes(values: Floats, sway: Floats) -> tuple[Floats, Floats]:
    """Bound a function from its values on a grid.

    ``sway`` is each cell's width times the variation of the slope in it. If the function changes
    by more than that across a cell, it is monotone there, and its extremes are at the ends.
    """
    left, right = values[:-1], values[1:]
    beyond = (sway - np.abs(right - left)).clip(0) / 4
    return (np.minimum(left, right) - beyond).min(0), (np.maximum(left, right) + beyond).max(0)


def softmax(logits: Step, shape: tuple[int, ...], axis: int, *, log: bool) -> Step:
    """Append a softmax along one axis, as ``log p_k = −log Σ_j exp(z_j − z_k)``."""
    size, classes = logits.size, shape[axis]
    groups = np.moveaxis(np.arange(size).reshape(shape), axis, 0).reshape(classes, -1)
    group_of = np.argsort(groups.ravel()) % groups.shape[1]
    result: Step
    if size * classes <= _MOST_DIFFERENCES:
        # Each difference is bounded as one function, which is tighter than bounding two logits.
        pairs = np.stack(np.broadcast_arrays(groups[:, group_of], np.arange(size)), -1)
        rows = np.arange(size * classes)[:, None]
        apart = Matrix.of_entries([1.0, -1.0], rows, pairs.reshape(-1, 2), (len(rows), size))
        total = LogSumExp(Sum.of(logits, apart), rows.reshape(classes, size))
        result = Sum.of(total, Scale(-1.0, size))
    else:
        total = LogSumExp(logits, groups)
        spread = Sum.of(total, Take(group_of, total.size))
        result = Sum(size, [(logits, Scale(1.0, size)), (spread, Scale(-1.0, size))], 2)
    if log:
        return result
    return Curve(result, lambda z: np.exp(np.minimum(z, 0)), 1, 2, limits=(0, 1))
