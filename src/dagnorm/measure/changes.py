"""How far a network's neurons can move when its inputs change by 1, in ℓ∞ or in ℓ2."""

from typing import NamedTuple, Protocol

from dagnorm.arrays import Floats
from dagnorm.magnitude import Magnitude, Magnitudes


class Change(NamedTuple):
    """Bounds on the move of each of some neurons, and on the Euclidean length of all together."""

    each: Magnitudes
    length: Magnitude


class Changes(Protocol):
    inputs: int
    """The number of input entries."""

    def outputs(self) -> Change: ...

    def last_layer(self) -> tuple[Floats, Change] | None:
        """Return a matrix and the change of the neurons that it maps to the outputs' change.

        It is None unless the network ends in a linear layer.
        """

    def scores(self, X: object) -> Floats:
        """Return the outputs for a batch, in float64."""
