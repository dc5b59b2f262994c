"""What an op is. Each kind says how it computes, how it carries mass, and what its edges are."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from dagnorm.network.constants import Constant, Values, serials
from dagnorm.network.position_classes import Axis, PositionClasses, Shape
from dagnorm.network.symbol import Factor, Symbol, factor_shape
from dagnorm.network.windows import Indices, Windows

Link = tuple[int | None, Factor]
"""An operand of an entrywise op: which input it is, or None for the constant, and its factor."""


@dataclass(frozen=True, eq=False)
class Origin:
    """One call in a user's model. It may translate into several nodes."""

    path: str  # the module or ONNX node
    call: str  # the operator


@dataclass(eq=False, repr=False)
class Node:
    """One tensor of a network, for a single row of input. Its shape keeps the batch axis of 1."""

    op: Op
    inputs: tuple[Node, ...]
    shape: Shape
    origin: Origin | None = None
    serial: int = field(default_factory=serials.__next__)  # sorts each node after its inputs

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def path(self) -> str:
        return self.origin.path if self.origin else ""

    @property
    def call(self) -> str:
        return self.origin.call if self.origin else ""

    @property
    def place(self) -> str:
        """Where a user can find it, for a message."""
        return f"{self.call} in {self.path or 'its own forward'}"


class Edges(NamedTuple):
    """Scalar edges into some neurons of a node. The arrays are shaped (neurons, edges of each)."""

    port: int | None  # which input they come from; None is the constant
    sources: Indices  # flat positions there; −1 marks an edge that does not exist
    factor: Factor
    entries: Indices | None = None  # flat positions in the factor, unless it is one number


class Op(ABC):
    """An operation on tensors that have one extra leading axis, for the rows of a batch."""

    copies = False  # it only moves values, so its neurons are not new ones
    nonlinear = False  # it is an activation or a maximum
    entrywise = False  # each neuron reads only its own position in each input

    @property
    def uses_constant(self) -> bool:
        """Whether it has edges from the constant input."""
        return False

    @property
    def constants(self) -> Sequence[Constant]:
        """The tensors that it reads besides its inputs."""
        return ()

    @abstractmethod
    def compute(self, node: Node, inputs: Sequence[Tensor], values: Values) -> Tensor:
        """Return the node's value."""

    @abstractmethod
    def add_to_symbol(self, node: Node, symbol: Symbol, sites: Sequence[int]) -> int:
        """Add the node's steps to the symbol, and return the site of its mass."""

    @abstractmethod
    def edges(self, node: Node, neurons: Indices) -> Iterator[Edges]:
        """Yield the scalar edges into the given flat positions."""

    def input_gain_classes(
        self, node: Node, gains: PositionClasses
    ) -> Sequence[PositionClasses] | None:
        """Given the node's classes of equal gain, return each input's, or None if none is known."""
        return None

    def lipschitz_factors(self, node: Node, values: Values) -> Sequence[Tensor | float] | None:
        """Return the most by which a change of each input is lengthened in ℓ2, if that is known.

        An entrywise op may give a tensor, with a signed factor for each entry.
        """
        return None

    def edge_count(self, node: Node) -> int:
        """Return how many edges there are, without listing them."""
        first = np.zeros(1, np.int64)
        return node.size * sum(edges.sources.shape[1] for edges in self.edges(node, first))


class Input(Op):
    """A source. Its value and its mass are given from outside."""

    def compute(self, node: Node, inputs: Sequence[Tensor], values: Values) -> Tensor:
        raise AssertionError("an input is fed, not computed")

    def add_to_symbol(self, node: Node, symbol: Symbol, sites: Sequence[int]) -> int:
        raise AssertionError("an input is a source of the symbol, not a step")

    def edges(self, node: Node, neurons: Indices) -> Iterator[Edges]:
        return iter(())


def coordinates(shape: Shape, neurons: Indices) -> list[Indices]:
    """Return each neuron's index along each axis, as columns."""
    return [column[:, None] for column in np.unravel_index(neurons, shape)] if shape else []


def flat_positions(shape: Shape, indices: Sequence[NDArray[Any]], rows: int) -> Indices:
    """Return flat positions from indices along each axis, which broadcast as the shape does.

    The result is −1 wherever any index is −1.
    """
    flat, absent = np.zeros((rows, 1), np.int64), np.zeros((rows, 1), bool)
    for size, index in zip(shape, indices[len(indices) - len(shape) :], strict=True):
        flat = flat * size + (index if size > 1 else np.zeros_like(index))
        absent = absent | (index < 0)
    return np.where(absent, -1, flat)


def entrywise_edges(node: Node, neurons: Indices, links: Sequence[Link]) -> Iterator[Edges]:
    """Yield one edge into each neuron from each port, where sources and factors broadcast."""
    at, rows = coordinates(node.shape, neurons), len(neurons)
    for port, factor in links:
        source = () if port is None else node.inputs[port].shape
        entries = flat_positions(factor_shape(factor), at, rows)
        yield Edges(port, flat_positions(source, at, rows), factor, entries)


def entrywise_gain_classes(node: Node, gains: PositionClasses) -> Sequence[PositionClasses] | None:
    """Pass classes of gain through an entrywise op, but for the axes on which its factors vary."""
    if any(source.shape != node.shape for source in node.inputs):
        return None
    axes = list(gains)
    for constant in node.op.constants:
        for i, size in enumerate(constant.shape, -len(constant.shape)):
            if size > 1:
                axes[i] = Axis.distinct(size)
    return [tuple(axes)] * len(node.inputs)


def window_indices(at: Sequence[Indices], windows: Sequence[Windows]) -> list[Indices]:
    """Return the index along each axis of every tap of the windows at some outputs."""
    if not windows:
        return []
    taps = np.indices([along.width for along in windows]).reshape(len(windows), -1)
    return [along.table[index, tap] for along, index, tap in zip(windows, at, taps, strict=True)]
