"""Fitting the continuation to what the trained network does at the ends of its main columns.

Continuing the features alone goes wrong in two ways:

- A curve that levels off would turn steep again, at the mean slope of its outer half.
- The path norm charges for biases, so a ReLU that draws a straight line bends just where the
  training rows end. The features then move on, and the prediction does not.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from dagnorm._common.arrays import Floats
from dagnorm.tabular.estimators.continuation import anchor
from dagnorm.tabular.features.columns import Numeric, Ordered, number_of, with_number
from dagnorm.tabular.features.encoding import ColumnValues, Encoding
from dagnorm.tabular.training.model import Model
from dagnorm.tabular.training.spec import NetworkSpec
from dagnorm.tabular.training.surgery import join_networks
from dagnorm.tabular.training.weights import Weights

_MOST_COLUMNS = 6  # those with the heaviest paths, after the trends
_OUTERMOST = 0.01  # of the range: the shortest stretch whose slope may be continued
_OUTER_ROWS = slice(0, 48, 4)  # a slope is averaged over these, counted from the end
_SPREAD_ROWS = 200  # measure the outputs' spread
# A ReLU is added only if it restores this share of the slope, and of the outputs' spread.
_LEAST_SHARE_OF_SLOPE, _LEAST_SHARE_OF_SPREAD = 0.1, 0.02


class _Relu(NamedTuple):
    """``max(sign · feature − 1, 0)``, which is 0 inside the range, and its outgoing weights."""

    feature: int
    sign: float
    weights: Floats


@dataclass(frozen=True)
class _End:
    """The lower or upper ``side`` of a number, with the features ``x`` of the rows near it.

    The number's own features begin at ``start``.
    """

    network: Weights
    x: Floats
    start: int
    side: int

    def mean_outputs(self, number: Numeric, values: Floats) -> Floats:
        """Set the number to each value in all rows. Return the means, as (values, outputs)."""
        x = np.tile(self.x, (len(values), 1, 1))
        own = Encoding((number,)).features([values]).dense()
        x[:, :, self.start : self.start + number.size] = own[:, None]
        outputs = self.network.predict(np.concatenate(x))
        return outputs.reshape(len(values), len(self.x), -1).mean(axis=1)


def fit_outer_slopes(model: Model, sample: ColumnValues, *, keeps_network: bool) -> Model:
    """Correct both faults, on a ``sample`` of the training rows.

    No prediction inside the ranges changes. If the network is to be kept, only a trend adds ReLUs.
    """
    encoding, network = model.encoding, model.network
    x = encoding.features(sample)
    least_move = _LEAST_SHARE_OF_SPREAD * network.predict(x[:_SPREAD_ROWS]).std(axis=0).max()
    columns, relus = list(encoding.columns), []
    for j, column in _main_columns(model):
        number, start = number_of(column), int(np.searchsorted(encoding.owners, j))
        for side in 0, 1:
            nearest = np.argsort(np.abs(sample[j] / 2 - number.ends[side] / 2))[_OUTER_ROWS]
            end = _End(network, x[nearest].dense(), start, side)
            if not number.is_trend:  # the last stretch of a time series is mostly noise
                number = _with_gentler_slope(number, end)
            if number.is_trend or not keeps_network:
                relus.append(_missing_relu(number, end, least_move))
        columns[j] = with_number(column, number)
    network = _with_relus(network, [relu for relu in relus if relu is not None])
    return replace(model, encoding=Encoding(tuple(columns)), network=network)


def _main_columns(model: Model) -> list[tuple[int, Ordered]]:
    """Return the continued columns that matter most, each with its position."""
    found, shares = [], model.path_shares(1)
    for j, column in enumerate(model.encoding.columns):
        if isinstance(column, Ordered) and number_of(column).stops and shares[j] > 0:
            found.append((j, column))
    found.sort(key=lambda it: (not number_of(it[1]).is_trend, -shares[it[0]]))
    return found[:_MOST_COLUMNS]


def _with_gentler_slope(number: Numeric, end: _End) -> Numeric:
    """Move the anchor to the outermost stretch, if the outputs change more slowly from there."""
    outermost = anchor(number, end.side, _OUTERMOST)
    places = np.array([number.anchors[end.side], outermost, number.ends[end.side]])
    outputs = end.mean_outputs(number, places)
    moves = np.linalg.norm(outputs[:2] - outputs[2], axis=1)
    lengths = np.abs(places[:2] / 2 - places[2] / 2)
    if moves[0] * (lengths[1] / lengths[0]) <= moves[1]:
        return number
    anchors = list(number.anchors)
    anchors[end.side] = outermost
    return replace(number, anchors=tuple(anchors))


def _missing_relu(number: Numeric, end: _End, least_move: float) -> _Relu | None:
    """Make up for outputs that move less past the end than their slope from the anchor asks.

    The ReLU pushes the way in which the number already moves them, so a monotone network stays so.
    """
    places = np.array([number.anchors, number.ends, number.stops])[:, end.side]
    move_inside, move_outside = np.diff(end.mean_outputs(number, places), axis=0)
    length_inside, length_outside = np.diff(places / 2)
    wanted = move_inside * (length_outside / length_inside)

    shortfall = np.sign(wanted) * (wanted - move_outside)
    is_stalled = shortfall > np.maximum(_LEAST_SHARE_OF_SLOPE * np.abs(wanted), least_move)
    if not is_stalled.any():
        return None
    # A feature that moves past the end is 1 or −1 there, and leaves [−1, 1] nowhere else.
    moves = number.moves_past_ends()[end.side]
    k = int(np.flatnonzero(moves)[0])
    weights = np.where(is_stalled, wanted - move_outside, 0) / abs(moves[k])
    return _Relu(end.start + k, float(np.sign(moves[k])), weights)


def _with_relus(network: Weights, relus: list[_Relu]) -> Weights:
    if not relus:
        return network
    spec = network.spec
    added = Weights(NetworkSpec("two_layer", spec.d, (len(relus),), spec.outputs))
    (inner, biases), (outer, _) = added.pairs
    biases[:] = -1
    for k, relu in enumerate(relus):
        inner[k, relu.feature] = relu.sign
        outer[:, k] = relu.weights
    return join_networks([network, added], spec)
