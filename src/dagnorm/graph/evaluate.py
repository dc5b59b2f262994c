"""The network function (equation 13) and its gradient, on a batch.

Rows of the batch go through the graph a tile at a time. A node's values for one tile lie side by
side, so each edge is a few vector instructions and the tile stays in cache.
"""

import math
from functools import partial

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dagnorm._common.arrays import Floats
from dagnorm._common.compiled import Kernel, on_threads
from dagnorm._common.errors import DagnormError
from dagnorm.graph.csr import CsrIndices, SortedEdges
from dagnorm.graph.edges import RELU, Positions, real_array

_TILE = 32
_TILE_VALUES = 2**25  # 256 MiB a thread, past which a tile is narrowed
_LINE = 8  # floats in a cache line


def values(arrays: SortedEdges, given: ArrayLike, at: Positions) -> Floats:
    """Return the values of the nodes ``at``, with the leading axes of the rows ``given``."""
    X, d = real_array("X", given), len(arrays.edges.inputs)
    if X.shape[-1:] != (d,):
        raise DagnormError(
            f"X has the shape {X.shape}, but the graph has {d} inputs. Pass an array of "
            f"shape (rows, {d}), without a column for the constant."
        )
    leading, X = X.shape[:-1], X.reshape(math.prod(X.shape[:-1]), d)
    result, wanted = np.empty((len(X), len(at))), arrays.forward.row[at]

    def task(start: int, stop: int) -> None:
        tile = _Tile(arrays, stop - start)
        for rows in tile.slices(start, stop):
            tile.fill(X[rows])
            result[rows] = tile.z[wanted, : rows.stop - rows.start].T

    on_threads(task, len(X), len(X) * len(arrays.edges.weight))
    return result.reshape(*leading, len(at))


def gradients(arrays: SortedEdges, X: Floats, upstream: Floats) -> tuple[Floats, Floats]:
    """Return the gradient of ``sum(upstream * graph(X))`` by ``X`` and by every edge's weight."""
    csr, edges = arrays.forward, arrays.edges
    by_input = np.empty_like(X)

    def task(start: int, stop: int) -> Floats:
        tile, by_slot = _Tile(arrays, stop - start), np.zeros(len(csr.edge))
        pull = np.empty_like(tile.z)
        for rows in tile.slices(start, stop):
            width = rows.stop - rows.start
            tile.fill(X[rows])  # cheaper than keeping every node's value for every row
            pull.fill(0)
            np.add.at(pull[:, :width], csr.row[edges.outputs], upstream[rows].T)
            _pull_back(*tile.slots, tile.z, pull, by_slot)
            by_input[rows] = pull[tile.inputs, :width].T
        return by_slot

    by_edge = np.empty(len(csr.edge))
    by_edge[csr.edge] = sum(on_threads(task, len(X), len(X) * len(by_edge)))
    return by_input, by_edge


class _Tile:
    """One thread's buffer: every node's value on a few rows."""

    def __init__(self, arrays: SortedEdges, rows: int) -> None:
        csr, edges = arrays.forward, arrays.edges
        nodes = len(csr.row)
        self.width = max(1, min(rows, _TILE, _TILE_VALUES // nodes))
        padded = np.zeros(nodes * self.width + _LINE)
        skip = -(padded.ctypes.data // padded.itemsize) % _LINE
        self.z = padded[skip : skip + nodes * self.width].reshape(nodes, self.width)
        self.z[csr.row[edges.constant]] = 1
        self.inputs = csr.row[edges.inputs]
        self.slots = csr.starts, csr.tail, csr.kind, arrays.forward_weight

    def slices(self, start: int, stop: int) -> list[slice]:
        return [slice(i, min(i + self.width, stop)) for i in range(start, stop, self.width)]

    def fill(self, X: Floats) -> None:
        self.z[self.inputs, : len(X)] = X.T
        self.z[self.inputs, len(X) :] = 0
        _propagate(*self.slots, self.z)


@partial(Kernel, fastmath={"contract"})
def _propagate(
    starts: CsrIndices, tail: CsrIndices, kind: NDArray[np.uint8], weight: Floats, z: Floats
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


@partial(Kernel, fastmath={"contract", "reassoc"})
def _pull_back(
    starts: CsrIndices,
    tail: CsrIndices,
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
