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

_TILE_ROWS = 32
_MOST_TILE_VALUES = 2**25  # 256 MiB a thread, past which a tile is narrowed
_CACHE_LINE = 8  # floats in a cache line


def values(arrays: SortedEdges, inputs: ArrayLike, at: Positions) -> Floats:
    """Return the values of the nodes ``at``. Inputs of shape (..., d) give (..., len(at))."""
    X, d = real_array("X", inputs), len(arrays.edges.inputs)
    if X.shape[-1:] != (d,):
        raise DagnormError(
            f"X has the shape {X.shape}, but the graph has {d} inputs. Pass an array of "
            f"shape (rows, {d}), without a column for the constant."
        )
    batch_shape = X.shape[:-1]
    X = X.reshape(math.prod(batch_shape), d)
    result, wanted = np.empty((len(X), len(at))), arrays.forward.row[at]

    def task(start: int, stop: int) -> None:
        tile = _Tile(arrays, stop - start)
        for rows in tile.slices(start, stop):
            tile.evaluate(X[rows])
            result[rows] = tile.z[wanted, : rows.stop - rows.start].T

    on_threads(task, len(X), len(X) * len(arrays.edges.weight))
    return result.reshape(*batch_shape, len(at))


def gradients(arrays: SortedEdges, X: Floats, upstream: Floats) -> tuple[Floats, Floats]:
    """Return the gradient of ``sum(upstream * graph(X))`` by ``X`` and by every edge's weight."""
    csr, edges = arrays.forward, arrays.edges
    input_grad = np.empty_like(X)

    def task(start: int, stop: int) -> Floats:
        tile, slot_grad = _Tile(arrays, stop - start), np.zeros(len(csr.edge))
        node_grad = np.empty_like(tile.z)
        for rows in tile.slices(start, stop):
            width = rows.stop - rows.start
            tile.evaluate(X[rows])  # recomputing is cheaper than storing every node's values
            node_grad.fill(0)
            np.add.at(node_grad[:, :width], csr.row[edges.outputs], upstream[rows].T)
            _backpropagate(*tile.slots, tile.z, node_grad, slot_grad)
            input_grad[rows] = node_grad[tile.inputs, :width].T
        return slot_grad

    edge_grad = np.empty(len(csr.edge))
    edge_grad[csr.edge] = sum(on_threads(task, len(X), len(X) * len(edge_grad)))
    return input_grad, edge_grad


class _Tile:
    """One thread's buffer. ``z[node, j]`` is a node's value on row j of the tile."""

    def __init__(self, arrays: SortedEdges, rows: int) -> None:
        csr, edges = arrays.forward, arrays.edges
        nodes = len(csr.row)
        self.width = max(1, min(rows, _TILE_ROWS, _MOST_TILE_VALUES // nodes))
        # Start the buffer at a cache line, so that vector loads are aligned.
        padded = np.zeros(nodes * self.width + _CACHE_LINE)
        skip = -(padded.ctypes.data // padded.itemsize) % _CACHE_LINE
        self.z = padded[skip : skip + nodes * self.width].reshape(nodes, self.width)
        self.z[csr.row[edges.constant]] = 1
        self.inputs = csr.row[edges.inputs]
        self.slots = csr.starts, csr.tail, csr.kind, arrays.forward_weight

    def slices(self, start: int, stop: int) -> list[slice]:
        return [slice(i, min(i + self.width, stop)) for i in range(start, stop, self.width)]

    def evaluate(self, X: Floats) -> None:
        self.z[self.inputs, : len(X)] = X.T
        self.z[self.inputs, len(X) :] = 0
        _propagate(*self.slots, self.z)


@partial(Kernel, fastmath={"contract"})
def _propagate(
    starts: CsrIndices, tail: CsrIndices, kind: NDArray[np.uint8], weight: Floats, z: Floats
) -> None:
    """Fill in ``z`` from the inputs on. Each edge clips its tail at ``floor``: 0 for a ReLU."""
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
def _backpropagate(
    starts: CsrIndices,
    tail: CsrIndices,
    kind: NDArray[np.uint8],
    weight: Floats,
    z: Floats,
    node_grad: Floats,
    slot_grad: Floats,
) -> None:
    """Pass ``node_grad`` from heads to tails, and add each weight's gradient to ``slot_grad``."""
    width = z.shape[1]
    head_grad = np.empty(width)
    for row in range(len(z) - 1, -1, -1):
        for j in range(width):
            head_grad[j] = node_grad[row, j]
        for slot in range(np.uint64(starts[row]), np.uint64(starts[row + 1])):
            source, w = tail[slot], weight[slot]
            floor = 0.0 if kind[slot] == RELU else -np.inf
            total = 0.0
            for j in range(width):
                x = z[source, j]
                total += head_grad[j] * x
                node_grad[source, j] += 0.0 if x <= floor else w * head_grad[j]
            slot_grad[slot] += total
