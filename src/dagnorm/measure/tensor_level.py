"""The measurements of a `Network`."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dagnorm.errors import DagnormError
from dagnorm.magnitude import Magnitude
from dagnorm.measure.model_weights import ModelWeights
from dagnorm.measure.protocol import Measurable, Per
from dagnorm.measure.prunable import Ends, Prunable, Spared
from dagnorm.measure.results import LayerMass, Summary
from dagnorm.measure.tensor_changes import TensorChanges
from dagnorm.network import Network, attribution, paths
from dagnorm.network.core import current_dag
from dagnorm.network.dag import Dag, refuse_opened, row_shape
from dagnorm.network.ops import Input, Node
from dagnorm.network.query import MassQuery
from dagnorm.network.rule import Rule
from dagnorm.ranges import Range, read_range


class TensorLevel(Measurable):
    def __init__(self, network: Network, x_range: Range) -> None:
        self.network, self.dag, self.x_range = network, current_dag(network), x_range
        self.opened, self.inputs = self.dag.opened, None
        if x_range is not None:
            cuts = [np.ones(())] * (len(self.dag.inputs) - len(self.dag.model_inputs))
            self.inputs = [np.maximum(-low, high) for low, high in self._ranges()] + cuts

    def refuse_opened(self, what: str) -> None:
        refuse_opened(self.dag, what)

    def mass(self, rule: Rule, per: Per = None, *, single: bool = False) -> Any:
        query = MassQuery(
            self.dag,
            rule,
            inputs=self.inputs,
            single=single,
            plain=per == "input",
            total_only=not per,
        )
        return query.by_input() if per == "input" else query.by_output() if per else query.total()

    def layers(self, rule: Rule) -> Iterator[LayerMass]:
        query = MassQuery(self.dag, rule, inputs=self.inputs)
        for node, sources in _layers(self.dag).items():
            mass, read = query.node_total(node), sum(map(query.node_total, sources), Magnitude())
            growth = mass / read if read else None
            cut = isinstance(node.op, Input) and node not in self.dag.model_inputs
            op = f"cut at {node.call}" if cut else node.call
            yield LayerMass(self._name(node), op, node.size, mass, growth, bool(self.opened))

    def heaviest(self, rule: Rule, k: int) -> Iterator[tuple[tuple[str, ...], Magnitude]]:
        def describe(stop: paths.PathStop) -> str:
            if stop.node is None:
                return "constant"
            index = np.unravel_index(stop.position, row_shape(stop.node) or (1,))
            return f"{self._name(stop.node)}[{', '.join(map(str, index))}]"

        shown = {None, *_layers(self.dag)}
        for mass, stops in paths.heaviest(MassQuery(self.dag, rule, inputs=self.inputs), k):
            yield tuple(describe(stop) for stop in stops if stop.node in shown), mass

    def shares(self, rule: Rule, *, single: bool) -> dict[str, Tensor]:
        found = attribution.shares(self.dag, rule, self.inputs, single=single)
        named = {str(leaf.name): share for leaf, share in reversed(found.items())}
        if self.network.model is None:
            return named
        device = next((share.device for share in named.values()), "cpu")  # MPS has no float64
        return {
            name: named[name] if name in named else torch.zeros(parameter.shape, device=device)
            for name, parameter in self.network.model.named_parameters()
        }

    def changes(self, *, euclidean: bool) -> TensorChanges:
        return TensorChanges(self.network, euclidean=euclidean)

    def summary(self) -> Summary:
        dag, query = self.dag, MassQuery(self.dag, Rule("norm"))
        return Summary(
            inputs=sum(map(math.prod, self.network.input_shapes)),
            outputs=sum(map(math.prod, self.network.output_shapes)),
            uses_constant=dag.uses_constant,
            relu_depth=paths.depth(query, maxima=False),
            depth=paths.depth(query, maxima=True),
            nonlinear=sum(node.size for node in dag.nodes if node.op.nonlinear),
            parameters=sum(math.prod(c.shape) for c in dag.program if c.trainable and c.name),
            opened=self.opened,
        )

    def prunable(self, exclude: Sequence[Spared]) -> Prunable:
        return ModelWeights(self.network, self.inputs, self._ranges(), exclude)

    def _ranges(self) -> list[Ends]:
        """Return the range of each of the model's inputs. A list of ranges gives one to each."""
        given, nodes = (-1, 1) if self.x_range is None else self.x_range, self.dag.model_inputs
        several = len(nodes) > 1 and isinstance(given, list | tuple)
        if not (several and all(isinstance(item, list | tuple) for item in given)):
            given = [given] * len(nodes)
        if len(given) != len(nodes):
            raise DagnormError(
                f"x_range must be one range, or one for each of {len(nodes)} inputs."
            )
        return [
            read_range(own, row_shape(n), "x_range") for own, n in zip(given, nodes, strict=True)
        ]

    def _name(self, node: Node) -> str:
        if node in (inputs := self.dag.model_inputs):
            return "input" if len(inputs) == 1 else f"input {inputs.index(node)}"
        return node.path or node.call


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
