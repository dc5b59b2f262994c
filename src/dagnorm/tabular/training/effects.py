"""Splitting a network's outputs among the columns, exactly. This is DeepLIFT's rescale rule.

Each ReLU is replaced by its secant between a row and the *centre*, which is the mean of the
features. That makes the network linear, without changing its outputs at those two points. One
backward pass then gives each feature's part of the difference.
"""

from __future__ import annotations

import numpy as np

from dagnorm._common.arrays import Floats
from dagnorm.tabular.features.encoding import Encoding
from dagnorm.tabular.losses.base import Float32s
from dagnorm.tabular.targets.base import RowMatrix
from dagnorm.tabular.training.weights import ByLayer, Weights

_ROWS_IN_CACHE = 250
_MOST_DIRECTIONS = 4


def parts_by_column(
    encoding: Encoding,
    network: Weights,
    centre: Floats,
    x: RowMatrix,
    sums: ByLayer,
    direction: RowMatrix,
) -> RowMatrix:
    """Split ``direction · (outputs − outputs at the centre)``, as (rows, columns).

    ``sums`` come from the forward pass on the dense features ``x``.
    """
    centre_sums = network.forward(centre[None]).sums
    slopes = {
        index: _secant_slope(sums[index], centre_sums[index])
        for index in sums
        if network.spec.layers[index].relu
    }
    by_feature = network.input_gradient(network.backward(direction, slopes)) * (x - centre)

    # Add up each column's features. A column without any takes another's total, times zero.
    used, starts = np.unique(encoding.owners, return_index=True)
    totals = np.add.reduceat(by_feature, starts, axis=1)
    columns = np.arange(len(encoding.columns))
    positions = np.searchsorted(used, columns) % len(used)
    has_features = (used[positions] == columns).astype(float)
    return totals[:, positions] * has_features + 0.0  # adding 0 turns −0 into 0


def column_effects(encoding: Encoding, network: Weights, x: Floats) -> Floats:
    """Return how far each column moves the outputs on these rows, as a standard deviation."""
    x = x.astype(np.float32)
    network = network.like(network.flat.astype(np.float32))
    centre = x.mean(axis=0)
    directions = _directions(network.spec.outputs, len(x))
    parts = np.empty((len(directions), len(x), len(encoding.columns)))
    for start in range(0, len(x), _ROWS_IN_CACHE):
        rows = slice(start, start + _ROWS_IN_CACHE)
        sums = network.forward(x[rows]).sums
        for k, direction in enumerate(directions[:, rows]):
            parts[k, rows] = parts_by_column(encoding, network, centre, x[rows], sums, direction)
    return np.sqrt(parts.var(axis=1).sum(axis=0))


def _secant_slope(one: RowMatrix, other: RowMatrix) -> RowMatrix:
    """Return the ReLU's mean slope between two sums: the share of that stretch that is above 0."""
    high = np.maximum(np.maximum(one, other), 0.0)
    low = np.minimum(np.minimum(one, other), 0.0)
    length = high - low
    return high / np.where(length > 0.0, length, 1.0)


def _directions(outputs: int, rows: int) -> Float32s:
    """Return the combinations of outputs to split, as (directions, rows, outputs).

    Few outputs are taken one by one. Many are added up with random signs, which gives their total
    variance up to a factor.
    """
    if outputs <= _MOST_DIRECTIONS:
        return np.eye(outputs, dtype=np.float32)[:, None].repeat(rows, axis=1)
    signs = np.array([-1, 1], np.float32)
    return np.random.default_rng(0).choice(signs, (_MOST_DIRECTIONS, rows, outputs))
