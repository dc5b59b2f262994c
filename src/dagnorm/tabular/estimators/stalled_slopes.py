"""Restoring a slope that the network loses past the end of a column's range.

The path norm charges for biases, so a ReLU that draws a straight line bends just where the
training rows end. The continued features then move on, and the prediction does not.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dagnorm._common.arrays import Floats
from dagnorm.tabular.features.columns import Numeric, Ordered, number_of
from dagnorm.tabular.features.encoding import ColumnValues, Encoding
from dagnorm.tabular.training.model import Model
from dagnorm.tabular.training.spec import NetworkSpec
from dagnorm.tabular.training.surgery import join_networks
from dagnorm.tabular.training.weights import Weights

_MOST_COLUMNS = 12  # those with the heaviest paths, after the trends
_OUTER_ROWS = 50  # a slope is averaged over this many rows, the nearest to the end
# A ReLU is added only if it restores this share of the slope, and of the outputs' spread.
_LEAST_SHARE_OF_SLOPE, _LEAST_SHARE_OF_SPREAD = 0.1, 0.02


class _Relu(NamedTuple):
    """``max(sign · feature − 1, 0)``, which is 0 inside the range, and its outgoing weights."""

    feature: int
    sign: float
    weights: Floats


def restore_slopes(model: Model, sample: ColumnValues, *, only_trends: bool) -> Model:
    """Add a ReLU at each end past which the outputs move less than their mean slope asks.

    ``sample`` holds some training rows. No prediction inside the ranges changes. Each ReLU pushes
    the way in which its column already moves the outputs, so a monotone network stays monotone.
    """
    numbers = _main_numbers(model, only_trends)
    if not numbers:
        return model
    encoding, network = model.encoding, model.network
    x = encoding.features(sample).dense()
    least_move = _LEAST_SHARE_OF_SPREAD * network.predict(x).std(axis=0).max()
    relus = []
    for j, number in numbers:
        start = int(np.searchsorted(encoding.owners, j))
        for side in 0, 1:
            nearest = np.argsort(np.abs(sample[j] / 2 - number.ends[side] / 2))[:_OUTER_ROWS]
            if relu := _missing_relu(network, x[nearest], start, number, side, least_move):
                relus.append(relu)
    if not relus:
        return model

    added = Weights(NetworkSpec("two_layer", encoding.size, (len(relus),), network.spec.outputs))
    (inner, biases), (outer, _) = added.pairs
    biases[:] = -1
    for k, relu in enumerate(relus):
        inner[k, relu.feature] = relu.sign
        outer[:, k] = relu.weights
    return replace(model, network=join_networks([network, added], network.spec))


def _main_numbers(model: Model, only_trends: bool) -> list[tuple[int, Numeric]]:
    """Return the continued numbers that matter most, each with the position of its column."""
    found, shares = [], model.path_shares(1)
    for j, column in enumerate(model.encoding.columns):
        if isinstance(column, Ordered) and shares[j] > 0:
            number = number_of(column)
            if number.stops and (number.is_trend or not only_trends):
                found.append((j, number))
    found.sort(key=lambda it: (not it[1].is_trend, -shares[it[0]]))
    return found[:_MOST_COLUMNS]


def _missing_relu(
    network: Weights, x: Floats, start: int, number: Numeric, side: int, least_move: float
) -> _Relu | None:
    """Compare the outputs' move past one end with their move up to it, on the rows ``x``.

    The features of the ``number`` begin at ``start``.
    """
    places = np.array([number.anchors[side], number.ends[side], number.stops[side]])
    features = Encoding((number,)).features([places]).dense()
    means = []
    for own in features:
        x[:, start : start + number.size] = own
        means.append(network.predict(x).mean(axis=0))
    move_inside, move_outside = np.diff(means, axis=0)
    length_inside, length_outside = np.diff(places / 2)
    wanted = move_inside * (length_outside / length_inside)

    shortfall = np.sign(wanted) * (wanted - move_outside)
    is_stalled = shortfall > np.maximum(_LEAST_SHARE_OF_SLOPE * np.abs(wanted), least_move)
    if not is_stalled.any():
        return None
    # A feature that moves past the end is 1 or −1 there, and leaves [−1, 1] nowhere else.
    moves = number.moves_past_ends()[side]
    k = int(np.flatnonzero(moves)[0])
    weights = np.where(is_stalled, wanted - move_outside, 0) / abs(moves[k])
    return _Relu(start + k, float(np.sign(moves[k])), weights)
