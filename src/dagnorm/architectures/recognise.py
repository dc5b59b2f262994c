"""Finding an architecture in a bare graph, layer by layer from the inputs."""

import numpy as np

from dagnorm.graph import FIXED, KINDS, PARAM, RELU, Graph
from dagnorm.graph.edges import EdgeTable, Positions


class UnrecognisedError(Exception):
    """Says where a graph departs from every architecture."""


def untrainable_input_edge(graph: Graph) -> str | None:
    """Describe the first edge that breaks Assumption 1."""
    edges = graph.arrays.edges
    for edge in np.flatnonzero(np.isin(edges.source, edges.starts) & ~edges.trainable).tolist():
        return f"the {KINDS[edges.kind[edge]]} edge {edges.ends(edge)} leaves an input"
    return None


def recognise(graph: Graph) -> tuple[int, int | None]:
    """Account for every edge of a graph that has one output and meets Assumption 1.

    Return the number of layers, and the size of ``h_0`` unless they are fully connected.
    """
    edges = graph.arrays.edges.without_relays()
    walk, layers = _Walk(edges), 0
    h = first = walk.claim(walk.dense(edges.inputs, "the first layer"))
    if len(edges.constant) and not np.isin(first, walk.biased).all():
        raise UnrecognisedError("the constant does not feed the whole first layer")
    plain = len(walk.leaving(first, RELU)) > 0
    read = first if plain else walk.claim(walk.dense(h, "the map after h_0"))
    while len(walk.leaving(read, RELU)):
        layers += 1
        g = walk.each(read, RELU)
        h = g if plain else _next_state(walk, h, g, layers)
        read = walk.claim(walk.dense(h, f"the map after layer {layers}"))
    if not layers:
        raise UnrecognisedError("no ReLUs follow the first layer")
    if not np.array_equal(read, edges.outputs):
        raise UnrecognisedError("the last layer does not lead to the output alone")
    if not walk.explained.all():
        edge = int(walk.explained.argmin())
        raise UnrecognisedError(f"the edge {edges.ends(edge)} belongs to no layer")
    return layers, None if plain else len(first)


def _next_state(walk: "_Walk", h: Positions, g: Positions, number: int) -> Positions:
    """A state is copied by fixed edges, or else read again where it stands."""
    copies = walk.each(h, FIXED) if len(walk.leaving(h, FIXED)) else h
    written = walk.dense(g, f"U_{number}")
    new = walk.claim(np.setdiff1d(written, copies))
    # Theorem 1 needs U to reach an entry that does not carry the input.
    if not len(new) and len(written) < len(copies):
        raise UnrecognisedError(f"U_{number} reaches only a part of the state")
    return np.union1d(copies, new)


class _Walk:
    """Which nodes have found their layer, and which edges their map."""

    def __init__(self, edges: EdgeTable) -> None:
        self._edges, count = edges, len(edges.nodes)
        self._order = np.argsort(edges.source, kind="stable")
        self._first = np.searchsorted(edges.source[self._order], np.arange(count + 1))
        self._claimed = np.isin(np.arange(count), edges.starts)
        self.explained = np.isin(edges.source, edges.constant)
        self.biased = edges.target[self.explained]
        self._fan_in = np.bincount(edges.target[edges.trainable & ~self.explained], None, count)

    def leaving(self, tails: Positions, kind: int) -> Positions:
        spans = [self._order[self._first[tail] : self._first[tail + 1]] for tail in tails]
        found = np.concatenate([np.empty(0, np.int32), *spans])
        return found[(self._edges.kind[found] == kind) & ~self.explained[found]]

    def dense(self, tails: Positions, name: str) -> Positions:
        """Return the heads that read these tails alone, by one trainable edge from each."""
        found, edges = self.leaving(tails, PARAM), self._edges
        heads, counts = np.unique(edges.target[found], return_counts=True)
        heads = heads[counts == self._fan_in[heads]]
        found = found[np.isin(edges.target[found], heads)]
        pairs = edges.source[found].astype(np.int64) * len(edges.nodes) + edges.target[found]
        if not 0 < len(found) == len(np.unique(pairs)) == len(tails) * len(heads):
            raise UnrecognisedError(f"{name} is not a full matrix of trainable edges")
        self.explained[found] = True
        return heads

    def each(self, tails: Positions, kind: int) -> Positions:
        """Claim the heads of one edge of weight 1 from each tail, each to a node of its own."""
        found, edges = self.leaving(tails, kind), self._edges
        heads = np.unique(edges.target[found])
        paired = np.array_equal(edges.source[found], tails) and len(heads) == len(tails)
        if not (paired and (edges.weight[found] == 1).all()):
            raise UnrecognisedError(
                f"the layer of node {edges.nodes[tails[0]]!r} does not pass each entry on by one "
                f"{KINDS[kind]} edge of weight 1"
            )
        self.explained[found] = True
        return self.claim(heads)

    def claim(self, nodes: Positions) -> Positions:
        if (again := nodes[self._claimed[nodes]]).size:
            raise UnrecognisedError(f"node {self._edges.nodes[again[0]]!r} is in two layers")
        self._claimed[nodes] = True
        return nodes
