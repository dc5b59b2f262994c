"""What is measured: a `Graph` or a `Network`, behind the same few methods.

`measurable` picks the class. A graph is measured here, without PyTorch, and a network in
``networks.py``, where the shared methods are documented.
"""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TypeAlias, cast

import numpy as np

from dagnorm._common.declared_ranges import Range, read_range
from dagnorm._common.errors import DagnormError, import_extra
from dagnorm._common.magnitude import Magnitude, Magnitudes, upper_bound
from dagnorm.graph import RELU, Graph, symbol
from dagnorm.graph.paths import heaviest_paths
from dagnorm.measure.results import LayerMass, Per, Summary
from dagnorm.network.rule import NO_SHARES, Rule, refuse_half_precision

if TYPE_CHECKING:
    from torch import nn

    from dagnorm.measure.networks import MeasurableNetwork
    from dagnorm.network import Network

Subject: TypeAlias = "Graph | Network | nn.Module"
Measurable: TypeAlias = "MeasurableGraph | MeasurableNetwork"

MAX_LAYERS = 200  # a deeper graph is reported and pruned in groups of layers


class MeasurableGraph:
    """A `Graph` with the range of its inputs, and the module that it was read from, if any."""

    opened = ()

    def __init__(self, graph: Graph, x_range: Range, module: "nn.Module | None") -> None:
        self.network, self.arrays, self.module = graph, graph.arrays, module
        self.dtype = np.dtype(float) if module is None else next(module.parameters()).dtype
        self.bounded = self.dtype.itemsize >= 4
        given = (-1, 1) if x_range is None else x_range
        self.ranges = [read_range(given, self.arrays.edges.inputs.shape, "x_range")]
        self.inputs = np.abs(self.ranges[0]).max(axis=0)

    def refuse_opened(self, what: str) -> None:
        """A graph is never opened."""

    def refuse_unbounded(self, what: str) -> None:
        refuse_half_precision(self.dtype, what)

    def softmax_slope(self, norm: int) -> float:
        return 1.0

    def bound(self, rule: Rule, per: Per = None) -> Any:
        self.refuse_unbounded("A bound")
        return upper_bound(self.mass(rule, per))

    def mass(self, rule: Rule, per: Per = None, *, float32: bool = False) -> Any:
        if per == "input":
            return (
                symbol.gains(self.arrays, base=rule.base, q=rule.q)
                * Magnitudes(self.inputs) ** rule.q
            )
        masses = symbol.masses(
            self.arrays, base=rule.base, q=rule.q, inputs=self.inputs, constant=rule.constant_mass
        )
        return masses if per else masses.sum()

    def layers(self, rule: Rule) -> Iterator[LayerMass]:
        """Group the heads of the ReLU edges by depth, between the inputs and the outputs."""
        masses = symbol.masses(self.arrays, base=rule.base, inputs=self.inputs, at=slice(None))
        edges, depths = self.arrays.edges, self.network.node_depths
        heads = np.unique(edges.target[edges.kind == RELU])
        heads = heads[depths[heads] > 0]
        step = max(1, math.ceil(depths.max() / MAX_LAYERS))  # a very deep graph skips some
        levels = np.unique(depths[heads])[::step]
        groups = [(f"depth {level}", "relu", heads[depths[heads] == level]) for level in levels]
        groups = [("input", "input", edges.inputs), *groups, ("output", "output", edges.outputs)]
        before = Magnitude()
        for name, op, nodes in groups:
            mass = masses[nodes].sum()
            yield LayerMass(name, op, len(nodes), mass, mass / before if before else None)
            before = mass

    def heaviest(self, rule: Rule, k: int) -> Iterator[tuple[tuple[str, ...], Magnitude]]:
        for path in heaviest_paths(self.arrays, k, base=rule.base, inputs=self.inputs):
            yield tuple(map(str, path.nodes)), path.mass

    def shares(self, rule: Rule, *, float32: bool) -> dict[str, Any]:
        if not (norm := self.mass(rule)):
            raise DagnormError(NO_SHARES)
        masses = symbol.edge_masses(self.arrays, base=rule.base, inputs=self.inputs)
        return {"weight": np.asarray(masses[self.network.trainable] * (1 / norm))}

    def summary(self) -> Summary:
        graph, counts = self.network, self.network.counts
        edges = self.arrays.edges
        relus = edges.kind == RELU
        # A ReLU is live if it has both mass from the inputs and gain to the outputs.
        reached = symbol.masses(self.arrays, base=1, constant=0, at=edges.source[relus])
        reaching = symbol.gains(self.arrays, base=1, at=edges.target[relus])
        return Summary(
            inputs=len(graph.inputs),
            outputs=len(graph.outputs),
            uses_constant=graph.constant is not None,
            relu_depth=graph.depth,
            depth=graph.depth,
            nonlinear=counts.relu,
            live=int(np.count_nonzero((reached * reaching).mantissas)),
            parameters=counts.param,
            edges=counts,
        )


def as_network(subject: Subject, example: Any) -> "Graph | Network":
    """Return a `Graph` or a `Network` as it is, and capture a module."""
    if isinstance(subject, Graph) and example is None:
        return subject
    import_extra("torch", extra="torch", feature="Measuring anything but a Graph")
    from dagnorm.measure.networks import capture_subject

    return capture_subject(subject, example)


def measurable(subject: Subject, example: Any = None, x_range: Range = None) -> Measurable:
    """Wrap a graph, a network or a module in the class that measures it."""
    network = as_network(subject, example)
    if isinstance(network, Graph):
        module = None if network is subject else cast("nn.Module", subject)
        return MeasurableGraph(network, x_range, module)
    from dagnorm.measure.networks import MeasurableNetwork

    return MeasurableNetwork(network, x_range, just_captured=network is not subject)
