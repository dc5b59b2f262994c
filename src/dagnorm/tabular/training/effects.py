"""Splitting a network's outputs among the columns, exactly. This is DeepLIFT's rescale rule.

Each ReLU is replaced by its secant between a row and the *centre*, which is the mean of the
features. That makes the network linear, without changing its outputs at those two points. One
backward pass then gives each feature's part of the difference.
"""

from __future__ import annotations

import numpy as np

from dagnorm._common.arrays import Floats
from dagnorm.tabular.features.encoding import Encoding
from dagnorm.tabular.features.sparse import SparseFeatures
from dagnorm.tabular.losses.base import Float32s
from dagnorm.tabular.targets.base import RowMatrix
from dagnorm.tabular.training.weights import ByLayer, Weights

_ROWS_IN_CACHE = 250
_MOST_DIRECTIONS = 4
_FEWEST_SPARSE_ROWS = 128  # for fewer, the way to the typical row costs more than it saves
_TINY = 1e-30  # a float32 holds it too


def parts_by_column(
    encoding: Encoding,
    network: Weights,
    centre: Floats,
    x: RowMatrix,
    sums: ByLayer,
    direction: RowMatrix,
) -> RowMatrix:
    """Split ``direction · (outputs − outputs at the centre)``, as (rows, columns).

    ``sums`` come from the forward pass on ``x``: an array, `SparseFeatures` or their stand-in.
    """
    centre_sums = network.forward(centre[None]).sums
    slopes = {
        index: _secant_slope(sums[index], centre_sums[index])
        for index in sums
        if network.spec.layers[index].relu
    }
    by_sums = network.backward(direction, slopes)
    if isinstance(x, SparseFeatures) and len(x) >= _FEWEST_SPARSE_ROWS and not x.is_nearly_dense:
        return _sparse_parts(encoding, network, centre, x, by_sums)
    features = x if isinstance(x, np.ndarray) else x.dense()
    return _sum_by_column(encoding, network.input_gradient(by_sums) * (features - centre))


def _sparse_parts(
    encoding: Encoding, network: Weights, centre: Floats, x: SparseFeatures, by_sums: ByLayer
) -> Floats:
    """Go from the centre to the typical row, and from there by the few entries that differ."""
    to_typical = x.typical_features() - centre
    parts = np.zeros((len(x), len(encoding.columns)))
    for index, by_sum in by_sums.items():
        if network.spec.layers[index].reads_inputs:
            weight = network.pairs[index][0][:, : x.d]
            parts += by_sum @ _sum_by_column(encoding, weight * to_typical)
            parts += x.split_product(weight.T, by_sum, encoding.owners, len(encoding.columns))
    return parts


def _sum_by_column(encoding: Encoding, by_feature: RowMatrix) -> RowMatrix:
    """Add up each column's features. A column without any takes another's total, times zero."""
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
    high = np.maximum(one, np.maximum(other, 0.0))
    low = np.minimum(one, np.minimum(other, -_TINY))  # so that no length is 0
    return high / (high - low)


def _directions(outputs: int, rows: int) -> Float32s:
    """Return the combinations of outputs to split, as (directions, rows, outputs).

    Few outputs are taken one by one. Many are added up with random signs, which gives their total
    variance up to a factor.
    """
    if outputs <= _MOST_DIRECTIONS:
        return np.eye(outputs, dtype=np.float32)[:, None].repeat(rows, axis=1)
    signs = np.array([-1, 1], np.float32)
    return np.random.default_rng(0).choice(signs, (_MOST_DIRECTIONS, rows, outputs))
