"""What a measurement may ask of a network, at the level of neurons or of tensors."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, Protocol

from torch import Tensor

from dagnorm.magnitude import Magnitude
from dagnorm.measure.changes import Changes
from dagnorm.measure.prunable import Prunable, Spared
from dagnorm.measure.results import LayerMass, Summary
from dagnorm.network.dag import Opening
from dagnorm.network.rule import Rule

Per = Literal["input", "output"] | None


class Measurable(Protocol):
    """A `Graph` or a `Network` as it is now, with the range of its inputs."""

    opened: tuple[Opening, ...] = ()

    def refuse_opened(self, what: str) -> None:
        """Raise if the network was opened, so that ``what`` would not hold for its model."""

    def mass(self, rule: Rule, per: Per = None, *, single: bool = False) -> Any:
        """Return the mass of all paths, or `Magnitudes` by input or output. No root is taken."""

    def layers(self, rule: Rule) -> Iterator[LayerMass]:
        """Yield the layers in the order they run."""

    def heaviest(self, rule: Rule, k: int) -> Iterator[tuple[tuple[str, ...], Magnitude]]:
        """Yield the neurons and the mass of up to ``k`` paths, heaviest first."""

    def shares(self, rule: Rule, *, single: bool) -> dict[str, Tensor]:
        """Return the share of the mass that passes through each parameter's entries."""

    def changes(self, *, euclidean: bool) -> Changes:
        """Return how far the neurons move when the inputs change by 1, in ℓ2 or else in ℓ∞."""

    def summary(self) -> Summary: ...

    def prunable(self, exclude: Sequence[Spared]) -> Prunable: ...
