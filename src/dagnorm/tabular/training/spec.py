"""The shape of a network that is trained or loaded, as layers over one vector of neurons."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

from dagnorm.bounds.arguments import count

ARCHITECTURES = ("two_layer", "fully_connected", "resnet", "densenet")
SHORTCUTS = ("resnet", "densenet")


class Layer(NamedTuple):
    """Computes the ``neurons`` from those that it ``reads``. The inputs are the first neurons."""

    name: str
    reads: slice
    neurons: slice
    relu: bool

    @property
    def shape(self) -> tuple[int, int]:
        return self.neurons.stop - self.neurons.start, self.reads.stop - self.reads.start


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
        first = -(-2 * width // (depth * (depth + 1)))
        widths = {
            "two_layer": (width,),
            "fully_connected": (width,) * depth,
            "resnet": (-(-width // depth),) * depth,
            "densenet": tuple(first * level for level in range(1, depth + 1)),
        }
        return cls(architecture, d, widths[architecture], outputs)

    @property
    def has_shortcuts(self) -> bool:
        return self.architecture in SHORTCUTS

    @cached_property
    def layers(self) -> list[Layer]:
        """The layers in the order in which they run, named as in the PyTorch module."""
        flat = self.architecture == "two_layer"
        sizes = [("V", self.states[0])] if self.states else []
        for i, width in enumerate(self.widths):
            sizes.append(("W" if flat else f"W.{i}", width))
            sizes += [(f"U.{i}", self.states[i + 1])] if self.states else []
        layers: list[Layer] = []
        last = slice(0, self.d)
        for name, size in [*sizes, ("a" if flat else "u", self.outputs)]:
            start = 0 if self.has_shortcuts and not self.states else last.start
            reads = slice(layers[-1].reads.start if name[0] == "U" else start, last.stop)
            last = slice(last.stop, last.stop + size)
            layers.append(Layer(name, reads, last, relu=name[0] == "W"))
        return layers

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
