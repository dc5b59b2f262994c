"""Splitting a network's outputs among the columns, exactly.

Each ReLU is replaced by its secant between a row and the *centre*. That makes the network linear,
and equal to itself at both. One backward sweep then gives each feature's part of the difference.

The export runs `layer_sums` and `parts_by_column` on ONNX tensors, so they write nothing in place.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from dagnorm._common.arrays import Floats
from dagnorm.tabular.features.encoding import Encoding
from dagnorm.tabular.losses.base import Matrix
from dagnorm.tabular.training.weights import Weights

_SAMPLE_CELLS = 10**6
_ROWS_IN_CACHE = 250


def sample_rows(n: int, encoding: Encoding) -> slice:
    """Return the first of n shuffled rows, as many as are cheap to hold in full."""
    return slice(min(n, 2000, max(_SAMPLE_CELLS // encoding.size, 300)))


def _sources(network: Weights, index: int) -> Iterator[tuple[int, Floats]]:
    """Yield each earlier layer that a layer reads, with its weights. The features are layer −1."""
    layer, (weight, _) = network.spec.layers[index], network.pairs[index]
    spans = [slice(0, network.spec.d), *(earlier.neurons for earlier in network.spec.layers)]
    for source, span in enumerate(spans[: index + 1], -1):
        if layer.reads.start <= span.start < span.stop <= layer.reads.stop:
            yield source, weight[:, span.start - layer.reads.start : span.stop - layer.reads.start]


def layer_sums(network: Weights, x: Matrix) -> list[Matrix]:
    """Return each layer's values before its ReLU, or None if it is empty. The last are outputs."""
    sums: list[Matrix] = []
    values = {-1: x}
    for index, (layer, (_, bias)) in enumerate(
        zip(network.spec.layers, network.pairs, strict=True)
    ):
        if not len(bias):
            sums.append(None)
            continue
        sources = [*_sources(network, index)] or [(-1, np.zeros((1, network.spec.d)))]
        sums.append(sum((values[source] @ weight.T for source, weight in sources), bias))
        values[index] = np.maximum(sums[-1], 0.0) if layer.relu else sums[-1]
    return sums


def parts_by_column(
    encoding: Encoding,
    network: Weights,
    centre: Floats,
    x: Matrix,
    sums: list[Matrix],
    at_outputs: Matrix,
) -> Matrix:
    """Split ``at_outputs · (outputs − outputs at the centre)``. ``sums`` are `layer_sums` of x."""
    at_centre, layers = layer_sums(network, centre[None]), network.spec.layers
    pending = {len(layers) - 1: at_outputs}
    for index in reversed(range(len(layers))):
        if (gradient := pending.pop(index, None)) is None:
            continue
        if layers[index].relu:
            high = np.maximum(np.maximum(sums[index], at_centre[index]), 0.0)
            span = high - np.minimum(np.minimum(sums[index], at_centre[index]), 0.0)
            gradient = gradient * (high / np.where(span > 0.0, span, 1.0))
        for source, weight in _sources(network, index):
            step = gradient @ weight
            pending[source] = pending[source] + step if source in pending else step
    by_feature = pending.get(-1, 0.0) * (x - centre)
    used, starts = np.unique(encoding.owners, return_index=True)
    positions = np.searchsorted(used, columns := np.arange(len(encoding.columns))) % len(used)
    parts = np.add.reduceat(by_feature, starts, axis=1)[:, positions]
    return parts * (used[positions] == columns).astype(float) + 0.0


def effects(encoding: Encoding, network: Weights, x: Floats) -> Floats:
    """Return how far each column moves the outputs on these rows, as a standard deviation."""
    x, network = x.astype(np.float32), network.like(network.flat.astype(np.float32))
    centre, directions = x.mean(axis=0), _directions(network.spec.outputs, len(x))
    parts = np.empty((len(directions), len(x), len(encoding.columns)))
    for start in range(0, len(x), _ROWS_IN_CACHE):
        rows = slice(start, start + _ROWS_IN_CACHE)
        sums = layer_sums(network, x[rows])
        for into, direction in zip(parts, directions, strict=True):
            into[rows] = parts_by_column(encoding, network, centre, x[rows], sums, direction[rows])
    return np.sqrt(parts.var(axis=1).sum(axis=0))


def _directions(outputs: int, rows: int) -> NDArray[np.float32]:
    """Return each output in turn, or for many a few random mixtures, which add up alike."""
    if outputs <= 4:
        return np.eye(outputs, dtype=np.float32)[:, None].repeat(rows, axis=1)
    return np.random.default_rng(0).choice(np.array([-1, 1], np.float32), (4, rows, outputs))
