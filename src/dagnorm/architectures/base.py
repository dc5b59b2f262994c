"""The base class of the architectures, and the checks on their sizes."""

from __future__ import annotations

from collections.abc import Iterable
from numbers import Integral
from typing import TYPE_CHECKING

from torch import nn

from dagnorm._common.errors import DagnormError

if TYPE_CHECKING:
    from dagnorm.graph import Graph


class Architecture(nn.Module):
    """A ReLU network from ``(rows, d)`` to ``(rows, outputs)``.

    With one output and ``bias=False`` it is exactly the paper's. With ``bias=True`` every
    trainable map has a bias, which is an edge from one constant input.
    """

    outputs = 1  # for a pickled module that predates the argument

    def __init__(self, d: int, bias: bool, outputs: int) -> None:
        super().__init__()
        self.d, self.outputs = check_size("d", d), check_size("outputs", outputs)
        self.has_bias = bool(bias)
        self.widths: tuple[int, ...] = ()  # the ReLUs of each layer or block

    @property
    def input_shape(self) -> tuple[int]:
        """The shape of one input row. With it, measuring needs no example input."""
        return (self.d,)

    @property
    def dimension(self) -> int:
        """The ``d`` of the theorems: the inputs, and the constant if there is a bias."""
        return self.d + self.has_bias

    def to_graph(self) -> Graph:
        """Return the same function as a `Graph`, in the node order of Examples 3 and 4.

        The inputs come first, then the constant, then each layer's pre-activations, its
        activations and its state, and last the output. Skip copies are fixed edges.
        """
        from dagnorm.architectures.neurons import neuron_graph
        from dagnorm.frontends import capture  # imported late, since it loads Numba

        return neuron_graph(capture(self, check=False))


def check_size(name: str, value: int) -> int:
    """Return a layer size or count, which must be a positive integer."""
    if isinstance(value, bool) or not isinstance(value, Integral) or value < 1:
        raise DagnormError(f"{name} must be a whole number, at least 1, not {value!r}.")
    return int(value)


def check_sizes(name: str, values: Iterable[int]) -> tuple[int, ...]:
    """Return one size for each layer."""
    checked = (
        [check_size(f"Each of {name}", v) for v in values] if isinstance(values, Iterable) else []
    )
    if not checked:
        raise DagnormError(f"{name} must list one size a layer, such as [64, 64], not {values!r}.")
    return tuple(checked)
