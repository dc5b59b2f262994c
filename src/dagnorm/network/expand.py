"""Unrolling a network into the paper's graph of scalar neurons."""

from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from dagnorm._common.errors import DagnormError, UnsupportedModelError
from dagnorm.network.constants import Constant, not_finite
from dagnorm.network.dag import Dag
from dagnorm.network.devices import in_float64
from dagnorm.network.ops import Activation, Input, Node
from dagnorm.network.position_classes import Indices
from dagnorm.network.rule import Rule
from dagnorm.network.symbol import Gate, factor_value

if TYPE_CHECKING:
    from dagnorm.graph import Graph

MAX_EDGES = 50_000_000
_EDGES_AT_ONCE = 2**21


def expand(dag: Dag) -> "Graph":
    """Return a graph with the same function and norm. Its inputs and outputs are in row order."""
    from dagnorm.graph import FIXED, PARAM, RELU, Graph

    _check(dag)
    values = dag.values()
    if not all(values[weight].isfinite().all() for weight in dag.weights):
        raise not_finite(values, dag.weights)
    names: dict[Node | None, Indices] = {}  # the graph node of each neuron; −1 is always zero
    parts: list[tuple[np.ndarray, ...]] = []
    made = 0

    def new(size: int) -> Indices:
        nonlocal made
        made += size
        return np.arange(made - size, made)

    def connect(tails: Indices, heads: Indices, weights: np.ndarray, kind: int) -> None:
        real = tails >= 0
        heads, weights = np.broadcast_to(heads, real.shape), np.broadcast_to(weights, real.shape)
        parts.append((tails[real], heads[real], weights[real], np.full(real.sum(), kind, np.int8)))

    inputs = np.concatenate([names.setdefault(node, new(node.size)) for node in dag.inputs])
    if dag.uses_constant:
        names[None] = new(1)
    for node in dag.nodes:
        if isinstance(node.op, Input):
            continue
        names[node] = np.full(node.size, -1) if node.op.copies else new(node.size)
        batches = min(node.size, 1 + node.op.edge_count(node) // _EDGES_AT_ONCE)
        for neurons in np.array_split(np.arange(node.size), batches):
            for edges in node.op.edges(node, neurons):
                source = names[None if edges.port is None else node.inputs[edges.port]]
                tails = np.where(edges.sources < 0, -1, source[edges.sources])
                if node.op.copies:
                    names[node][neurons] = np.maximum(names[node][neurons], tails[:, 0])
                    continue
                factor = factor_value(edges.factor, Rule("norm"), values)
                weights = in_float64(factor).detach().cpu().numpy()
                if isinstance(factor, Tensor):
                    weights = weights.ravel()[edges.entries]
                trained = isinstance(edges.factor, Constant) and edges.factor.trainable
                kind = RELU if isinstance(edges.factor, Gate) else PARAM if trained else FIXED
                connect(tails, names[node][neurons, None], weights, kind)

    outputs = np.concatenate([names[node] for node in dag.outputs])
    # An output needs a node of its own, which a copy of an input or of another output lacks.
    borrowed = np.ones(len(outputs), bool)
    borrowed[np.unique(outputs, return_index=True)[1]] = False
    borrowed |= outputs < len(inputs)
    own = new(int(borrowed.sum()))
    connect(outputs[borrowed], own, np.ones(()), FIXED)
    outputs[borrowed] = own
    source, target, weight, kinds = map(np.concatenate, zip(*parts, strict=True))
    constant = int(names[None][0]) if None in names else None
    return Graph.from_arrays(
        source, target, weight, kinds, inputs=inputs, outputs=outputs, constant=constant
    )


def _check(dag: Dag) -> None:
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
