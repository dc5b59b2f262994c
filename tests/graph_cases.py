"""Random graphs, and slow, obvious answers about them that use none of the library's sweeps."""

import math
from functools import cache

import numpy as np

from dagnorm.graph import Graph


class Case:
    """A DAG with shuffled names and edges, parallel edges, zero weights and loose ends."""

    def __init__(self, seed, nodes=10, edges=22):
        rng = np.random.default_rng(seed)
        names = [f"n{i}" for i in rng.permutation(nodes)]
        d = int(rng.integers(1, 4))
        self.inputs = names[:d]
        self.constant = names[d] if seed % 2 else None
        self.outputs = [names[-1], *rng.choice(names, rng.integers(0, 3)).tolist()]
        self.edges = []
        for head in [nodes - 1, *rng.integers(d + 1, nodes, edges - 1)]:
            kind = str(rng.choice(["param", "param", "fixed", "relu"]))
            weight = 1.0 if kind == "relu" else float(rng.normal() * (rng.random() > 0.1))
            self.edges.append((names[rng.integers(head)], names[head], weight, kind))
        self.X = rng.normal(size=(5, d))

    def graph(self):
        return Graph.from_edges(
            self.edges, inputs=self.inputs, outputs=self.outputs, constant=self.constant
        )

    def routes(self, node):
        """Every (start, edge numbers) that ends at a node."""
        if node in self.inputs or node == self.constant:
            return [(node, ())]
        return [
            (start, (*route, i))
            for i, (tail, head, _, _) in enumerate(self.edges)
            if head == node
            for start, route in self.routes(tail)
        ]

    def paths(self):
        return [path for output in self.outputs for path in self.routes(output)]

    def mass(self, route, base):
        edges = (self.edges[i] for i in route)
        return math.prod(base if kind == "relu" else abs(w) for _, _, w, kind in edges)

    def evaluate(self, x):
        @cache
        def value(node):
            if node in self.inputs:
                return x[self.inputs.index(node)]
            return (node == self.constant) + sum(
                max(value(tail), 0) if kind == "relu" else weight * value(tail)
                for tail, head, weight, kind in self.edges
                if head == node
            )

        return [value(output) for output in self.outputs]


def chain(weights, kinds=None):
    count = len(weights)
    kinds = np.zeros(count, int) if kinds is None else kinds
    steps = np.arange(count)
    return Graph.from_arrays(steps, steps + 1, weights, kinds, inputs=[0], outputs=[count])
