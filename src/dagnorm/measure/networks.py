"""The measurements of a `Network`. Unlike those of a `Graph`, they need PyTorch."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dagnorm._common.arrays import Floats
from dagnorm._common.declared_ranges import Range, read_range
from dagnorm._common.errors import DagnormError
from dagnorm._common.magnitude import Magnitude, Magnitudes, upper_bound
from dagnorm.frontends.torch.capturing import capture, fresh_dag
from dagnorm.graph import Graph
from dagnorm.graph.module import GraphModule
from dagnorm.measure.results import Ends, LayerMass, Per, Summary
from dagnorm.network import Network, attribution, final, paths
from dagnorm.network.core import current_dag
from dagnorm.network.dag import Dag, refuse_opened, row_shape
from dagnorm.network.ops import Input, Node
from dagnorm.network.query import MassQuery
from dagnorm.network.rule import Rule, refuse_half_precision
from dagnorm.network.scaled_sum import ScaledSum

_MOST_VALUES = 2**27  # in a network whose live neurons are counted


class MeasurableNetwork:
    """A `Network` as it is now, with the range of its inputs.

    ``just_captured`` skips the check of whether the model has changed since its capture.
    """

    def __init__(self, network: Network, x_range: Range, *, just_captured: bool) -> None:
        self.network, self.x_range = network, x_range
        self.dag = fresh_dag(network) if just_captured else current_dag(network)
        self.opened = self.dag.opened
        self.inputs = None if x_range is None else input_masses(self.dag, self.ranges)
        """The mass of each input entry. None stands for ones."""
        self.bounded = not self.opened and self.dag.dtype.itemsize >= 4
        """Whether bounds on the outputs hold for the model as its user runs it."""

    def refuse_opened(self, what: str) -> None:
        """Raise if the network was opened, so that ``what`` would not hold for its model."""
        refuse_opened(self.dag, what)

    def refuse_unbounded(self, what: str) -> None:
        """Raise unless `bounded`. ``what`` names the bound that would not hold."""
        self.refuse_opened(what)
        refuse_half_precision(self.dag.dtype, what)

    def softmax_slope(self, norm: int) -> float:
        """Return the factor from a change of the logits to that of the outputs, in ℓ1 or ℓ2."""
        return final.softmax_slope(self.dag, norm)

    def bound(self, rule: Rule, per: Per = None) -> Any:
        """Return the Lipschitz or output bound of the model itself, with any final softmax."""
        change = rule.question == "lipschitz"
        self.refuse_unbounded("A Lipschitz bound" if change else "An output bound")
        dag = final.linearise_softmax(self.dag, change=change, each=per == "output")
        return upper_bound(self._mass(dag, rule, per, float32=False))

    def mass(self, rule: Rule, per: Per = None, *, float32: bool = False) -> Any:
        """Return the mass of all paths to the logits, or `Magnitudes` by input or output.

        The q-th root is not taken.
        """
        return self._mass(self.dag, rule, per, float32=float32)

    def _mass(self, dag: Dag, rule: Rule, per: Per, *, float32: bool) -> Magnitude | Magnitudes:
        if per == "input":
            return MassQuery(dag, rule, inputs=self.inputs, every_position=True).by_input()
        if per == "output":
            return MassQuery(dag, rule, inputs=self.inputs).by_output()
        return MassQuery(dag, rule, inputs=self.inputs, float32=float32, total_only=True).total()

    def layers(self, rule: Rule) -> Iterator[LayerMass]:
        """Yield the layers in the order they run."""
        query = MassQuery(self.dag, rule, inputs=self.inputs)
        for node, sources in _layers(self.dag).items():
            mass = query.node_total(node)
            read = sum(map(query.node_total, sources), Magnitude())
            growth = mass / read if read else None
            cut = isinstance(node.op, Input) and node not in self.dag.model_inputs
            op = f"cut at {node.call}" if cut else node.call
            yield LayerMass(self._name(node), op, node.size, mass, growth, bool(self.opened))

    def heaviest(self, rule: Rule, k: int) -> Iterator[tuple[tuple[str, ...], Magnitude]]:
        """Yield the neurons and the mass of up to ``k`` paths, heaviest first."""

        def describe(stop: paths.PathStop) -> str:
            if stop.node is None:
                return "constant"
            index = np.unravel_index(stop.position, row_shape(stop.node) or (1,))
            return f"{self._name(stop.node)}[{', '.join(map(str, index))}]"

        named_nodes = {None, *_layers(self.dag)}
        for mass, stops in paths.heaviest(MassQuery(self.dag, rule, inputs=self.inputs), k):
            yield tuple(describe(stop) for stop in stops if stop.node in named_nodes), mass

    def shares(self, rule: Rule, *, float32: bool) -> dict[str, Tensor]:
        """Return the share of the mass that passes through each parameter's entries."""
        found = attribution.shares(self.dag, rule, self.inputs, float32=float32)
        named = {str(leaf.name): share for leaf, share in reversed(found.items())}
        if self.network.model is None:
            return named
        device = next((share.device for share in named.values()), "cpu")  # MPS has no float64
        return {
            name: named[name] if name in named else torch.zeros(parameter.shape, device=device)
            for name, parameter in self.network.model.named_parameters()
        }

    def summary(self) -> Summary:
        dag, query = self.dag, MassQuery(self.dag, Rule("norm"))
        return Summary(
            inputs=sum(map(math.prod, self.network.input_shapes)),
            outputs=sum(map(math.prod, self.network.output_shapes)),
            uses_constant=dag.uses_constant,
            relu_depth=paths.depth(query, maxima=False),
            depth=paths.depth(query, maxima=True),
            nonlinear=sum(node.size for node in dag.nodes if node.op.nonlinear),
            live=_live_neurons(dag) if sum(n.size for n in dag.nodes) <= _MOST_VALUES else None,
            parameters=sum(math.prod(c.shape) for c in dag.program if c.trainable and c.name),
            opened=self.opened,
        )

    @cached_property
    def ranges(self) -> list[Ends]:
        """The range of each of the model's inputs. A list of ranges gives one to each."""
        given = (-1, 1) if self.x_range is None else self.x_range
        nodes = self.dag.model_inputs
        is_list_of_ranges = (
            len(nodes) > 1
            and isinstance(given, list | tuple)
            and all(isinstance(item, list | tuple) for item in given)
        )
        if not is_list_of_ranges:
            given = [given] * len(nodes)
        if len(given) != len(nodes):
            raise DagnormError(
                f"x_range must be one range, or one for each of {len(nodes)} inputs."
            )
        pairs = zip(given, nodes, strict=True)
        return [read_range(declared, row_shape(node), "x_range") for declared, node in pairs]

    def _name(self, node: Node) -> str:
        if node in (inputs := self.dag.model_inputs):
            return "input" if len(inputs) == 1 else f"input {inputs.index(node)}"
        return node.path or node.call


def input_masses(dag: Dag, ranges: Sequence[Ends]) -> list[Floats]:
    """Return the largest size of each input in its range. The result of a cut has mass 1."""
    cuts = [np.ones(())] * (len(dag.inputs) - len(ranges))
    return [np.maximum(-low, high) for low, high in ranges] + cuts


def _live_neurons(dag: Dag) -> int:
    """Count the nonlinear neurons that have both mass from the inputs and gain to the outputs."""

    def positive(bands: ScaledSum) -> Tensor:
        return reduce(torch.logical_or, (band.values > 0 for band in bands))

    query = MassQuery(dag, Rule("lipschitz"), every_position=True)
    nodes = {query.plan.sites[node]: node for node in dag.nodes if node.op.nonlinear}
    with query.sweep_context():
        masses = query.sweep.masses(query.sources, keep=nodes)
        return sum(
            int((positive(masses[site]) & positive(gain)).expand(nodes[site].shape).sum())
            for site, gain in query.sweep.gains(query.plan.end, Magnitude(1))
            if site in nodes
        )


def _layers(dag: Dag) -> dict[Node, list[Node]]:
    """Return the last node of each call that does arithmetic, with the nodes that the call reads.

    One call in the model can make several nodes, such as a product and then its bias.
    """
    intermediate = {
        source
        for node in dag.nodes
        for source in node.inputs
        if source.origin is node.origin and not isinstance(source.op, Input)
    }
    reads: dict[Node, list[Node]] = {}
    computes: dict[Node, bool] = {}
    for node in dag.nodes:
        reads[node], computes[node] = [], not node.op.copies
        for source in node.inputs:
            if source in intermediate:
                reads[node] += reads[source]
                computes[node] |= computes[source]
            else:
                reads[node].append(source)
    return {node: reads[node] for node in dag.nodes if computes[node] and node not in intermediate}


def capture_subject(subject: object, example: Any) -> Graph | Network:
    """Return a `Graph` or a `Network` as it is, and capture a module."""
    if isinstance(subject, GraphModule):
        return subject.to_graph()
    if isinstance(subject, Graph | Network):
        if example is not None:
            raise DagnormError(
                f"A {type(subject).__name__} knows its inputs, so leave the example out, and "
                "pass the other arguments by name."
            )
        return subject
    if not isinstance(subject, nn.Module):
        raise DagnormError(
            f"Only a Graph, Network or nn.Module can be measured, not {type(subject).__name__}."
        )
    return capture(subject, example)
