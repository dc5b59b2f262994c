"""Activations and maxima."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dagnorm.network.constants import Constant, Values
from dagnorm.network.devices import in_float64
from dagnorm.network.ops.base import (
    Edges,
    Link,
    Node,
    Op,
    coordinates,
    entrywise_edges,
    entrywise_gain_classes,
    flat_positions,
    window_indices,
)
from dagnorm.network.position_classes import PositionClasses, read_back
from dagnorm.network.rule import ActivationRule, Coefficient, Rule
from dagnorm.network.symbol import NonlinearFactor, Symbol, factor_value
from dagnorm.network.windows import Indices, Windows

RELU = ActivationRule(lipschitz=1.0, bend=1.0, moment=0.0, slope=0.0, at_zero=0.0)
_FEW_TAPS = 16  # up to here a pass for each tap is faster than one reduction


@dataclass(frozen=True, eq=False)
class Activation(Op):
    """``function(x, *arguments)`` entry by entry, whose symbol comes from ``rule(*arguments)``."""

    function: Callable[..., Tensor]
    rule: Callable[..., ActivationRule]
    arguments: tuple[Any, ...] = ()
    has_offset: bool = False  # its symbol ``p → c0 + c1 p`` may have c0 above 0
    is_relu: bool = False
    name: str = ""  # of the registered op; a user's module has none
    takes_exp: bool = False  # the model computes it from exp(x), which can overflow

    nonlinear = entrywise = True

    @property
    def uses_constant(self) -> bool:
        return self.has_offset

    @property
    def constants(self) -> Sequence[Constant]:
        return [argument for argument in self.arguments if isinstance(argument, Constant)]

    @cached_property
    def _links(self) -> list[Link]:
        """The slope of its symbol on the input, and any offset on the constant."""
        links: list[Link] = [(0, self._factor(Rule.activation_slope))]
        if self.has_offset:
            links.append((None, self._factor(Rule.activation_offset)))
        return links

    def _factor(self, part: Callable[[Rule, ActivationRule], Coefficient]) -> NonlinearFactor:
        shape = np.broadcast_shapes(*(constant.shape for constant in self.constants))

        def value(rule: Rule, values: Values) -> Tensor | float:
            factor = part(rule, self.rule(*self._argument_values(values, in_float64)))
            if not shape and not isinstance(factor, Tensor):
                return float(factor)
            return in_float64(factor).expand(shape)

        return NonlinearFactor(value, shape)

    def _argument_values(self, values: Values, cast: Callable[[Tensor], Tensor]) -> list[Any]:
        return [cast(values[a]) if isinstance(a, Constant) else a for a in self.arguments]

    def compute(self, node: Node, inputs: Sequence[Tensor], values: Values) -> Tensor:
        return self.function(inputs[0], *self._argument_values(values, lambda t: t.to(inputs[0])))

    def add_to_symbol(self, node: Node, symbol: Symbol, sites: Sequence[int]) -> int:
        links = [
            (Symbol.CONSTANT if port is None else sites[0], factor) for port, factor in self._links
        ]
        return symbol.combine(node.shape, links)

    def input_gain_classes(
        self, node: Node, gains: PositionClasses
    ) -> Sequence[PositionClasses] | None:
        return entrywise_gain_classes(node, gains)

    def lipschitz_factors(self, node: Node, values: Values) -> Sequence[Tensor | float]:
        _, factor = self._links[0]
        slope = in_float64(factor_value(factor, Rule("lipschitz"), values))
        copies = node.size // node.inputs[0].size  # above 1 if the input is broadcast
        return [slope * copies**0.5]

    def edges(self, node: Node, neurons: Indices) -> Iterator[Edges]:
        return entrywise_edges(node, neurons, self._links)


@dataclass(frozen=True, eq=False)
class Maximum(Op):
    """The largest value, or the smallest, of a window. ``taps`` has windows for some axes.

    A maximum of k values is a tree of ⌈log2 k⌉ pairwise ones, each of which costs what a ReLU
    does. k is the nominal size of the window, padding included.
    """

    taps: dict[int, Windows]
    smallest: bool = False

    nonlinear = True

    @cached_property
    def _factor(self) -> NonlinearFactor:
        size = math.prod(windows.width for windows in self.taps.values())
        depth = (size - 1).bit_length()  # ⌈log2 size⌉
        return NonlinearFactor(
            lambda rule, values: rule.maximum_factor(depth), depth=depth, activation=False
        )

    def compute(self, node: Node, inputs: Sequence[Tensor], values: Values) -> Tensor:
        x, pick = inputs[0], torch.minimum if self.smallest else torch.maximum
        for axis, windows in self.taps.items():
            x = windows.unfold(x, axis + 1, math.inf if self.smallest else -math.inf)
            if windows.width <= _FEW_TAPS:
                x = reduce(pick, x.unbind(-1))
            else:
                x = x.amin(-1) if self.smallest else x.amax(-1)
        return x

    def add_to_symbol(self, node: Node, symbol: Symbol, sites: Sequence[int]) -> int:
        site = sites[0]
        for axis, windows in self.taps.items():
            site = symbol.stencil(site, axis, windows, maximum=True)
        return symbol.combine(node.shape, [(site, self._factor)])

    def input_gain_classes(
        self, node: Node, gains: PositionClasses
    ) -> Sequence[PositionClasses] | None:
        axes = list(gains)
        for axis, windows in self.taps.items():
            axes[axis] = read_back(axes[axis], windows, node.inputs[0].shape[axis], alike=True)
        return [tuple(axes)]

    def lipschitz_factors(self, node: Node, values: Values) -> Sequence[Tensor | float]:
        # One input can move as many outputs as there are windows that hold it.
        overlap = math.prod(windows.most_read(np.ones(())) for windows in self.taps.values())
        return [overlap**0.5]

    def edges(self, node: Node, neurons: Indices) -> Iterator[Edges]:
        at = coordinates(node.shape, neurons)
        read = window_indices([at[axis] for axis in self.taps], list(self.taps.values()))
        for axis, index in zip(self.taps, read, strict=True):
            at[axis] = index
        yield Edges(0, flat_positions(node.inputs[0].shape, at, len(neurons)), self._factor)
