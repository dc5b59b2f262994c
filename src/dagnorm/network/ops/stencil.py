"""Fixed linear maps along one axis: slices, padding, sums, average pooling and resampling."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dagnorm.network.constants import Values
from dagnorm.network.ops.base import Edges, Node, Op, coordinates, flat_positions
from dagnorm.network.position_classes import Indices
from dagnorm.network.symbol import Symbol


@dataclass(eq=False)
class Stencil(Op):
    """``y[o] = Σ_k weights[o, k] · x[taps[o, k]]`` along ``axis``. A tap of −1 reads zero."""

    axis: int
    taps: Indices
    weights: NDArray[np.float64]

    def __post_init__(self) -> None:
        self.copies = self.taps.shape[1] == 1 and bool((self.weights == 1).all())

    def compute(self, node: Node, inputs: Sequence[Tensor], values: Values) -> Tensor:
        x, axis = inputs[0], self.axis + 1
        if (self.taps < 0).any():
            x = torch.cat([x, torch.zeros_like(x.narrow(axis, 0, 1))], axis)
        index = torch.as_tensor(self.taps.ravel() % x.shape[axis], device=x.device)
        read = x.index_select(axis, index)
        if self.copies:
            return read
        weights = torch.tensor(self.weights).view(*self.taps.shape, *[1] * (x.ndim - axis - 1))
        return (read.unflatten(axis, self.taps.shape) * weights.to(x)).sum(axis + 1)

    def carry(self, node: Node, symbol: Symbol, sites: Sequence[int]) -> int:
        return symbol.stencil(sites[0], self.axis, self.taps, self.weights)

    def stretches(self, node: Node, values: Values) -> Sequence[Tensor | float]:
        weights = np.abs(self.weights) * (self.taps >= 0)
        columns = np.bincount(self.taps.ravel() + 1, weights.ravel())
        rounding = 1 + self.taps.size * 2.0**-52
        return [float(weights.sum(axis=1).max() * columns.max()) ** 0.5 * rounding]

    def edges(self, node: Node, neurons: Indices) -> Iterator[Edges]:
        at, width = coordinates(node.shape, neurons), self.taps.shape[1]
        entries = at[self.axis] * width + np.arange(width)
        at[self.axis] = self.taps.ravel()[entries]
        sources = flat_positions(node.inputs[0].shape, at, len(neurons))
        yield Edges(0, sources, torch.tensor(self.weights), entries)

    def edge_count(self, node: Node) -> int:
        return node.size // len(self.taps) * int((self.taps >= 0).sum())
