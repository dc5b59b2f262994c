"""Finding an architecture in a bare graph, layer by layer from the inputs."""

import numpy as np

from dagnorm.graph import FIXED, KINDS, PARAM, RELU, Graph
from dagnorm.graph.edges import EdgeTable, Positions


class UnrecognisedError(Exception):
    """Says where a graph departs from every architecture."""


def untrainable_input_edge(graph: Graph) -> str | None:
    """Describe the first edge that breaks Assumption 1."""
    edges = graph.arrays.edges
    untrainable = np.isin(edges.source, edges.starts) & ~edges.trainable
    if not untrainable.any():
        return None
    edge = int(untrainable.argmax())
    return f"the {KINDS[edges.kind[edge]]} edge {edges.describe(edge)} leaves an input"


def recognise(graph: Graph) -> tuple[int, int | None]:
    """Match every edge of a graph that has one output and meets Assumption 1 to some layer.

    Return the number of layers, and the size of the state ``h_0``. That is None for a fully
    connected network. Any other graph raises `UnrecognisedError`.
    """
    edges = graph.arrays.edges.without_relays()
    matcher, layers = _LayerMatcher(edges), 0
    h = first = matcher.claim(matcher.match_dense(edges.inputs, "the first layer"))
    if len(edges.constant) and not np.isin(first, matcher.biased).all():
        raise UnrecognisedError("the constant does not feed the whole first layer")
    fully_connected = len(matcher.leaving(first, RELU)) > 0
    pre_activations = (
        first if fully_connected else matcher.claim(matcher.match_dense(h, "the map after h_0"))
    )
    while len(matcher.leaving(pre_activations, RELU)):
        layers += 1
        g = matcher.match_one_to_one(pre_activations, RELU)
        h = g if fully_connected else _next_state(matcher, h, g, layers)
        pre_activations = matcher.claim(matcher.match_dense(h, f"the map after layer {layers}"))
    if not layers:
        raise UnrecognisedError("no ReLUs follow the first layer")
    if not np.array_equal(pre_activations, edges.outputs):
        raise UnrecognisedError("the last layer does not lead to the output alone")
    if not matcher.matched.all():
        edge = int(matcher.matched.argmin())
        raise UnrecognisedError(f"the edge {edges.describe(edge)} belongs to no layer")
    return layers, None if fully_connected else len(first)


def _next_state(matcher: "_LayerMatcher", h: Positions, g: Positions, number: int) -> Positions:
    """Return the state after block ``number``, from its state ``h`` and its activations ``g``."""
    # The old state is either copied by fixed edges, or its own nodes are part of the new one.
    copies = matcher.match_one_to_one(h, FIXED) if len(matcher.leaving(h, FIXED)) else h
    written = matcher.match_dense(g, f"U_{number}")
    new = matcher.claim(np.setdiff1d(written, copies))
    # Theorem 1 needs U to reach an entry that does not carry the input.
    if not len(new) and len(written) < len(copies):
        raise UnrecognisedError(f"U_{number} reaches only a part of the state")
    return np.union1d(copies, new)


class _LayerMatcher:
    """Tracks which nodes have been assigned to a layer, and which edges to a map between layers."""

    def __init__(self, edges: EdgeTable) -> None:
        self._edges, count = edges, len(edges.nodes)
        self._order = np.argsort(edges.source, kind="stable")
        self._first = np.searchsorted(edges.source[self._order], np.arange(count + 1))
        self._claimed = np.isin(np.arange(count), edges.starts)
        self.matched = np.isin(edges.source, edges.constant)
        self.biased = edges.target[self.matched]
        self._fan_in = np.bincount(edges.target[edges.trainable & ~self.matched], minlength=count)

    def leaving(self, tails: Positions, kind: int) -> Positions:
        """Return the unmatched edges of one kind that leave these nodes."""
        spans = [self._order[self._first[tail] : self._first[tail + 1]] for tail in tails]
        found = np.concatenate([np.empty(0, np.int32), *spans])
        return found[(self._edges.kind[found] == kind) & ~self.matched[found]]

    def match_dense(self, tails: Positions, name: str) -> Positions:
        """Match a full matrix of trainable edges. Return the heads, which read only these tails."""
        found, edges = self.leaving(tails, PARAM), self._edges
        heads, counts = np.unique(edges.target[found], return_counts=True)
        heads = heads[counts == self._fan_in[heads]]
        found = found[np.isin(edges.target[found], heads)]
        pairs = edges.source[found].astype(np.int64) * len(edges.nodes) + edges.target[found]
        if not 0 < len(found) == len(np.unique(pairs)) == len(tails) * len(heads):
            raise UnrecognisedError(f"{name} is not a full matrix of trainable edges")
        self.matched[found] = True
        return heads

    def match_one_to_one(self, tails: Positions, kind: int) -> Positions:
        """Claim the heads of one edge of weight 1 from each tail, each to a node of its own."""
        found, edges = self.leaving(tails, kind), self._edges
        heads = np.unique(edges.target[found])
        paired = np.array_equal(edges.source[found], tails) and len(heads) == len(tails)
        if not (paired and (edges.weight[found] == 1).all()):
            raise UnrecognisedError(
                f"the layer of node {edges.nodes[tails[0]]!r} does not pass each entry on by one "
                f"{KINDS[kind]} edge of weight 1"
            )
        self.matched[found] = True
        return self.claim(heads)

    def claim(self, nodes: Positions) -> Positions:
        """Assign the nodes to a layer and return them. No node may be assigned twice."""
        if (again := nodes[self._claimed[nodes]]).size:
            raise UnrecognisedError(f"node {self._edges.nodes[again[0]]!r} is in two layers")
        self._claimed[nodes] = True
        return nodes
