"""Numbers whose exact value identifies an item, as a distance does a route.

The search gives such a column a *twin*: a category with a level for each value that recurs. After
training, each level becomes a narrow peak among the number's own ramps. So the finished model has
only the table's columns, and is piecewise linear in every number like any other model.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dagnorm._common.arrays import Floats
from dagnorm.tabular.features.columns import Categorical, Numeric
from dagnorm.tabular.features.encoding import Encoding
from dagnorm.tabular.training.levels import SIGNIFICANT, agreement, is_in_several_folds, sum_by_code
from dagnorm.tabular.training.surgery import convert_inputs
from dagnorm.tabular.training.training_set import TrainingSet
from dagnorm.tabular.training.validation import CVResult
from dagnorm.tabular.training.weights import Weights

_FEWEST_VALUES = 14  # with fewer, the smooth candidate already has a ramp between every two
_MOST_ITEMS = 1000  # in all columns together. Each takes three knots.
_LEAST_GAIN = 0.03  # the share of the squared residuals that a column's items must explain
_PRIOR_ROWS = 2  # an item's mean residual is shrunk as if it had this many more rows at zero
_NARROW_GAP = 0.1  # no peak is wider than this quantile of the gaps between values allows


class Items(NamedTuple):
    """The rising ``values`` that recur in a column, and how far each one's peak reaches."""

    column: int
    values: Floats
    reaches: Floats


def find_items(data: TrainingSet, result: CVResult) -> list[Items]:
    """Return the numbers whose rows with equal values have similar residuals in ``result``."""
    problem = result.problem
    residuals = problem.residuals(result.outputs).astype(float) * problem.weights[:, None]
    residuals -= residuals.mean(axis=0)
    rows = data.rows[: len(residuals)]

    found = []
    for j, column in enumerate(data.base_encoding.columns):
        if not isinstance(column, Numeric) or data.directions[j]:
            continue
        cells = _filled(column, data.values[j][rows])
        values, codes, counts = np.unique(cells, return_inverse=True, return_counts=True)
        if not _FEWEST_VALUES <= len(values) < len(cells):
            continue
        gain = _share_explained(codes, problem.folds, residuals)
        if gain > _LEAST_GAIN and agreement(codes, problem.folds, residuals) > SIGNIFICANT:
            counts[~is_in_several_folds(codes, problem.folds)] = 0
            found.append((gain, j, values, counts))

    chosen, room = [], _MOST_ITEMS
    for _, j, values, counts in sorted(found, key=lambda it: -it[0]):
        counts[[0, -1]] = 0  # a peak at an end would reach outside the column's range
        commonest = np.argsort(-counts, kind="stable")[: min(room, np.count_nonzero(counts))]
        if len(commonest):
            chosen.append(_items_at(j, values, np.sort(commonest)))
            room -= len(commonest)
    return chosen


def add_twins(data: TrainingSet, found: Sequence[Items]) -> TrainingSet:
    """Append a category for each of these numbers."""
    columns, values = list(data.base_encoding.columns), list(data.values)
    for items in found:
        number = columns[items.column]
        assert isinstance(number, Numeric)
        cells = _filled(number, values[items.column])
        codes = np.searchsorted(items.values, cells).clip(max=len(items.values) - 1)
        values.append(np.where(items.values[codes] == cells, codes, -1.0))
        columns.append(Categorical(number.name, tuple(map(str, items.values))))
    directions = data.directions + [0] * len(found)
    encoding = Encoding(tuple(columns))
    return replace(data, base_encoding=encoding, values=values, directions=directions)


def remove_twins(
    encoding: Encoding, network: Weights, found: Sequence[Items]
) -> tuple[Encoding, Weights]:
    """Turn the twins into peaks. The outputs on the rows that were searched stay the same."""
    count = len(encoding.columns) - len(found)
    coarse = Encoding(encoding.columns[:count])
    numbers = {}
    for items in found:
        number = coarse.columns[items.column]
        assert isinstance(number, Numeric)
        numbers[items.column] = number.with_knots(_corners(items))
    fine = Encoding(tuple(numbers.get(j, column) for j, column in enumerate(coarse.columns)))

    def convert(weights: Floats) -> Floats:
        converted = coarse.convert(weights[:, : coarse.size], fine)
        for items, heights in zip(found, encoding.by_column(weights)[count:], strict=True):
            knots, corners = numbers[items.column].knots, _corners(items)
            at_corners = np.zeros((len(weights), len(corners)))
            at_corners[:, np.searchsorted(corners, items.values)] = heights
            at_knots = np.array([np.interp(knots, corners, row) for row in at_corners])
            # The ramps follow the linear feature, and each rises by 2 between its knots.
            fine.by_column(converted)[items.column][:, 1 : len(knots)] += np.diff(at_knots) / 2
        return converted

    return fine, convert_inputs(network, convert)


def _filled(column: Numeric, cells: Floats) -> Floats:
    return np.where(np.isnan(cells), column.fill, cells)


def _share_explained(codes: NDArray[np.intp], folds: NDArray[np.intp], residuals: Floats) -> float:
    """Predict each residual from its value's rows in other folds. Return the squared cosine."""
    cells = codes * (folds.max() + 1) + folds
    others = sum_by_code(codes, residuals)[codes] - sum_by_code(cells, residuals)[cells]
    counts = np.bincount(codes)[codes] - np.bincount(cells)[cells]
    guesses = others / (counts[:, None] + _PRIOR_ROWS)
    product = float((guesses * residuals).sum())
    return product**2 / float((guesses**2).sum() * (residuals**2).sum()) if product > 0 else 0.0


def _items_at(column: int, values: Floats, places: NDArray[np.intp]) -> Items:
    """Let each peak reach a third of the way to the nearest other value, so that none overlap."""
    gaps = np.diff(values)
    gaps = gaps.clip(max=np.quantile(gaps, _NARROW_GAP))
    return Items(column, values[places], np.minimum(gaps[places - 1], gaps[places]) / 3)


def _corners(items: Items) -> Floats:
    return np.unique([items.values - items.reaches, items.values, items.values + items.reaches])
