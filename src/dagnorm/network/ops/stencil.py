"""Fixed linear maps along one axis: slices, padding, sums, average pooling and resampling."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dagnorm.network.constants import Values
from dagnorm.network.ops.base import Edges, Node, Op, coordinates, flat_positions
from dagnorm.network.position_classes import PositionClasses, read_back
from dagnorm.network.symbol import Symbol
from dagnorm.network.windows import Indices, Windows


@dataclass(eq=False)
class Stencil(Op):
    """Along ``axis``, the sum of each window, times ``weights`` of shape (outputs, taps or 1)."""

    axis: int
    taps: Windows
    weights: NDArray[np.float64]

    def __post_init__(self) -> None:
        self.unweighted = bool((self.weights == 1).all())
        self.copies = self.unweighted and self.taps.width == 1

    def compute(self, node: Node, inputs: Sequence[Tensor], values: Values) -> Tensor:
        axis = self.axis + 1
        x = self.taps.unfold(inputs[0], axis, 0)
        if self.copies:
            return x[..., 0]
        weights = torch.tensor(self.weights).to(x)
        weights = weights.view(len(weights), *[1] * (x.ndim - axis - 2), -1)
        if weights.shape[-1] == 1:  # all taps of a window have one weight
            return x.sum(-1) * weights[..., 0]
        return (x * weights).sum(-1)

    def add_to_symbol(self, node: Node, symbol: Symbol, sites: Sequence[int]) -> int:
        weights = None if self.unweighted else self.weights
        return symbol.stencil(sites[0], self.axis, self.taps, weights)

    def input_gain_classes(
        self, node: Node, gains: PositionClasses
    ) -> Sequence[PositionClasses] | None:
        if (self.weights != self.weights.flat[0]).any():
            return None
        along = read_back(gains[self.axis], self.taps, node.inputs[0].shape[self.axis], alike=True)
        return [(*gains[: self.axis], along, *gains[self.axis + 1 :])]

    def lipschitz_factors(self, node: Node, values: Values) -> Sequence[Tensor | float]:
        # Schur's test: the root of the largest row sum times the largest column sum.
        weights = np.abs(self.weights)
        if weights.shape[1] == 1:
            rows = weights[:, 0] * self.taps.real_taps()
        else:
            rows = (weights * (self.taps.table >= 0)).sum(axis=1)
        rounding = 1 + self.taps.table.size * math.ulp(1.0)
        return [(float(rows.max()) * self.taps.most_read(weights)) ** 0.5 * rounding]

    def edges(self, node: Node, neurons: Indices) -> Iterator[Edges]:
        at, columns = coordinates(node.shape, neurons), self.weights.shape[1]
        entries = at[self.axis] * columns + np.arange(self.taps.width) % columns
        at[self.axis] = self.taps.table[at[self.axis][:, 0]]
        sources = flat_positions(node.inputs[0].shape, at, len(neurons))
        yield Edges(0, sources, torch.tensor(self.weights), entries)

    def edge_count(self, node: Node) -> int:
        return node.size // self.taps.outputs * int(self.taps.real_taps().sum())
