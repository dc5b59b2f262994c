"""One description of the four architectures, as linear layers between groups of neurons."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dagnorm.architectures import Architecture, FullyConnected, ShortcutNetwork, TwoLayer
from dagnorm.architectures.base import size, sizes

ARCHITECTURES = ("two_layer", "fully_connected", "resnet", "densenet")
STATEFUL = ("resnet", "densenet")
INPUT, STATE, OUTPUT = "input", "state", "output"

# Assumption 2 asks for a state with an entry for each input and the constant, and one more. That
# costs d² weights, and only Theorem 3 needs it.
_LARGEST_STATE = 64


class Layer(NamedTuple):
    """Reads the first ``fan_in`` neurons of ``source``, and adds to ``rows`` of ``target``."""

    name: str
    source: str
    fan_in: int
    target: str
    rows: slice
    relu: bool = False

    @property
    def fan_out(self) -> int:
        return self.rows.stop - self.rows.start


@dataclass(frozen=True)
class NetworkSpec:
    """An architecture with its sizes: the ReLUs of each layer, and each state if it has any."""

    architecture: str
    d: int
    widths: tuple[int, ...]
    states: tuple[int, ...] = ()

    @classmethod
    def plan(
        cls, architecture: str, d: int, width: int, depth: int, *, full_state: bool = False
    ) -> NetworkSpec:
        """Share ``width`` ReLUs among the blocks of a shortcut network, or give each layer them."""
        if architecture == "two_layer":
            return cls(architecture, d, (width,))
        if architecture == "fully_connected":
            return cls(architecture, d, (width,) * depth)
        state = d + 2 if full_state else min(max(d + 2, 16), _LARGEST_STATE)
        if architecture == "resnet":
            return cls(architecture, d, (-(-width // depth),) * depth, (state,) * (depth + 1))
        m, growth = -(-2 * width // (depth * (depth + 1))), 8
        widths = tuple(m * level for level in range(1, depth + 1))
        return cls(architecture, d, widths, tuple(state + growth * i for i in range(depth + 1)))

    @cached_property
    def layers(self) -> list[Layer]:
        """The layers in the order in which they run, named as in the module."""
        one = slice(0, 1)
        if not self.states:
            layers, source, fan_in = [], INPUT, self.d
            flat = self.architecture == "two_layer"
            for i, width in enumerate(self.widths):
                name = "W" if flat else f"W.{i}"
                layers.append(Layer(name, source, fan_in, name, slice(0, width), relu=True))
                source, fan_in = name, width
            return [*layers, Layer("a" if flat else "u", source, fan_in, OUTPUT, one)]
        layers = [Layer("V", INPUT, self.d, STATE, slice(0, self.states[0]))]
        for i, (before, after) in enumerate(pairwise(self.states)):
            name, width = f"W.{i}", self.widths[i]
            written = slice(before if self.architecture == "densenet" else 0, after)
            layers.append(Layer(name, STATE, before, name, slice(0, width), relu=True))
            layers.append(Layer(f"U.{i}", name, width, STATE, written))
        return [*layers, Layer("u", STATE, self.states[-1], OUTPUT, one)]

    @cached_property
    def groups(self) -> dict[str, int]:
        """The number of neurons in each group."""
        return {INPUT: self.d} | {layer.target: layer.rows.stop for layer in self.layers}

    @cached_property
    def shapes(self) -> list[tuple[int, int]]:
        """The shape of each layer's weight and then of its bias, layer by layer."""
        return [(layer.fan_out, n) for layer in self.layers for n in (layer.fan_in, 1)]

    @property
    def size(self) -> int:
        return sum(rows * columns for rows, columns in self.shapes)

    def module(self, weights: Tensor) -> Architecture:
        """Return the float64 module with these weights, given flat in the order of ``shapes``."""
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            module = self._untrained().double()
        pieces = iter(weights.split([rows * columns for rows, columns in self.shapes]))
        with torch.no_grad():
            for layer in self.layers:
                linear = module.get_submodule(layer.name)
                assert isinstance(linear, nn.Linear)
                linear.weight.zero_()[-layer.fan_out :] = next(pieces).view(layer.fan_out, -1)
                linear.bias.zero_()[-layer.fan_out :] = next(pieces)
        return module.eval()

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> NetworkSpec:
        architecture, widths = document["architecture"], sizes("widths", document["widths"])
        states = sizes("states", document["states"]) if architecture in STATEFUL else ()
        steps = {after - before for before, after in pairwise(states)}
        consistent = {
            "two_layer": len(widths) == 1,
            "fully_connected": True,
            "resnet": len(states) == len(widths) + 1 and steps == {0},
            "densenet": len(states) == len(widths) + 1 and all(step > 0 for step in steps),
        }
        if not consistent[architecture]:
            raise ValueError(f"these are not the sizes of a {architecture}")
        return cls(architecture, size("d", document["d"]), widths, states)

    def _untrained(self) -> Architecture:
        if self.states:
            return ShortcutNetwork(self.d, self.states, self.widths)
        if self.architecture == "two_layer":
            return TwoLayer(self.d, *self.widths)
        return FullyConnected(self.d, self.widths)
