"""Finding an architecture in a bare graph, layer by layer from the inputs."""

from dataclasses import dataclass

import numpy as np

from dagnorm.architectures.wiring import Nodes
from dagnorm.graph import FIXED, KINDS, PARAM, RELU, Graph


class UnrecognisedError(Exception):
    """Says where a graph departs from every architecture."""


@dataclass(frozen=True)
class Form:
    layers: int
    state: int | None
    """The size of ``h_0``, or None for fully connected layers."""


def untrainable_input_edge(graph: Graph) -> str | None:
    """Describe the first edge that breaks Assumption 1."""
    bad = np.isin(graph.source, _starts(graph)) & ~graph.trainable
    if not bad.any():
        return None
    edge = bad.argmax()
    tail, head = graph.nodes[graph.source[edge]], graph.nodes[graph.target[edge]]
    return f"the {KINDS[graph.kind[edge]]} edge {tail!r} -> {head!r} leaves an input"


def recognise(graph: Graph) -> Form:
    """Account for every edge of a graph that has one output and meets Assumption 1."""
    walk = _Walk(graph)
    output = graph.positions(graph.outputs)
    first = walk.claim(walk.dense(_starts(graph)[: len(graph.inputs)], "the first layer"))
    if graph.constant is not None and not np.isin(first, walk.biased).all():
        raise UnrecognisedError("the constant does not feed the whole first layer")
    layers, h = 0, first
    plain = len(walk.leaving(first, RELU)) > 0
    while len(walk.leaving(h, RELU if plain else FIXED)):
        layers += 1
        if plain:
            h = walk.claim(walk.dense(walk.each(h, RELU), f"the map after layer {layers}"))
        else:
            h = _block(walk, h, layers)
    if not layers:
        raise UnrecognisedError("neither ReLUs nor fixed copies leave the first layer")
    if not np.array_equal(h if plain else walk.claim(walk.dense(h, "u")), output):
        raise UnrecognisedError("the last layer does not lead to the output alone")
    walk.finish()
    return Form(layers, None if plain else len(first))


def _block(walk: "_Walk", h: Nodes, number: int) -> Nodes:
    g = walk.each(walk.claim(walk.dense(h, f"W_{number}")), RELU)
    copies, written = walk.each(h, FIXED), walk.dense(g, f"U_{number}")
    new = walk.claim(np.setdiff1d(written, copies))
    # Theorem 1 needs U to reach an entry that does not carry the input.
    if not len(new) and len(written) < len(copies):
        raise UnrecognisedError(f"U_{number} reaches only a part of the state")
    return np.union1d(copies, new)


def _starts(graph: Graph) -> Nodes:
    constant = [] if graph.constant is None else [graph.constant]
    return graph.positions([*graph.inputs, *constant]).astype(np.int64)


class _Walk:
    """Which nodes have found their layer, and which edges their map."""

    def __init__(self, graph: Graph) -> None:
        self._graph, starts = graph, _starts(graph)
        self._order = np.argsort(graph.source, kind="stable")
        self._first = np.searchsorted(graph.source[self._order], np.arange(len(graph.nodes) + 1))
        self._claimed = np.zeros(len(graph.nodes), bool)
        self._claimed[starts] = True
        self._explained = np.isin(graph.source, starts[len(graph.inputs) :])
        self.biased = graph.target[self._explained]

    def leaving(self, tails: Nodes, kind: int) -> Nodes:
        spans = [self._order[self._first[tail] : self._first[tail + 1]] for tail in tails]
        edges = np.concatenate([np.empty(0, np.int64), *spans])
        return edges[self._graph.kind[edges] == kind]

    def dense(self, tails: Nodes, name: str) -> Nodes:
        """Return the heads of one trainable edge from every tail to every head."""
        edges, graph = self.leaving(tails, PARAM), self._graph
        heads = np.unique(graph.target[edges]).astype(np.int64)
        pairs = graph.source[edges].astype(np.int64) * len(graph.nodes) + graph.target[edges]
        if not 0 < len(edges) == len(np.unique(pairs)) == len(tails) * len(heads):
            raise UnrecognisedError(f"{name} is not a full matrix of trainable edges")
        self._explained[edges] = True
        return heads

    def each(self, tails: Nodes, kind: int) -> Nodes:
        """Claim the heads of one edge of weight 1 from each tail, each to a node of its own."""
        edges, graph = self.leaving(tails, kind), self._graph
        heads = np.unique(graph.target[edges]).astype(np.int64)
        paired = np.array_equal(graph.source[edges], tails) and len(heads) == len(tails)
        if not (paired and (graph.weight[edges] == 1).all()):
            raise UnrecognisedError(
                f"the layer of node {graph.nodes[tails[0]]!r} does not pass each entry on by one "
                f"{KINDS[kind]} edge of weight 1"
            )
        self._explained[edges] = True
        return self.claim(heads)

    def claim(self, nodes: Nodes) -> Nodes:
        if (again := nodes[self._claimed[nodes]]).size:
            raise UnrecognisedError(f"node {self._graph.nodes[again[0]]!r} is in two layers")
        self._claimed[nodes] = True
        return nodes

    def finish(self) -> None:
        graph = self._graph
        if not self._explained.all():
            edge = self._explained.argmin()
            tail, head = graph.nodes[graph.source[edge]], graph.nodes[graph.target[edge]]
            raise UnrecognisedError(f"the edge {tail!r} -> {head!r} belongs to no layer")
