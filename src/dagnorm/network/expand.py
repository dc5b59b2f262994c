"""Unrolling a network into the paper's graph of scalar neurons."""

import numpy as np
from torch import Tensor

from dagnorm._common.errors import DagnormError, UnsupportedModelError
from dagnorm.graph import FIXED, PARAM, RELU, Graph
from dagnorm.network.constants import Constant, Values, not_finite
from dagnorm.network.dag import Dag
from dagnorm.network.devices import in_float64
from dagnorm.network.ops import Activation, Input, Node
from dagnorm.network.position_classes import Indices
from dagnorm.network.rule import Rule
from dagnorm.network.symbol import Factor, NonlinearFactor, factor_value

MAX_EDGES = 50_000_000
_EDGES_AT_ONCE = 2**21


def expand(dag: Dag) -> Graph:
    """Return a graph with the same function and norm. Its inputs and outputs are in row order."""
    _check(dag)
    values = dag.values()
    if not all(values[weight].isfinite().all() for weight in dag.weights):
        raise not_finite(values, dag.weights)

    graph = _EdgeList()
    ids: dict[Node | None, Indices] = {node: graph.add_nodes(node.size) for node in dag.inputs}
    inputs = np.concatenate(list(ids.values()))
    if dag.uses_constant:
        ids[None] = graph.add_nodes(1)
    for node in dag.nodes:
        if not isinstance(node.op, Input):
            ids[node] = _add_neurons(graph, node, ids, values)

    outputs = np.concatenate([ids[node] for node in dag.outputs])
    # An output needs a node of its own, which a copy of an input or of another output lacks.
    borrowed = np.ones(len(outputs), bool)
    borrowed[np.unique(outputs, return_index=True)[1]] = False
    borrowed |= outputs < len(inputs)
    copies = graph.add_nodes(int(borrowed.sum()))
    graph.connect(outputs[borrowed], copies, np.ones(()), FIXED)
    outputs[borrowed] = copies

    source, target, weight, kinds = map(np.concatenate, zip(*graph.parts, strict=True))
    constant = int(ids[None][0]) if None in ids else None
    return Graph.from_arrays(
        source, target, weight, kinds, inputs=inputs, outputs=outputs, constant=constant
    )


class _EdgeList:
    """A graph under construction. Node −1 is always zero, and its edges are dropped."""

    def __init__(self) -> None:
        self.size = 0
        self.parts: list[tuple[np.ndarray, ...]] = []  # tails, heads, weights and kinds

    def add_nodes(self, count: int) -> Indices:
        self.size += count
        return np.arange(self.size - count, self.size)

    def connect(self, tails: Indices, heads: Indices, weights: np.ndarray, kind: int) -> None:
        real = tails >= 0
        heads, weights = np.broadcast_to(heads, real.shape), np.broadcast_to(weights, real.shape)
        kinds = np.full(real.sum(), kind, np.int8)
        self.parts.append((tails[real], heads[real], weights[real], kinds))


def _add_neurons(
    graph: _EdgeList, node: Node, ids: dict[Node | None, Indices], values: Values
) -> Indices:
    """Add the edges into a tensor's neurons, and return the graph node of each neuron.

    An op that only moves values adds nothing, and reuses the graph nodes of its inputs.
    """
    heads = np.full(node.size, -1) if node.op.copies else graph.add_nodes(node.size)
    batches = min(node.size, 1 + node.op.edge_count(node) // _EDGES_AT_ONCE)
    for neurons in np.array_split(np.arange(node.size), batches):
        for edges in node.op.edges(node, neurons):
            source = ids[None if edges.port is None else node.inputs[edges.port]]
            tails = np.where(edges.sources < 0, -1, source[edges.sources])
            if node.op.copies:
                heads[neurons] = np.maximum(heads[neurons], tails[:, 0])
                continue
            factor = factor_value(edges.factor, Rule("norm"), values)
            weights = in_float64(factor).detach().cpu().numpy()
            if isinstance(factor, Tensor):
                weights = weights.ravel()[edges.entries]
            graph.connect(tails, heads[neurons, None], weights, _edge_kind(edges.factor))
    return heads


def _edge_kind(factor: Factor) -> int:
    if isinstance(factor, NonlinearFactor):
        return RELU
    return PARAM if isinstance(factor, Constant) and factor.trainable else FIXED


def _check(dag: Dag) -> None:
    """Raise if the DAG has a nonlinearity other than ReLU, or too many edges."""
    others = [
        node.place
        for node in dag.nodes
        if node.op.nonlinear and not (isinstance(node.op, Activation) and node.op.is_relu)
    ]
    if others:
        raise UnsupportedModelError(
            f"A Graph has only linear and ReLU edges, so it cannot hold {', '.join(others)}. "
            "Measure the Network itself, which needs no expansion."
        )
    edges = sum(node.op.edge_count(node) for node in dag.nodes if not node.op.copies)
    if edges > MAX_EDGES:
        raise DagnormError(
            f"The expansion would have {edges:,} edges, past the limit of {MAX_EDGES:,}. "
            "Measure the Network itself, or capture the model on a smaller input."
        )
