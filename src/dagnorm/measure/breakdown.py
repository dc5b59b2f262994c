"""Where a norm comes from: the mass layer by layer, and the heaviest paths."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from dagnorm.errors import DagnormError
from dagnorm.graph import Graph, paths as graph_paths, symbol
from dagnorm.magnitude import Magnitude
from dagnorm.measure.subject import Subject, dag_inputs, graph_inputs, resolve
from dagnorm.network import paths
from dagnorm.network.dag import Dag, row_shape
from dagnorm.network.ops import Input, Node
from dagnorm.network.query import MassQuery
from dagnorm.network.rule import Rule
from dagnorm.ranges import Range

MAX_PATHS = 10_000
_MAX_BANDS = 200  # rows in the breakdown of a graph


@dataclass(frozen=True)
class Layer:
    name: str
    """The module's path, or for a graph the number of ReLUs that lead to these nodes."""
    op: str
    neurons: int
    mass: Magnitude
    """The summed mass of its neurons."""
    growth: Magnitude | None
    """That mass over the mass of what the layer reads, unless that is 0."""

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "mass": self.mass.to_json(), "growth": _json(self.growth)}


@dataclass(frozen=True)
class HeavyPath:
    neurons: tuple[str, ...]
    """From an input or the constant to an output: node names, or ``module[index]``."""
    mass: Magnitude
    share: Magnitude
    """Its mass over the norm."""

    def to_json(self) -> dict[str, Any]:
        return {"neurons": list(self.neurons), "mass": _json(self.mass), "share": _json(self.share)}


def layer_masses(
    subject: Subject, example: Any = None, *, base: float = 3, x_range: Range = None
) -> list[Layer]:
    """Return the mass after each layer, in the order they run, from the inputs on."""
    target, rule = resolve(subject, example), Rule("norm", base)
    if isinstance(target, Graph):
        return _graph_layers(target, base, x_range)
    flow, layers = MassQuery(target, rule, inputs=dag_inputs(target, x_range)), []
    for node, sources in _layers(target).items():
        read = sum(map(flow.node_total, sources), Magnitude())
        mass = flow.node_total(node)
        layers.append(Layer(_name(target, node), node.call, node.size, mass, _ratio(mass, read)))
    return layers


def heaviest_paths(
    subject: Subject, example: Any = None, *, k: int = 5, base: float = 3, x_range: Range = None
) -> list[HeavyPath]:
    """Return the ``k`` paths that add most to the norm, heaviest first.

    In a convolutional network they are often one path at neighbouring positions, of equal mass.
    """
    if not isinstance(k, Integral) or not 0 <= k <= MAX_PATHS:
        raise DagnormError(f"The number of paths must be from 0 to {MAX_PATHS:,}, not {k!r}.")
    target, rule = resolve(subject, example), Rule("norm", base)
    if k == 0:
        return []
    if isinstance(target, Graph):
        inputs = graph_inputs(target, x_range)
        norm = symbol.masses(target, base=base, inputs=inputs).sum()
        found = graph_paths.heaviest_paths(target, k, base=base, inputs=inputs)
        return [HeavyPath(tuple(map(str, p.nodes)), p.mass, p.mass / norm) for p in found]

    flow, shown = MassQuery(target, rule, inputs=dag_inputs(target, x_range)), _layers(target)
    norm = flow.total()

    def describe(stop: paths.Stop) -> str:
        if stop.node is None:
            return "constant"
        index = np.unravel_index(stop.position, row_shape(stop.node) or (1,))
        return f"{_name(target, stop.node)}[{', '.join(map(str, index))}]"

    return [
        HeavyPath(tuple(describe(s) for s in stops if not s.node or s.node in shown), m, m / norm)
        for m, stops in paths.heaviest(flow, k)
    ]


def _layers(dag: Dag) -> dict[Node, list[Node]]:
    """Return the last node of each operator that does arithmetic, with the nodes that it reads."""
    inner = {
        source
        for node in dag.nodes
        for source in node.inputs
        if source.origin is node.origin and not isinstance(source.op, Input)
    }
    reads: dict[Node, list[Node]] = {}
    computes: dict[Node, bool] = {}
    for node in dag.nodes:
        reads[node] = [n for s in node.inputs for n in (reads[s] if s in inner else [s])]
        computes[node] = not node.op.copies or any(computes[s] for s in node.inputs if s in inner)
    return {node: reads[node] for node in dag.nodes if computes[node] and node not in inner}


def _name(dag: Dag, node: Node) -> str:
    if node in dag.inputs:
        return "input" if len(dag.inputs) == 1 else f"input {dag.inputs.index(node)}"
    return node.path or node.call


def _graph_layers(graph: Graph, base: float, x_range: Range) -> list[Layer]:
    """Group the heads of the ReLU edges by depth, between the inputs and the outputs."""
    masses = symbol.masses(graph, base=base, inputs=graph_inputs(graph, x_range), at=graph.nodes)
    depths = graph.node_depths
    heads = np.unique(graph.target[graph.kind == symbol.RELU])
    heads = heads[depths[heads] > 0]
    step = -(-max(1, int(depths.max())) // _MAX_BANDS)  # a very deep graph shows every step-th
    levels = np.unique(depths[heads])[::step]
    groups = [("input", "input", graph.positions(graph.inputs))]
    groups += [(f"depth {level}", "relu", heads[depths[heads] == level]) for level in levels]
    groups.append(("output", "output", graph.positions(graph.outputs)))
    layers, before = [], Magnitude()
    for name, op, nodes in groups:
        mass = masses[nodes].sum()
        layers.append(Layer(name, op, len(nodes), mass, _ratio(mass, before)))
        before = mass
    return layers


def _ratio(mass: Magnitude, before: Magnitude) -> Magnitude | None:
    return mass / before if before else None


def _json(number: Magnitude | None) -> dict[str, float | None] | None:
    return None if number is None else number.to_json()
