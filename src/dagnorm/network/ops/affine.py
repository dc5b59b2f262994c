"""Entrywise sums: addition, scaling, bias edges and frozen batch norm."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dagnorm.network.constants import Constant, Values
from dagnorm.network.devices import in_float64
from dagnorm.network.ops.base import Edges, Node, Op, entrywise_edges, entrywise_gain_classes
from dagnorm.network.position_classes import PositionClasses
from dagnorm.network.symbol import Symbol
from dagnorm.network.windows import Indices


@dataclass(frozen=True, eq=False)
class Affine(Op):
    """``Σ scales[i] · inputs[i] + shift``. Inputs have the node's rank; everything broadcasts."""

    scales: tuple[float | Constant, ...]
    shift: float | Constant | None = None

    entrywise = True

    @property
    def uses_constant(self) -> bool:
        return self.shift is not None

    @property
    def constants(self) -> Sequence[Constant]:
        return [factor for _, factor in self._links if isinstance(factor, Constant)]

    @property
    def _links(self) -> list[tuple[int | None, float | Constant]]:
        bias = [] if self.shift is None else [(None, self.shift)]
        return [*enumerate(self.scales), *bias]

    def compute(self, node: Node, inputs: Sequence[Tensor], values: Values) -> Tensor:
        def value(factor: float | Constant) -> Tensor:
            if isinstance(factor, Constant):
                tensor = values[factor]
            else:
                tensor = torch.tensor(factor, dtype=torch.double)
            return tensor.to(inputs[0]) if inputs else tensor

        total = None if self.shift is None else value(self.shift)
        for x, scale in zip(inputs, self.scales, strict=True):
            if total is None:
                total = x if scale == 1 else x * value(scale)
            else:
                total = x + total if scale == 1 else _add_in_place(x * value(scale), total)
        if total is None:
            total = torch.zeros(())
        rows = max(map(len, inputs), default=1)
        return total.expand(rows, *node.shape)

    def add_to_symbol(self, node: Node, symbol: Symbol, sites: Sequence[int]) -> int:
        links = [
            (Symbol.CONSTANT if port is None else sites[port], factor)
            for port, factor in self._links
        ]
        return symbol.combine(node.shape, links or [(Symbol.CONSTANT, 0.0)])

    def input_gain_classes(
        self, node: Node, gains: PositionClasses
    ) -> Sequence[PositionClasses] | None:
        return entrywise_gain_classes(node, gains)

    def lipschitz_factors(self, node: Node, values: Values) -> Sequence[Tensor | float]:
        scales = [values[s] if isinstance(s, Constant) else s for s in self.scales]
        # Broadcasting an input n times multiplies its length by √n.
        copies = [node.size // source.size for source in node.inputs]
        return [
            s if n == 1 else in_float64(s) * n**0.5 for s, n in zip(scales, copies, strict=True)
        ]

    def edges(self, node: Node, neurons: Indices) -> Iterator[Edges]:
        return entrywise_edges(node, neurons, self._links)


def _add_in_place(fresh: Tensor, other: Tensor) -> Tensor:
    """Add in place where the result fits, since a new feature map costs more than the sum."""
    pairs = zip(reversed(fresh.shape), reversed(other.shape), strict=False)
    return fresh.add_(other) if all(ours >= theirs for ours, theirs in pairs) else fresh + other
