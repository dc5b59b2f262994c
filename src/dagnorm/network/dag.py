"""The structure of a network: its nodes in order, apart from the values of its weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dagnorm.network.constants import Values, ancestry, evaluate
from dagnorm.network.ops import Input, Node
from dagnorm.network.position_classes import PositionClasses, Shape
from dagnorm.network.symbol import Symbol


@dataclass(frozen=True)
class Plan:
    """A symbol, with the site of each node and of the summed outputs."""

    symbol: Symbol
    sites: dict[Node, int]
    end: int


class Dag:
    """The nodes that the outputs depend on, and the recipes of the constants that they read."""

    def __init__(self, inputs: Sequence[Node], outputs: Sequence[Node]) -> None:
        self.inputs, self.outputs = tuple(inputs), tuple(outputs)
        self.nodes = ancestry([*inputs, *outputs])
        self.weights = list(dict.fromkeys(c for node in self.nodes for c in node.op.constants))
        self.program = ancestry(self.weights)
        self._plans: dict[object, Plan] = {}

    @property
    def uses_constant(self) -> bool:
        """Whether any edge leaves the constant input, even one whose weight is now zero."""
        return any(node.op.uses_constant for node in self.nodes)

    def values(self) -> Values:
        """Return the constants as they are now, outside autograd."""
        with torch.no_grad():
            return evaluate(self.program)

    def compute(
        self,
        inputs: Sequence[Tensor],
        values: Values,
        watch: Callable[[Node, list[Tensor], Tensor], Tensor] | None = None,
    ) -> list[Tensor]:
        """Evaluate rows shaped (rows, *node shape). ``watch`` may replace each node's value."""
        known = dict(zip(self.inputs, inputs, strict=True))
        last_use = {source: node for node in self.nodes for source in node.inputs}
        for node in self.nodes:
            if isinstance(node.op, Input):
                continue
            operands = [known[source] for source in node.inputs]
            value = node.op.compute(node, operands, values)
            value = value if operands else value.to(inputs[0])
            known[node] = watch(node, operands, value) if watch else value
            for source in node.inputs:
                if last_use[source] is node and source not in self.outputs:
                    known.pop(source, None)
        return [known[node].expand(len(inputs[0]), *node.shape) for node in self.outputs]

    def plan(self, layouts: Sequence[PositionClasses], device: torch.device) -> Plan:
        """Return the symbol for inputs whose axes are each flat or whole."""
        key = (device, *(tuple(axis.count for axis in layout) for layout in layouts))
        if key not in self._plans:
            symbol = Symbol(device)
            sites = dict(zip(self.inputs, map(symbol.source, layouts), strict=True))
            for node in self.nodes:
                if node not in sites:
                    sites[node] = node.op.carry(node, symbol, [sites[n] for n in node.inputs])
            end = symbol.total([sites[node] for node in self.outputs])
            self._plans[key] = Plan(symbol, sites, end)
        return self._plans[key]


def row_shape(node: Node) -> Shape:
    """Return a node's shape as users give it, without the batch axis."""
    return node.shape[1:] if node.shape[:1] == (1,) else node.shape
