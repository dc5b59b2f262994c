"""The shape of a network that is trained or loaded, as layers over one vector of neurons."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

from dagnorm.bounds.arguments import count

ARCHITECTURES = ("two_layer", "fully_connected", "resnet", "densenet")
SHORTCUTS = ("resnet", "densenet")
INPUTS = -1
"""Stands for the inputs, where layers are named by their index."""


class LayerSpec(NamedTuple):
    """Computes the ``neurons`` from those that it ``reads``.

    Both are ranges in one numbering of all neurons, in which the inputs come first.
    """

    name: str
    reads: slice
    neurons: slice
    relu: bool

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of its weight matrix."""
        return self.neurons.stop - self.neurons.start, self.reads.stop - self.reads.start

    @property
    def reads_inputs(self) -> bool:
        return self.reads.start == 0


@dataclass(frozen=True)
class NetworkSpec:
    """An architecture on ``d`` inputs, with the ReLUs of each layer or block.

    A ResNet or DenseNet is held without its state: each block reads the inputs and all earlier
    ReLUs. Multiplying out the maps V and U gives this form and never raises the path norm, so
    nothing is lost, and no weights grow with d². Training always uses this form. A stored
    network may also have ``states`` of given sizes. Its layer ``U.i`` holds the shortcut beside U.
    """

    architecture: str
    d: int
    widths: tuple[int, ...]
    outputs: int = 1
    states: tuple[int, ...] = ()

    @classmethod
    def plan(cls, architecture: str, d: int, width: int, depth: int, outputs: int) -> NetworkSpec:
        """Share ``width`` ReLUs among the blocks of a shortcut network, or give each layer them."""
        # A DenseNet's blocks have 1, 2, 3, ... times the width of its first.
        first = math.ceil(width / (depth * (depth + 1) // 2))
        widths = {
            "two_layer": (width,),
            "fully_connected": (width,) * depth,
            "resnet": (math.ceil(width / depth),) * depth,
            "densenet": tuple(first * level for level in range(1, depth + 1)),
        }
        return cls(architecture, d, widths[architecture], outputs)

    @property
    def has_shortcuts(self) -> bool:
        return self.architecture in SHORTCUTS

    @cached_property
    def layers(self) -> list[LayerSpec]:
        """The layers in the order in which they run, named as in the PyTorch module."""
        is_two_layer = self.architecture == "two_layer"
        layers: list[LayerSpec] = []

        def add(name: str, size: int, *, relu: bool = False, first_read: int | None = None) -> None:
            previous = layers[-1].neurons if layers else slice(0, self.d)
            if first_read is None:
                reads_all_earlier = self.has_shortcuts and not self.states
                first_read = 0 if reads_all_earlier else previous.start
            neurons = slice(previous.stop, previous.stop + size)
            layers.append(LayerSpec(name, slice(first_read, previous.stop), neurons, relu))

        if self.states:
            add("V", self.states[0])
        for i, width in enumerate(self.widths):
            add("W" if is_two_layer else f"W.{i}", width, relu=True)
            if self.states:  # the next state reads the block's ReLUs, and the state that they read
                add(f"U.{i}", self.states[i + 1], first_read=layers[-1].reads.start)
        add("a" if is_two_layer else "u", self.outputs)
        return layers

    @cached_property
    def sources(self) -> list[dict[int, slice]]:
        """For each layer, the layers that it reads, each with its columns of the weight matrix.

        The inputs count as the layer `INPUTS`. Empty layers are left out.
        """
        spans = {INPUTS: slice(0, self.d)}
        sources = []
        for index, layer in enumerate(self.layers):
            first, stop = layer.reads.start, layer.reads.stop
            sources.append(
                {
                    source: slice(span.start - first, span.stop - first)
                    for source, span in spans.items()
                    if first <= span.start < span.stop <= stop
                }
            )
            spans[index] = layer.neurons
        return sources

    @property
    def neurons(self) -> int:
        """All of them: inputs, hidden ones and outputs."""
        return self.layers[-1].neurons.stop

    @cached_property
    def shapes(self) -> list[tuple[int, ...]]:
        """The shape of each layer's weight and then of its bias, layer by layer."""
        return [shape for layer in self.layers for shape in (layer.shape, layer.shape[:1])]

    @property
    def size(self) -> int:
        """The number of weights and biases."""
        return sum(layer.shape[0] * (layer.shape[1] + 1) for layer in self.layers)

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> NetworkSpec:
        architecture = document["architecture"]
        widths = tuple(count(width, "a width", least=0) for width in document["widths"])
        states = tuple(count(state, "a state") for state in document["states"])
        growth = {after - before for before, after in pairwise(states)}
        paired = len(states) == len(widths) + 1
        consistent = {
            "two_layer": len(widths) == 1 and not states,
            "fully_connected": not states,
            "resnet": not states or (paired and growth == {0}),
            "densenet": not states or (paired and min(growth) > 0),
        }
        if not (widths and consistent[architecture]):
            raise ValueError(f"these are not the sizes of a {architecture}")
        d, outputs = count(document["d"], "d"), count(document["outputs"], "outputs")
        return cls(architecture, d, widths, outputs, states)
