"""From a `Graph` to a program."""

from typing import Any

import numpy as np

from dagnorm.boxes.maps import Indices, Map, Matrix, Take
from dagnorm.boxes.program import Program
from dagnorm.boxes.steps import Precision, Relu, Step, Sum
from dagnorm.graph import RELU, Graph


def graph_program(graph: Graph) -> Program:
    """Translate a graph. Nodes that lie equally many edges deep are summed together."""
    edges, csr = graph.arrays.edges, graph.arrays.forward
    depth = csr.longest(np.zeros(len(csr.row)), np.ones(len(csr.tail)))[csr.row].astype(np.intp)
    is_relu, rectified = edges.kind == RELU, np.zeros(len(depth), bool)
    rectified[edges.source[is_relu]] = True
    group = 2 + 2 * depth + rectified  # so a ReLU step holds only neurons that need one
    group[edges.inputs] = 0
    members = dict(grouped(group))
    members[0], place = edges.inputs.astype(np.intp), np.empty(len(depth), np.intp)
    for nodes in members.values():
        place[nodes] = np.arange(len(nodes))
    steps = {(0, 0): Step(len(edges.inputs))}

    def total(size: int, heads: Any, tails: Any, weights: Any, relus: Any, shift: Any) -> Step:
        parts: list[tuple[Step, Map]] = []
        for key, own in grouped(2 * group[tails] + relus):
            if (source := divmod(key, 2)) not in steps:
                steps[source] = Relu(steps[key // 2, 0])
            entries = weights[own], heads[own], place[tails[own]]
            parts.append((steps[source], Matrix.of_entries(*entries, (size, steps[source].size))))
        terms = int(np.bincount(heads, minlength=1).max())
        return Sum(
            size, parts or [(steps[0, 0], Take(np.full(size, -1), len(edges.inputs)))], terms, shift
        )

    arriving = dict(grouped(group[edges.target]))
    for key, nodes in list(members.items()):
        if key:
            own = arriving.get(key, nodes[:0])
            links = place[edges.target[own]], edges.source[own], edges.weight[own], is_relu[own]
            steps[key, 0] = total(len(nodes), *links, 1.0 * np.isin(nodes, edges.constant))
    count = len(edges.outputs)
    output = total(count, np.arange(count), edges.outputs, np.ones(count), 0, None)
    return Program(output, Precision())


def grouped(keys: Any) -> list[tuple[int, Indices]]:
    """Return each key, in rising order, with the positions that hold it."""
    order = np.argsort(keys, kind="stable")
    found, starts = np.unique(keys[order], return_index=True)
    return list(zip(found.tolist(), np.split(order, starts[1:]), strict=False))
