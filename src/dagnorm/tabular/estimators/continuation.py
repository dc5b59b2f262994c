"""How far a trained model follows each number and date past its training range.

The constants were chosen on the series of benchmarks/continuation.py, and on its tuned tables.
"""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import replace
from typing import TypeGuard

import numpy as np
from numpy.typing import NDArray

from dagnorm._common.arrays import Mask
from dagnorm.tabular.estimators.scope import rising_columns
from dagnorm.tabular.features.columns import Column, Numeric, Ordered, number_of, with_number
from dagnorm.tabular.features.encoding import ColumnValues, Encoding

# These are shares of a column's range, without its extreme values.
_REACH = 0.2  # how far a slope is continued. Further out, a wrong one costs more than none.
_WINDOW = 0.5  # the outer part of the range, whose mean slope is continued
_TREND_WINDOW = 0.25  # the same for time, in which the recent past says more
_LINEAR_REACH = 100  # a linear model stops here, so that its scores stay finite
_LARGEST = np.finfo(float).max


def horizons(
    encoding: Encoding, values: ColumnValues, order: NDArray[np.intp] | None, held: Mask
) -> dict[int, float]:
    """Return, for each column that rises along the order, how far the ``held`` rows lie ahead."""
    if order is None:
        return {}
    rising = rising_columns(encoding, values, order)
    return {j: float(values[j].max()) - float(values[j][~held].max()) for j in rising}


def continue_slopes(
    encoding: Encoding, declared: Container[str], horizons: Mapping[int, float]
) -> Encoding:
    """Continue every number and date whose range was not ``declared``.

    No feature changes on a training row, so a network that was trained before stays valid.
    """
    columns = list(encoding.columns)
    for j, column in enumerate(columns):
        if _has_range(column) and column.name not in declared:
            if j in horizons:
                trend = _continue(number_of(column), _TREND_WINDOW, _REACH, horizons[j])
                columns[j] = with_number(column, replace(trend, is_trend=True))
            else:
                columns[j] = with_number(column, _continue(number_of(column), _WINDOW, _REACH))
    return Encoding(tuple(columns))


def unclipped(encoding: Encoding) -> Encoding:
    """Let every number and date run on at its outermost slope, as in a linear model."""
    columns = list(encoding.columns)
    for j, column in enumerate(columns):
        if _has_range(column):
            columns[j] = with_number(column, _continue(number_of(column), 0, _LINEAR_REACH))
    return Encoding(tuple(columns))


def _has_range(column: Column) -> TypeGuard[Ordered]:
    return isinstance(column, Ordered) and number_of(column).low < number_of(column).high


def _continue(number: Numeric, window: float, reach: float, horizon: float = 0) -> Numeric:
    """Go on for ``reach`` at both ends, and upwards at least for the distance ``horizon``."""
    first, last = number.ends
    distance = 2 * reach * _half_width(number)
    stops = np.clip([first - distance, last + max(distance, horizon)], -_LARGEST, _LARGEST)
    anchors = anchor(number, 0, window), anchor(number, 1, window)
    return replace(number, stops=tuple(stops.tolist()), anchors=anchors)


def anchor(number: Numeric, side: int, window: float) -> float:
    """Return the nearest knot that lies more than a ``window`` from the lower or the upper end."""
    knots = np.array(number.knots or number.ends)
    far_enough = knots[np.abs(knots / 2 - number.ends[side] / 2) > window * _half_width(number)]
    return float(far_enough[-1] if side else far_enough[0])


def _half_width(number: Numeric) -> float:
    """Halving first keeps the width of any finite range finite."""
    return number.high / 2 - number.low / 2
