"""Splitting predictions among the columns, exactly.

Each ReLU is replaced by its secant between a row and the *centre*. That makes the network linear,
and equal to itself at both. One backward sweep then gives each feature's part of the difference.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from dagnorm.arrays import Floats
from dagnorm.estimators.labels import Labels
from dagnorm.estimators.model import Model
from dagnorm.features.encoding import ColumnValues, Encoding
from dagnorm.trainer.spec import Layer
from dagnorm.trainer.weights import Weights

_SAMPLE_CELLS = 10**6
_STOPS = (np.arange(8) + 0.5) / 8


def sample_rows(n: int, encoding: Encoding) -> slice:
    """Return the first of n shuffled rows, as many as are cheap to hold in full."""
    return slice(min(n, 2000, max(_SAMPLE_CELLS // encoding.size, 300)))


def explain(
    model: Model, values: ColumnValues, centre: Floats, chosen: NDArray[np.intp]
) -> tuple[Floats, Floats]:
    """Return each row's baseline and parts by column, for its ``chosen`` prediction."""
    at_centre, parts, done = model.network.predict(centre[None]), [], 0
    for batch in model.encoding.batches(values):
        x, picked = batch.dense(), chosen[done : (done := done + len(batch))]
        outputs, slopes = _secants(model.network, x, centre)
        at_outputs = _label_secants(model.labels, at_centre, outputs, picked)
        parts.append(_by_column(model.encoding, model.network, x - centre, at_outputs, slopes))
    return model.labels.predictions(at_centre)[0, chosen], np.concatenate(parts)


def effects(encoding: Encoding, network: Weights, x: Floats) -> Floats:
    """Return how far each column moves the outputs on these rows, as a standard deviation."""
    centre, outputs = x.mean(axis=0), network.spec.outputs
    slopes, variances = _secants(network, x, centre)[1], np.zeros(len(encoding.columns))
    for direction in _directions(outputs, len(x)):
        variances += _by_column(encoding, network, x - centre, direction, slopes).var(axis=0)
    return np.sqrt(variances)


def _directions(outputs: int, rows: int) -> Iterator[Floats]:
    """Yield each output in turn, or for many a few random mixtures, which add up alike."""
    if outputs <= 4:
        return (np.tile(one, (rows, 1)) for one in np.eye(outputs))
    return iter(np.random.default_rng(0).choice([-1.0, 1.0], (4, rows, outputs)))


def _by_column(
    encoding: Encoding, network: Weights, moves: Floats, at_outputs: Floats, slopes: list[Floats]
) -> Floats:
    by_feature = network.by_input(network.backward(at_outputs, slopes)) * moves
    parts = np.zeros((len(moves), len(encoding.columns)))
    used, starts = np.unique(encoding.owners, return_index=True)
    parts[:, used] = np.add.reduceat(by_feature, starts, axis=1)
    return parts + 0.0


def _secants(network: Weights, x: Floats, centre: Floats) -> tuple[Floats, list[Floats]]:
    """Return the outputs on the rows, and the slopes of the secants."""
    secants = {}

    def run(layer: Layer, z: Floats) -> NDArray[np.bool_]:
        z = np.broadcast_to(z, (len(x) + 1, layer.shape[0]))
        high, low = np.maximum(z[1:], z[0]), np.minimum(z[1:], z[0])
        crossing = (low < 0) & (high > 0)
        secants[layer.name] = np.divide(high, high - low, out=(high > 0) * 1.0, where=crossing)
        return z > 0

    values, _ = network.forward(np.vstack([centre, x]), run)
    slopes = [secants.get(layer.name, 1) for layer in network.spec.layers]
    return values[1:, -network.spec.outputs :], slopes


def _label_secants(labels: Labels, start: Floats, ends: Floats, chosen: NDArray[np.intp]) -> Floats:
    """Return slopes by which the change in the outputs gives that in the chosen prediction.

    For one output there is only one such slope. For several, the softmax's mean gradient along
    the way is corrected by the little that it misses.
    """
    moves, slopes, rows = ends - start, np.zeros(ends.shape), np.arange(len(ends))
    for stop in _STOPS if labels.outputs > 1 else ():
        shares = labels.predictions(start + stop * moves)
        own = np.eye(labels.outputs)[chosen]
        slopes += shares[rows, chosen, None] * (own - shares) / len(_STOPS)
    change = (labels.predictions(ends) - labels.predictions(start))[rows, chosen]
    missed, length = change - (slopes * moves).sum(axis=1), (moves**2).sum(axis=1)
    return (
        slopes
        + moves * np.divide(missed, length, out=np.zeros(len(ends)), where=length > 0)[:, None]
    )
