"""The changes of a `Network`: path masses entry by entry, and singular values for lengths."""

import math
from typing import Any

import numpy as np
import torch

from dagnorm.arrays import Floats, on_host
from dagnorm.errors import DagnormError
from dagnorm.graph.edges import real_array
from dagnorm.magnitude import Magnitude, joined
from dagnorm.measure.changes import Change, Changes
from dagnorm.network import Network
from dagnorm.network.core import current_dag
from dagnorm.network.ops import Affine, Linear, Node, Reshape
from dagnorm.network.query import MassQuery
from dagnorm.network.rule import Rule
from dagnorm.network.spectral import Lengths

_ENTRIES_AT_ONCE = 2**23  # in the largest tensor of a batch that is evaluated


class TensorChanges(Changes):
    def __init__(self, network: Network, *, euclidean: bool) -> None:
        self.network, self.dag = network, current_dag(network)
        self.inputs = sum(node.size for node in self.dag.inputs)
        self.moves = MassQuery(self.dag, Rule("lipschitz", largest=True))
        starts = {n: Magnitude(1 if euclidean else math.sqrt(n.size)) for n in self.dag.inputs}
        self.lengths = Lengths(self.moves, starts)

    def outputs(self) -> Change:
        return self._change(*self.dag.outputs)

    def last_layer(self) -> tuple[Floats, Change] | None:
        (node, *others), values = self.dag.outputs, self.moves.values
        scale = np.ones(node.size)
        while isinstance(node.op, Affine | Reshape) and [n.size for n in node.inputs] == [
            node.size
        ]:
            (factor,) = node.op.stretches(node, values)
            scale = scale * np.broadcast_to(on_host(factor), node.shape).ravel()
            (node,) = node.inputs
        if others or not isinstance(node.op, Linear) or node.size != node.shape[-1]:
            return None
        return scale[:, None] * on_host(values[node.op.weight]), self._change(*node.inputs)

    def scores(self, X: Any) -> Floats:
        shapes = self.network.output_shapes
        if len(shapes) > 1 or sum(size > 1 for size in shapes[0]) > 1:
            raise DagnormError(
                f"A radius needs one score for each class, and the outputs have the shapes "
                f"{list(shapes)}. Choose the scores with capture(model, example, output=...)."
            )
        parts = X if len(self.dag.inputs) > 1 and isinstance(X, list | tuple) else [X]
        batches = [np.atleast_1d(real_array("X", part)) for part in parts]
        step = max(1, _ENTRIES_AT_ONCE // max(node.size for node in self.dag.nodes))
        with torch.no_grad():
            found = [
                on_host(self.network(*(batch[start : start + step] for batch in batches)))
                for start in range(0, max(1, *map(len, batches)), step)
            ]
        return np.concatenate(found).reshape(-1, math.prod(shapes[0]))

    def _change(self, *nodes: Node) -> Change:
        squares = sum((self.lengths[node] ** 2 for node in nodes), Magnitude())
        return Change(joined([self.moves.by_neuron(node) for node in nodes]), squares**0.5)
