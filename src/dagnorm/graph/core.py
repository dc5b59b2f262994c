"""The paper's nonlinear weighted DAG (Definitions 4 to 9, Proposition 1)."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dagnorm._common.arrays import Floats
from dagnorm._common.errors import DagnormError, needing_torch
from dagnorm.graph import convert, evaluate
from dagnorm.graph.csr import Csr, SortedEdges
from dagnorm.graph.edges import (
    FIXED,
    PARAM,
    RELU,
    EdgeCounts,
    EdgeTable,
    NodeName,
    Positions,
    from_named_edges,
    from_numbered_edges,
)
from dagnorm.graph.paths import GraphPath, all_paths
from dagnorm.io.disk import PathLike

if TYPE_CHECKING:
    from networkx import DiGraph, MultiDiGraph
    from scipy.sparse import csr_array

    from dagnorm.graph.module import GraphModule


@dataclass(frozen=True, eq=False)
class Adjacency:
    """``A(θ, γ, σ)`` of Definition 7, as one matrix for each kind of edge.

    Entry ``(i, j)`` belongs to the edge from node j to node i, and parallel edges are summed.
    ``A @ z`` applies the nonlinear operator.
    """

    param: csr_array
    fixed: csr_array
    relu: csr_array

    def __matmul__(self, z: ArrayLike) -> NDArray[np.float64]:
        return self.param @ z + self.fixed @ z + self.relu @ np.maximum(z, 0)


def _edge_matrix(
    edges: EdgeTable, entries: NDArray[np.float64], kind: int | None = None
) -> csr_array:
    """Put each edge's entry at (head, tail), for all edges or those of one kind."""
    from scipy.sparse import csr_array

    chosen = slice(None) if kind is None else edges.kind == kind
    places = edges.target[chosen], edges.source[chosen]
    return csr_array((entries[chosen], places), shape=(len(edges.nodes),) * 2)


class Graph:
    """A feed-forward network of scalar neurons, joined by trainable, fixed and ReLU edges.

    A node's value is the sum over its incoming edges of ``w · tail``, or of ``relu(tail)``.
    Inputs and outputs are declared, and ``constant`` is a node that is always 1. Any other node
    without an incoming edge is 0. Build a graph with one of the ``from_`` methods.
    """

    def __init__(self, edges: EdgeTable | SortedEdges) -> None:
        if isinstance(edges, EdgeTable):
            edges = SortedEdges(edges, Csr.forward(edges))
        if not isinstance(edges, SortedEdges):
            raise DagnormError("Build a graph with Graph.from_edges or Graph.from_arrays.")
        self.arrays = edges
        """The sorted edge arrays that the sweeps read. They are not part of the public API."""

    @classmethod
    def from_edges(
        cls,
        edges: Iterable[Sequence[Any]],
        *,
        inputs: Iterable[NodeName],
        outputs: Iterable[NodeName],
        constant: NodeName | None = None,
    ) -> Graph:
        """Build a graph from a list of edges.

        Args:
            edges: Tuples ``(source, target, weight, kind)``, in any order. Node names may be any
                hashable values. ``kind`` is "param" (trainable), "fixed" or "relu". A ReLU edge's
                weight is 1 or None.
            inputs: The input nodes, in the order of the columns of ``X``.
            outputs: The output nodes, in the order of the result's columns.
            constant: A node whose value is always 1. Edges from it are the biases.
        """
        return cls(from_named_edges(edges, inputs, outputs, constant))

    @classmethod
    def from_arrays(
        cls,
        source: ArrayLike,
        target: ArrayLike,
        weight: ArrayLike,
        kind: ArrayLike,
        *,
        inputs: ArrayLike,
        outputs: ArrayLike,
        constant: int | None = None,
    ) -> Graph:
        """Build a graph from arrays with one entry for each edge. The arrays are copied.

        Args:
            source: The node at which each edge begins. Nodes are integers from 0 up.
            target: The node at which each edge ends.
            weight: Each edge's weight, which must be 1 on a ReLU edge.
            kind: 0 for a trainable edge, 1 for a fixed one and 2 for a ReLU.
            inputs: The input nodes, in the order of the columns of ``X``.
            outputs: The output nodes, in the order of the result's columns.
            constant: A node whose value is always 1. Edges from it are the biases.
        """
        return cls(from_numbered_edges(source, target, weight, kind, inputs, outputs, constant))

    @classmethod
    def from_networkx(
        cls,
        digraph: DiGraph,
        *,
        inputs: Iterable[NodeName] | None = None,
        outputs: Iterable[NodeName] | None = None,
        constant: NodeName | None = None,
    ) -> Graph:
        """Build a graph from a NetworkX ``DiGraph`` or ``MultiDiGraph``.

        The edge attributes ``weight`` (default 1) and ``kind`` (default "param") and the other
        arguments are as in `from_edges`. Those arguments default to the graph attributes of the
        same names.
        """
        return cls(convert.from_networkx(digraph, inputs, outputs, constant))

    @classmethod
    def from_csv(
        cls, path: PathLike, *, decimal: str | None = None, encoding: str | None = None
    ) -> Graph:
        """Read a graph from an edge-list file, as `to_csv` writes it.

        ``decimal`` is the weights' decimal mark and ``encoding`` the file's text encoding. Both
        are detected by default.
        """
        from dagnorm.graph.edge_list import read_edge_list

        return cls(read_edge_list(path, decimal=decimal, encoding=encoding))

    def to_networkx(self) -> MultiDiGraph:
        """Return a ``MultiDiGraph`` that `from_networkx` reads back."""
        return convert.to_networkx(self._edges)

    def to_csv(self, path: PathLike) -> None:
        """Write an edge list, with the inputs, outputs and constant in leading ``#`` lines."""
        from dagnorm.graph.edge_list import write_edge_list

        write_edge_list(self._edges, path)

    def as_module(self) -> GraphModule[Graph]:
        """Return an ``nn.Module`` that trains a copy of the trainable weights."""
        with needing_torch("Graph.as_module"):
            from dagnorm.graph.module import GraphModule

        return GraphModule(self.arrays, Graph)

    # Nodes and edges

    @property
    def nodes(self) -> Sequence[NodeName]:
        """The names, in the order of the matrices' rows and columns."""
        return self._edges.nodes

    @cached_property
    def inputs(self) -> tuple[NodeName, ...]:
        """The names of the input nodes, without the constant."""
        return self._edges.names(self._edges.inputs)

    @cached_property
    def outputs(self) -> tuple[NodeName, ...]:
        """The names of the output nodes."""
        return self._edges.names(self._edges.outputs)

    @property
    def constant(self) -> NodeName | None:
        """The name of the node that is always 1, or None if the graph has none."""
        names = self._edges.names(self._edges.constant)
        return names[0] if names else None

    @property
    def source(self) -> Positions:
        """Each edge's tail, as a position in `nodes`."""
        return _read_only(self._edges.source)

    @property
    def target(self) -> Positions:
        """Each edge's head, as a position in `nodes`."""
        return _read_only(self._edges.target)

    @property
    def weight(self) -> Floats:
        """Each edge's weight, which is 1 on a ReLU edge."""
        return _read_only(self._edges.weight)

    @property
    def kind(self) -> NDArray[np.int8]:
        """Each edge's kind: 0 param, 1 fixed, 2 relu."""
        return _read_only(self._edges.kind)

    @property
    def trainable(self) -> NDArray[np.bool_]:
        """Which edges are trainable: ``weight[trainable]`` is the paper's θ."""
        return self._edges.trainable

    @cached_property
    def counts(self) -> EdgeCounts:
        """The number of edges of each kind (Proposition 1.7)."""
        counts = (int(np.count_nonzero(self.kind == kind)) for kind in (PARAM, FIXED, RELU))
        return EdgeCounts(*counts)

    @cached_property
    def depth(self) -> int:
        """The most ReLU edges on a path from an input or the constant to an output."""
        return int(self.node_depths[self._edges.outputs].max(initial=0))

    @property
    def node_depths(self) -> NDArray[np.int64]:
        """For each of `nodes`, the most ReLU edges on a path to it, or −1 if no path reaches it."""
        csr, edges = self.arrays.forward, self._edges
        start = np.full(len(csr.row), -np.inf)
        start[csr.row[edges.starts]] = 0
        relus = csr.longest(start, (csr.kind == RELU).astype(np.float64))
        return relus[csr.row].clip(-1).astype(np.int64)

    def positions(self, nodes: Iterable[NodeName]) -> Positions:
        """Return the index in `nodes` of each named node."""
        try:
            return np.array([self._index[node] for node in nodes], np.int32)
        except KeyError as error:
            raise DagnormError(f"The graph has no node {error}. See graph.nodes.") from None

    def set_weights(self, theta: ArrayLike) -> None:
        """Replace the trainable weights in place by ``theta``, which has one for each, in order.

        Arrays that were taken from the graph before keep their values.
        """
        self.arrays = self.arrays.with_weights(theta)

    def with_weights(self, theta: ArrayLike) -> Graph:
        """Return a new graph whose trainable weights are ``theta``, which has one for each."""
        return Graph(self.arrays.with_weights(theta))

    def paths(self, *, base: float = 3, limit: int = 100_000) -> list[GraphPath]:
        """List every path from an input, or the constant, to an output.

        The paths' masses add up to the path norm at ``base`` (Definition 2). A graph with more
        than ``limit`` paths raises `DagnormError`.
        """
        return all_paths(self.arrays, base=base, limit=limit)

    # The network function and Proposition 1

    def __call__(self, X: ArrayLike) -> Floats:
        """Return the outputs ``(rows, outputs)`` for ``X`` of shape ``(rows, inputs)``.

        This is the network function of Definition 8, computed in float64.
        """
        return evaluate.values(self.arrays, X, self._edges.outputs)

    def adjacency(self) -> Adjacency:
        """Return ``A(θ, γ, σ)`` of Definition 7, whose rows and columns are `nodes`."""
        matrices = (_edge_matrix(self._edges, self.weight, kind) for kind in (PARAM, FIXED, RELU))
        return Adjacency(*matrices)

    def symbol(self, base: float = 3, *, absolute: bool = False) -> csr_array:
        """Return ``A(θ, γ, ξ)`` of Definition 9 at ξ = ``base``, or ``A(|θ|, |γ|, ξ)``.

        Absolute values are taken before parallel edges are summed, so those never cancel.
        """
        entries = np.where(self.kind == RELU, float(base), self.weight)
        return _edge_matrix(self._edges, np.abs(entries) if absolute else entries)

    @cached_property
    def nilpotency_index(self) -> int:
        """The least s with ``A^s = 0`` whatever the weights: the longest chain's edges, plus 1."""
        lengths = self.arrays.forward.longest(np.zeros(len(self.nodes)), np.ones(len(self.weight)))
        return int(lengths.max()) + 1

    def iterates(self, x: ArrayLike) -> Iterator[Floats]:
        """Yield ``z_0`` and each ``z_s = z_0 + A z_{s−1}`` for the input ``x`` (equation 16).

        Each has one entry for each of `nodes`. There are `nilpotency_index` of them, and the last
        is the `fixed_point`.
        """
        adjacency, first = self.adjacency(), self._z0(x)
        z = first.copy()
        for _ in range(self.nilpotency_index):
            following = first + (adjacency @ z.T).T
            yield z
            z = following

    def fixed_point(self, x: ArrayLike) -> Floats:
        """Return ``z_∞``, the value of every node for the input ``x`` (Proposition 1.3 to 1.5)."""
        return evaluate.values(self.arrays, x, np.arange(len(self.nodes), dtype=np.int32))

    def difference_bound(self, x: ArrayLike, s: int) -> float:
        """Return ``‖A^s(|θ|, |γ|, 1) |z_1 − z_0|‖∞``, which bounds ``‖z_{s+1} − z_s‖∞``."""
        if not isinstance(s, Integral) or s < 0:
            raise DagnormError(f"s must be a whole number, at least 0, not {s!r}.")
        bound, symbol = np.abs(self.adjacency() @ self._z0(x).T), self.symbol(1, absolute=True)
        symbol.eliminate_zeros()  # a stored 0 times an overflowed entry would give NaN
        for _ in range(min(s, self.nilpotency_index)):
            bound = symbol @ bound
        return float(bound.max(initial=0))

    def __repr__(self) -> str:
        counts, edges = self.counts, self._edges
        return (
            f"Graph(nodes={len(self.nodes)}, inputs={len(edges.inputs)}, "
            f"outputs={len(edges.outputs)}, param={counts.param}, fixed={counts.fixed}, "
            f"relu={counts.relu})"
        )

    @property
    def _edges(self) -> EdgeTable:
        return self.arrays.edges

    @cached_property
    def _index(self) -> dict[NodeName, int]:
        return {node: position for position, node in enumerate(self.nodes)}

    def _z0(self, x: ArrayLike) -> Floats:
        """Return the node values before any edge is applied: x, the constant's 1, and else 0."""
        starts = evaluate.values(self.arrays, x, self._edges.starts)
        z = np.zeros((*starts.shape[:-1], len(self.nodes)))
        z[..., self._edges.starts] = starts
        return z


def _read_only(array: NDArray[Any]) -> NDArray[Any]:
    view = array.view()
    view.flags.writeable = False
    return view
