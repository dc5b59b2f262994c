"""Products with a weight tensor: linear layers and convolutions."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dagnorm.network.constants import Constant, Values
from dagnorm.network.ops.base import Edges, Node, Op, coordinates, flat_positions, window_indices
from dagnorm.network.position_classes import Axis, PositionClasses, Shape, read_back
from dagnorm.network.symbol import Symbol
from dagnorm.network.windows import Indices, Windows


@dataclass(frozen=True, eq=False)
class Linear(Op):
    """``x @ weight.T`` over the last axis."""

    weight: Constant

    @property
    def constants(self) -> Sequence[Constant]:
        return [self.weight]

    def compute(self, node: Node, inputs: Sequence[Tensor], values: Values) -> Tensor:
        return torch.nn.functional.linear(inputs[0], values[self.weight].to(inputs[0]))

    def add_to_symbol(self, node: Node, symbol: Symbol, sites: Sequence[int]) -> int:
        gains = symbol.gain_classes.get(node)
        return symbol.contract(
            sites[0], len(node.shape) - 1, self.weight, groups=1, windows=(), gains=gains
        )

    def input_gain_classes(
        self, node: Node, gains: PositionClasses
    ) -> Sequence[PositionClasses] | None:
        return [(*gains[:-1], Axis.distinct(self.weight.shape[1]))]

    def edges(self, node: Node, neurons: Indices) -> Iterator[Edges]:
        outputs, width = self.weight.shape
        rows, units = np.divmod(neurons[:, None], outputs)
        along = np.arange(width)
        yield Edges(0, rows * width + along, self.weight, units * width + along)


@dataclass(frozen=True, eq=False)
class Convolution(Op):
    """A convolution of (images, channels, *space), or its transpose.

    ``weight`` is (outputs, inputs of a group, *kernel) in both cases, and ``taps`` says for each
    spatial axis which input position each output reads with each entry of the kernel.
    """

    weight: Constant
    taps: tuple[Windows, ...]
    stride: Shape
    padding: Shape
    dilation: Shape
    groups: int
    output_padding: Shape | None = None  # given for a transposed convolution

    @property
    def constants(self) -> Sequence[Constant]:
        return [self.weight]

    def compute(self, node: Node, inputs: Sequence[Tensor], values: Values) -> Tensor:
        x, weight = inputs[0], values[self.weight].to(inputs[0])
        transposed = self.output_padding is not None
        y = torch.convolution(
            x.flatten(0, 1),
            swap_channels(weight, self.groups) if transposed else weight,
            None,
            self.stride,
            self.padding,
            self.dilation,
            transposed,
            self.output_padding or (0,) * len(self.stride),
            self.groups,
        )
        return y.unflatten(0, x.shape[:2])

    def add_to_symbol(self, node: Node, symbol: Symbol, sites: Sequence[int]) -> int:
        gains = symbol.gain_classes.get(node)
        return symbol.contract(sites[0], 1, self.weight, self.groups, self.taps, gains)

    def input_gain_classes(
        self, node: Node, gains: PositionClasses
    ) -> Sequence[PositionClasses] | None:
        _, channels, *space = node.inputs[0].shape
        return [(gains[0], Axis.distinct(channels), *map(read_back, gains[2:], self.taps, space))]

    def edges(self, node: Node, neurons: Indices) -> Iterator[Edges]:
        outputs, width, *kernel = self.weight.shape
        image, unit, *space = coordinates(node.shape, neurons)
        channels = unit // (outputs // self.groups) * width + np.arange(width)
        at = [image, channels.repeat(math.prod(kernel), axis=1)]
        at += [np.tile(index, width) for index in window_indices(space, self.taps)]
        sources = flat_positions(node.inputs[0].shape, at, len(neurons))
        fan_in = sources.shape[1]
        yield Edges(0, sources, self.weight, unit * fan_in + np.arange(fan_in))

    def edge_count(self, node: Node) -> int:
        inside = math.prod(int(windows.real_taps().sum()) for windows in self.taps)
        return node.shape[0] * math.prod(self.weight.shape[:2]) * inside


def swap_channels(weight: Tensor, groups: int) -> Tensor:
    """Exchange the input and output channels of a kernel, within each group."""
    return weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
