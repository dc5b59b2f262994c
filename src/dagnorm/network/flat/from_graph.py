"""From a `Graph` to a program."""

import numpy as np

from dagnorm._common.arrays import Floats
from dagnorm.graph import RELU, Graph
from dagnorm.network.flat.maps import Indices, Map, Matrix
from dagnorm.network.flat.program import Program
from dagnorm.network.flat.steps import Precision, Relu, Step, Sum, concatenate

_MANY_BLOCKS = 2000  # pairs of layers that edges join
_MOST_DENSE = 2**23  # entries, in all the sparse blocks that are written out


def graph_program(graph: Graph, precision: Precision | None = None) -> Program:
    """Translate a graph. Nodes that lie equally many edges deep form a layer."""
    edges, csr = graph.arrays.edges, graph.arrays.forward
    depth = csr.longest(np.zeros(len(csr.row)), np.ones(len(csr.tail)))[csr.row].astype(np.intp)
    is_relu = edges.kind == RELU
    rectified = np.zeros(len(depth), bool)  # whether a ReLU edge leaves each node
    rectified[edges.source[is_relu]] = True
    layer = 2 + 2 * depth + rectified  # so that a ReLU step holds only neurons that need one
    layer[edges.inputs] = 0
    layers, arriving = dict(grouped(layer)), dict(grouped(layer[edges.target]))
    layers[0] = edges.inputs.astype(np.intp)
    blocks = len(np.unique(layer[edges.target] * (layer.max() + 1) + layer[edges.source])) + 1

    steps: list[Step] = []
    # Value v is node v, and value v + (number of nodes) is its ReLU. Each value is the entry
    # `place` of the step `holder`.
    holder, place = np.zeros((2, 2 * len(depth)), np.intp)
    recent: list[tuple[Step, Indices]] = []

    def keep(step: Step, values: Indices) -> None:
        holder[values], place[values] = len(steps), np.arange(len(values))
        steps.append(step)

    def total(
        size: int, heads: Indices, tails: Indices, weights: Floats, shift: Floats | None = None
    ) -> Step:
        parts: list[tuple[Step, Map]] = []
        for at, own in grouped(holder[tails]) or [(0, tails)]:
            entries, shape = (weights[own], heads[own], place[tails[own]]), (size, steps[at].size)
            parts.append((steps[at], Matrix.of_entries(*entries, shape, _MOST_DENSE // blocks)))
        return Sum(size, parts, int(np.bincount(heads, minlength=1).max()), shift)

    for key, nodes in layers.items():
        step, own = Step(len(nodes)), arriving.get(key, nodes[:0])
        if key:
            heads = np.searchsorted(nodes, edges.target[own])
            tails = edges.source[own] + len(depth) * is_relu[own]
            constant = np.isin(nodes, edges.constant).astype(float)
            step = total(len(nodes), heads, tails, edges.weight[own], constant)
        made = [(step, nodes)]
        if rectified[nodes].any():
            made.append((Relu(step), nodes + len(depth)))
        for pair in made:
            keep(*pair)
        recent += made
        # Where each layer reads most earlier ones, joining those in runs leaves far fewer blocks.
        if blocks > max(_MANY_BLOCKS, 8 * len(layers)) and len(recent) ** 2 > len(layers):
            keep(
                concatenate([step for step, _ in recent]), np.concatenate([at for _, at in recent])
            )
            recent = []
    count = len(edges.outputs)
    output = total(count, np.arange(count), edges.outputs.astype(np.intp), np.ones(count))
    return Program(output, precision or Precision())


def grouped(keys: Indices) -> list[tuple[int, Indices]]:
    """Return each key, in rising order, with the positions that hold it."""
    order = np.argsort(keys, kind="stable")
    found, starts = np.unique(keys[order], return_index=True)
    return list(zip(found.tolist(), np.split(order, starts[1:]), strict=False))
