"""Ops that only move values: reshaping, permuting axes and concatenating."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dagnorm.network.constants import Constant, Values
from dagnorm.network.ops.base import Edges, Node, Op, coordinates, flat_positions
from dagnorm.network.position_classes import Axis, PositionClasses, reshape_classes
from dagnorm.network.symbol import Symbol
from dagnorm.network.windows import Indices


class _Move(Op):
    """Each entry of each input appears once in the result."""

    copies = True

    def lipschitz_factors(self, node: Node, values: Values) -> Sequence[Tensor | float]:
        return [1.0] * len(node.inputs)


class Reshape(_Move):
    """The same entries in the same order, in the node's shape."""

    def compute(self, node: Node, inputs: Sequence[Tensor], values: Values) -> Tensor:
        return inputs[0].reshape(len(inputs[0]), *node.shape)

    def add_to_symbol(self, node: Node, symbol: Symbol, sites: Sequence[int]) -> int:
        return symbol.reshape(sites[0], node.shape)

    def input_gain_classes(
        self, node: Node, gains: PositionClasses
    ) -> Sequence[PositionClasses] | None:
        return [reshape_classes(gains, node.inputs[0].shape)[1]]

    def edges(self, node: Node, neurons: Indices) -> Iterator[Edges]:
        yield Edges(0, neurons[:, None], 1.0)


@dataclass(frozen=True, eq=False)
class InfiniteFill(Reshape):
    """Entries that are set to −∞ so that a maximum ignores them, as in "same" max pooling.

    A maximum never picks them, so they are no edges, and to the symbol this op is a plain copy.
    """

    mask: Constant
    fill: float

    @property
    def constants(self) -> Sequence[Constant]:
        return [self.mask]

    def compute(self, node: Node, inputs: Sequence[Tensor], values: Values) -> Tensor:
        return inputs[0].masked_fill(values[self.mask].to(inputs[0].device), self.fill)


@dataclass(frozen=True, eq=False)
class Permute(_Move):
    """The input with its axes in the given order."""

    order: tuple[int, ...]

    def compute(self, node: Node, inputs: Sequence[Tensor], values: Values) -> Tensor:
        return inputs[0].permute(0, *(axis + 1 for axis in self.order))

    def add_to_symbol(self, node: Node, symbol: Symbol, sites: Sequence[int]) -> int:
        return symbol.permute(sites[0], self.order)

    def input_gain_classes(
        self, node: Node, gains: PositionClasses
    ) -> Sequence[PositionClasses] | None:
        return [tuple(gains[axis] for axis in np.argsort(self.order))]

    def edges(self, node: Node, neurons: Indices) -> Iterator[Edges]:
        at = coordinates(node.shape, neurons)
        before = [at[axis] for axis in np.argsort(self.order)]
        yield Edges(0, flat_positions(node.inputs[0].shape, before, len(neurons)), 1.0)


@dataclass(frozen=True, eq=False)
class Concatenate(_Move):
    """The inputs joined along an axis."""

    axis: int

    def compute(self, node: Node, inputs: Sequence[Tensor], values: Values) -> Tensor:
        rows = max(map(len, inputs))  # a constant part has only one row
        return torch.cat([x.expand(rows, *x.shape[1:]) for x in inputs], self.axis + 1)

    def add_to_symbol(self, node: Node, symbol: Symbol, sites: Sequence[int]) -> int:
        return symbol.concatenate(sites, self.axis)

    def input_gain_classes(
        self, node: Node, gains: PositionClasses
    ) -> Sequence[PositionClasses] | None:
        before, joined, after = gains[: self.axis], gains[self.axis], gains[self.axis + 1 :]
        along = Axis.uniform if joined.count == 1 else Axis.distinct
        return [(*before, along(part.shape[self.axis]), *after) for part in node.inputs]

    def edges(self, node: Node, neurons: Indices) -> Iterator[Edges]:
        at = coordinates(node.shape, neurons)
        along = at[self.axis]
        for port, part in enumerate(node.inputs):
            at[self.axis] = np.where(along < part.shape[self.axis], along, -1)
            yield Edges(port, flat_positions(part.shape, at, len(neurons)), 1.0)
            along = along - part.shape[self.axis]
