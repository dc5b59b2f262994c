"""How far a network's neurons can move when its inputs change by 1, in ℓ∞ or in ℓ2."""

import math
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from dagnorm._common.arrays import Floats, on_host
from dagnorm._common.magnitude import Magnitude, Magnitudes, concatenate_flat
from dagnorm.graph import RELU, Graph, symbol
from dagnorm.measure.subject import Measurable
from dagnorm.network import Network, singular
from dagnorm.network.core import current_dag
from dagnorm.network.flat.from_graph import grouped
from dagnorm.network.ops import Affine, Linear, Node, Reshape
from dagnorm.network.query import MassQuery
from dagnorm.network.rule import Rule
from dagnorm.network.spectral import ChangeLengths
from dagnorm.network.windows import Indices

_MOST_BLOCKS = 5000  # pairs of levels that edges join; past it, the masses alone bound lengths
_BUDGET = 2**39  # operations for singular values; past it, row and column sums serve
_MOST_COPIES = 8  # links in a chain between the last layer and an output
_EPSILON = 2.0**-52


class Change(NamedTuple):
    """Bounds on the move of each of some neurons, and on the Euclidean length of all together."""

    each: Magnitudes
    length: Magnitude


class Changes(Protocol):
    """How far the neurons of a graph or a network move when the inputs change by 1."""

    inputs: int
    """The number of input entries."""

    def outputs(self) -> Change:
        """Return the change of the outputs."""

    def last_layer(self) -> tuple[Floats, Change] | None:
        """Return a matrix and the change of the neurons that it maps to the outputs' change.

        It is None unless the network ends in a linear layer.
        """


def neuron_changes(measured: Measurable, *, euclidean: bool) -> Changes:
    """Return how far the neurons move when the inputs change by 1, in ℓ2 or else in ℓ∞."""
    if isinstance(measured.network, Graph):
        return GraphChanges(measured.network, euclidean=euclidean)
    return NetworkChanges(measured.network, euclidean=euclidean)


class GraphChanges(Changes):
    """A graph has no layers. Its *levels* stand in: the nodes that lie equally many edges deep."""

    def __init__(self, graph: Graph, *, euclidean: bool) -> None:
        self.graph, self.edges, csr = graph, graph.arrays.edges, graph.arrays.forward
        self.inputs, self.budget = len(self.edges.inputs), _BUDGET
        self.moves = symbol.masses(graph.arrays, base=1, constant=0, at=slice(None))
        start = np.full(len(csr.row), -np.inf)
        start[csr.row[self.edges.inputs]] = 0
        # A node that no input reaches has level −1, and never moves.
        self.level = csr.longest(start, np.ones(len(csr.tail)))[csr.row].clip(-1).astype(np.int64)
        self.lengths = self._level_lengths(Magnitude(1 if euclidean else math.sqrt(self.inputs)))

    def outputs(self) -> Change:
        return self._change(self.edges.outputs)

    def last_layer(self) -> tuple[Floats, Change] | None:
        """Go back from the outputs, through nodes that only copy, to the first weighted sums."""
        from scipy.sparse import csr_array, diags_array

        edges, size = self.edges, len(self.level)
        moving = self.level[edges.source] >= 0
        is_leaf = np.zeros(size, bool)  # not a weighted sum of other nodes
        is_leaf[edges.inputs] = is_leaf[edges.target[edges.kind == RELU]] = True
        used = moving & ~is_leaf[edges.target]
        sums = csr_array(
            (edges.weight[used], (edges.target[used], edges.source[used])), (size,) * 2
        )
        sums += diags_array(is_leaf.astype(float))
        matrix = sums[edges.outputs]
        for _ in range(_MOST_COPIES):
            if np.diff(matrix.indptr).max() > 1:  # some output now reads several nodes
                break
            matrix = matrix @ sums
        nodes = np.unique(matrix.indices)
        if len(nodes) * len(edges.outputs) > singular.MOST_ENTRIES:
            return None
        return matrix[:, nodes].toarray(), self._change(nodes)

    def _change(self, nodes: NDArray[np.integer]) -> Change:
        each = self.moves[nodes]
        squares = (each**2).sum()
        if self.lengths and squares:
            repeats = int(np.unique(nodes, return_counts=True)[1].max())
            parts = (self.lengths[level] ** 2 for level in np.unique(self.level[nodes]))
            squares = min(squares, sum(parts, Magnitude()) * repeats)
        return Change(each, squares**0.5)

    def _level_lengths(self, start: Magnitude) -> dict[int, Magnitude]:
        """Bound each level's change, given the inputs'. Too many blocks give no bounds."""
        edges, depth = self.edges, int(self.level.max()) + 1
        live = np.flatnonzero(self.level[edges.source] >= 0)
        # A block is the ReLU edges, or the other edges, from one level to another.
        keys = self.level[edges.target[live]] * depth + self.level[edges.source[live]]
        blocks = {key: live[own] for key, own in grouped(2 * keys + (edges.kind[live] == RELU))}
        if not 0 < len(blocks) <= _MOST_BLOCKS:
            return {}
        members = dict(grouped(self.level))
        lengths = {-1: Magnitude(), 0: start}
        for key, block in blocks.items():  # in the order of their heads
            head, tail = divmod(key // 2, depth)
            cap = (self.moves[members[tail]] ** 2).sum() ** 0.5
            arriving = min(lengths[tail], cap) * self._spectral_norm(block)
            lengths[head] = lengths.get(head, Magnitude()) + arriving
        return lengths

    def _spectral_norm(self, block: Indices) -> Magnitude:
        """Bound the spectral norm of some edges. Those of ReLUs have weight 1."""
        from scipy.sparse import coo_array

        edges, weights = self.edges, self.edges.weight[block]
        _, rows = np.unique(edges.target[block], return_inverse=True)
        _, columns = np.unique(edges.source[block], return_inverse=True)
        if not (largest := float(np.abs(weights).max())):
            return Magnitude()
        sums = (np.bincount(ends, np.abs(weights) / largest).max() for ends in (rows, columns))
        by_sums = (
            Magnitude(largest) * math.sqrt(math.prod(sums)) * (1 + (len(block) + 8) * _EPSILON)
        )
        matrix = coo_array((weights, (rows, columns)))
        cost, entries = singular.cost(1, *matrix.shape), math.prod(matrix.shape)
        is_diagonal = min(matrix.shape) == len(block)
        if is_diagonal or entries > singular.MOST_ENTRIES or cost > self.budget:
            return by_sums
        self.budget -= cost
        matrix.sum_duplicates()
        merged = by_sums * ((len(block) - matrix.nnz) * _EPSILON)  # parallel edges' sums round
        dense = torch.from_numpy(matrix.toarray())
        return min(by_sums, singular.largest_singular_value(dense) + merged)


class NetworkChanges(Changes):
    """Path masses bound each entry, and singular values bound the lengths."""

    def __init__(self, network: Network, *, euclidean: bool) -> None:
        self.network, self.dag = network, current_dag(network)
        self.inputs = sum(node.size for node in self.dag.inputs)
        self.moves = MassQuery(self.dag, Rule("lipschitz", largest=True))
        starts = {n: Magnitude(1 if euclidean else math.sqrt(n.size)) for n in self.dag.inputs}
        self.lengths = ChangeLengths(self.moves, starts)

    def outputs(self) -> Change:
        return self._change(*self.dag.outputs)

    def last_layer(self) -> tuple[Floats, Change] | None:
        (node, *others), values = self.dag.outputs, self.moves.values
        scale = np.ones(node.size)
        while isinstance(node.op, Affine | Reshape):
            if [source.size for source in node.inputs] != [node.size]:
                break
            (factor,) = node.op.lipschitz_factors(node, values)
            scale = scale * np.broadcast_to(on_host(factor), node.shape).ravel()
            (node,) = node.inputs
        if others or not isinstance(node.op, Linear) or node.size != node.shape[-1]:
            return None
        return scale[:, None] * on_host(values[node.op.weight]), self._change(*node.inputs)

    def _change(self, *nodes: Node) -> Change:
        squares = sum((self.lengths[node] ** 2 for node in nodes), Magnitude())
        return Change(
            concatenate_flat([self.moves.by_neuron(node) for node in nodes]), squares**0.5
        )
