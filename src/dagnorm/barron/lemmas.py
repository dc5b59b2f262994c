"""Lemmas 1 and 2, carried out on a `Graph`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike

from dagnorm._common.arrays import Floats
from dagnorm._common.errors import DagnormError
from dagnorm._common.magnitude import Magnitude, Magnitudes
from dagnorm.architectures import check_assumption_1
from dagnorm.bounds.arguments import count, number
from dagnorm.graph import FIXED, PARAM, RELU, Graph
from dagnorm.graph.edges import EdgeTable, NodeName, real_array
from dagnorm.graph.symbol import masses


@dataclass(frozen=True, eq=False)
class Decomposition:
    """Lemma 2: ``f(x) = linear · x + constant + Σ coefficients_i relu(f_i(x))``.

    Attributes:
        linear: The coefficient of each input.
        constant: The constant term.
        nodes: The tails of the ReLU edges. ``f_i`` is the network that ends at ``nodes[i]``.
        coefficients: The coefficient of each ``relu(f_i)``.
        norms: The weighted path norm of each ``f_i``.
        budget: ``‖linear‖_1 + |constant| + 3 Σ |coefficients_i| norms_i``, which is at most the
            norm of f (equation 30).
    """

    linear: Floats
    constant: float
    nodes: tuple[NodeName, ...]
    coefficients: Floats
    norms: Magnitudes
    budget: Magnitude
    _graph: Graph = field(repr=False)

    def subnetwork(self, node: NodeName) -> Graph:
        """Return ``f_i``: the graph with this node as its output."""
        return Graph(_edge_table(self._graph, [node]))

    def __call__(self, X: ArrayLike) -> Floats:
        """Evaluate the right-hand side of equation 29, from ``(rows, inputs)`` to ``(rows,)``."""
        inner = self._graph.fixed_point(X)[..., self._graph.positions(self.nodes)]
        affine = real_array("X", X) @ self.linear + self.constant
        return affine + np.maximum(inner, 0) @ self.coefficients


def decompose(graph: Graph, output: NodeName | None = None) -> Decomposition:
    """Split an output of a graph into a linear part and ReLUs of smaller networks (Lemma 2).

    ``output`` names the node to decompose, and may be left out if the graph has one output.
    """
    edges = _edge_table(graph, None if output is None else [output])
    if len(edges.outputs) > 1:
        raise DagnormError(f"The graph has {len(edges.outputs)} outputs. Name one in `output`.")
    relu, root = edges.kind == RELU, len(edges.nodes)
    # Reverse the linear edges, and feed a 1 to the output from a new node `root`. Each node's
    # value is then its coefficient in f.
    reverse = Graph.from_arrays(
        np.append(edges.target[~relu], root),
        np.append(edges.source[~relu], edges.outputs),
        np.append(edges.weight[~relu], 1),
        np.append(edges.kind[~relu], FIXED),
        inputs=[root],
        outputs=np.arange(root),
    )
    gains = reverse(np.ones(1))
    if not np.isfinite(gains).all():
        raise DagnormError("A coefficient of this graph overflows a float. Scale its weights down.")
    tails, groups = np.unique(edges.source[relu], return_inverse=True)
    coefficients = np.bincount(groups, gains[edges.target[relu]], len(tails)).astype(np.float64)
    linear, constant = gains[edges.inputs], float(gains[edges.constant].sum())
    norms = masses(graph.arrays, base=3, at=tails)
    affine = Magnitudes(np.abs(linear)).sum() + abs(constant)
    budget = affine + 3 * (norms * np.abs(coefficients)).sum()
    frozen = Graph(graph.arrays)  # set_weights on the original must not reach it
    return Decomposition(linear, constant, edges.names(tails), coefficients, norms, budget, frozen)


def pad(graph: Graph, nodes: int) -> Graph:
    """Return a graph with the same function and norm, and ``nodes`` nodes in all (Lemma 1).

    The new nodes form a chain of edges of weight 1 after the last output.
    """
    edges = _edge_table(graph)
    before = len(edges.nodes)
    extra = count(nodes, "nodes", least=before) - before
    taken = set(edges.nodes)
    unused_names = (name for name in itertools.count(before) if name not in taken)
    names = itertools.islice(unused_names, extra)
    chain = np.append(edges.outputs[-1], np.arange(before, before + extra)).astype(np.int32)
    longer = replace(
        edges,
        nodes=(*edges.nodes, *names),
        source=np.append(edges.source, chain[:-1]),
        target=np.append(edges.target, chain[1:]),
        weight=np.append(edges.weight, np.ones(extra)),
        kind=np.append(edges.kind, np.full(extra, PARAM, np.int8)),
        outputs=np.append(edges.outputs[:-1], chain[-1]),
    )
    return Graph(longer)


def scale(graph: Graph, factor: float) -> Graph:
    """Return a graph whose function and norm are ``factor`` times this one's (Lemma 1).

    ``factor`` is at least 0, and the graph must meet Assumption 1. Only the edges that leave the
    inputs and the constant are scaled, since ``relu(c z) = c relu(z)``.
    """
    if not 0 <= number(factor, "factor") < math.inf:
        raise DagnormError(f"factor must be finite and at least 0, not {factor}.")
    edges = _edge_table(graph)
    if not check_assumption_1(graph) or np.isin(edges.outputs, edges.starts).any():
        raise DagnormError(
            "Scaling needs Assumption 1: every path begins with a trainable edge. Put a trainable "
            "edge of weight 1 behind each input, which changes neither the function nor the norm."
        )
    factors = np.where(np.isin(edges.source, edges.starts), factor, 1)
    return graph.with_weights((graph.weight * factors)[graph.trainable])


def _edge_table(graph: Graph, outputs: Iterable[NodeName] | None = None) -> EdgeTable:
    if not isinstance(graph, Graph):
        raise DagnormError("The lemmas take a Graph. Pass architecture.to_graph() or net.expand().")
    edges = graph.arrays.edges
    return edges if outputs is None else replace(edges, outputs=graph.positions(outputs))
