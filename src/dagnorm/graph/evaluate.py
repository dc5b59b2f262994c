"""The network function (equation 13) and its gradient, on a batch.

Rows of the batch go through the graph a tile at a time. A node's values for one tile lie side by
side, so each edge is a few vector instructions and the tile stays in cache.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from dagnorm.arrays import Floats
from dagnorm.graph.compiled import kernel, on_threads
from dagnorm.graph.csr import Indices
from dagnorm.graph.edges import RELU, Positions

if TYPE_CHECKING:
    from dagnorm.graph.core import Graph

_TILE = 32
_TILE_VALUES = 2**25  # 256 MiB a thread, past which a tile is narrowed
_LINE = 8  # floats in a cache line

_vector_kernel = partial(kernel, fastmath={"contract"})


def values(graph: Graph, X: Floats, at: Positions) -> Floats:
    """Return the values of the nodes ``at``, one row for each row of ``X``."""
    result, wanted = np.empty((len(X), len(at))), graph._forward.row[at]

    def task(start: int, stop: int) -> None:
        tile = _Tile(graph, stop - start)
        for rows in tile.slices(start, stop):
            tile.fill(X[rows])
            result[rows] = tile.z[wanted, : rows.stop - rows.start].T

    on_threads(task, len(X), len(X) * len(graph.weight))
    return result


def gradients(graph: Graph, X: Floats, upstream: Floats) -> tuple[Floats, Floats]:
    """Return the gradient of ``sum(upstream * graph(X))`` by ``X`` and by every edge's weight."""
    layout, edges = graph._forward, graph._edges
    by_input = np.empty_like(X)

    def task(start: int, stop: int) -> Floats:
        tile, by_slot = _Tile(graph, stop - start), np.zeros(len(layout.edge))
        pull = np.empty_like(tile.z)
        for rows in tile.slices(start, stop):
            width = rows.stop - rows.start
            tile.fill(X[rows])  # cheaper than keeping every node's value for every row
            pull.fill(0)
            np.add.at(pull[:, :width], layout.row[edges.outputs], upstream[rows].T)
            _pull_back(*tile.arrays, tile.z, pull, by_slot)
            by_input[rows] = pull[tile.inputs, :width].T
        return by_slot

    by_edge = np.empty(len(layout.edge))
    by_edge[layout.edge] = sum(on_threads(task, len(X), len(X) * len(by_edge)))
    return by_input, by_edge


class _Tile:
    """One thread's buffer: every node's value on a few rows."""

    def __init__(self, graph: Graph, rows: int) -> None:
        layout, edges = graph._forward, graph._edges
        nodes = len(layout.row)
        self.width = max(1, min(rows, _TILE, _TILE_VALUES // nodes))
        padded = np.zeros(nodes * self.width + _LINE)
        skip = -(padded.ctypes.data // padded.itemsize) % _LINE
        self.z = padded[skip : skip + nodes * self.width].reshape(nodes, self.width)
        self.z[layout.row[edges.constant]] = 1
        self.inputs = layout.row[edges.inputs]
        self.arrays = layout.starts, layout.tail, layout.kind, graph._forward_weight

    def slices(self, start: int, stop: int) -> list[slice]:
        return [slice(i, min(i + self.width, stop)) for i in range(start, stop, self.width)]

    def fill(self, X: Floats) -> None:
        self.z[self.inputs, : len(X)] = X.T
        self.z[self.inputs, len(X) :] = 0
        _propagate(*self.arrays, self.z)


@_vector_kernel
def _propagate(
    starts: Indices, tail: Indices, kind: NDArray[np.uint8], weight: Floats, z: Floats
) -> None:
    width = z.shape[1]
    total = np.empty(width)
    for row in range(len(z)):
        if starts[row] == starts[row + 1]:
            continue
        total[:] = 0.0
        for slot in range(np.uint64(starts[row]), np.uint64(starts[row + 1])):
            source, w = tail[slot], weight[slot]
            floor = 0.0 if kind[slot] == RELU else -np.inf
            for j in range(width):
                x = z[source, j]
                total[j] += w * (floor if x < floor else x)
        for j in range(width):
            z[row, j] = total[j]


@partial(kernel, fastmath={"contract", "reassoc"})
def _pull_back(
    starts: Indices,
    tail: Indices,
    kind: NDArray[np.uint8],
    weight: Floats,
    z: Floats,
    pull: Floats,
    by_slot: Floats,
) -> None:
    width = z.shape[1]
    above = np.empty(width)
    for row in range(len(z) - 1, -1, -1):
        for j in range(width):
            above[j] = pull[row, j]
        for slot in range(np.uint64(starts[row]), np.uint64(starts[row + 1])):
            source, w = tail[slot], weight[slot]
            floor = 0.0 if kind[slot] == RELU else -np.inf
            total = 0.0
            for j in range(width):
                x = z[source, j]
                total += above[j] * x
                pull[source, j] += 0.0 if x <= floor else w * above[j]
            by_slot[slot] += total
