"""The substitutions that turn a network into its symbol, one for each question."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from dagnorm._common.errors import DagnormError, UnsupportedModelError
from dagnorm.graph.symbol import check_base_and_q

NO_SHARES = "The norm is 0, so no weight has a share of it. Check that the weights were loaded."


@dataclass(frozen=True, kw_only=True)
class ActivationRule:
    """The five numbers that decide how a continuous activation φ carries mass.

    Its path norm symbol at base ξ is ``p → (at_zero + ξ · moment) + (slope + ξ · bend) p``.
    Each is an absolute value, and an upper bound will do. Tensors give one value for each channel.
    """

    lipschitz: Any
    """The supremum of ``abs(φ′)``."""
    bend: Any
    """``∫ abs(dφ′)``: the total change of slope, kinks included."""
    moment: Any
    """``∫ abs(t) abs(dφ′(t))``."""
    slope: Any
    """The number between ``φ′(0−)`` and ``φ′(0+)`` that is nearest 0."""
    at_zero: Any
    """``φ(0)``."""


@dataclass(frozen=True)
class Rule:
    """What replaces the nonlinearities, and the power ``q`` of every factor."""

    question: Literal["norm", "lipschitz", "output"]
    base: float = 1.0
    q: float = 1.0
    largest: bool = False  # a maximum passes on the largest of its masses; good for forward sweeps

    def __post_init__(self) -> None:
        check_base_and_q(self.base, self.q)

    @property
    def constant(self) -> float:
        """The mass of the constant input. A Lipschitz bound drops the bias edges."""
        return 0.0 if self.question == "lipschitz" else 1.0

    def offset(self, activation: ActivationRule) -> Any:
        """``c0`` in an activation's symbol ``p → c0 + c1 p``."""
        if self.question == "norm":
            return abs(activation.at_zero) + self._times_base(activation.moment)
        return abs(activation.at_zero)

    def gain(self, activation: ActivationRule) -> Any:
        """``c1`` in an activation's symbol ``p → c0 + c1 p``."""
        if self.question == "norm":
            return abs(activation.slope) + self._times_base(activation.bend)
        return activation.lipschitz

    def maximum(self, gates: int) -> float:
        """The factor on the summed masses of a maximum that is ``gates`` pairwise ones deep."""
        if self.question != "norm" or not gates:
            return 1.0
        return float(self._times_base(self.maximum(gates - 1)))

    def _times_base(self, factor: Any) -> Any:
        product = self.base * factor
        if isinstance(product, float) and product == math.inf > factor:
            raise DagnormError(
                f"At base {self.base:g} the factor of one activation or maximum is too large for "
                "a float. Use a smaller base."
            )
        return product


def refuse_half_precision(dtype: Any, what: str) -> None:
    """Raise if a model computes in fewer than 32 bits. ``what`` names the bound that would fail."""
    if dtype.itemsize < 4:
        raise UnsupportedModelError(
            f"{what} would not hold for this model, which computes in "
            f"{str(dtype).removeprefix('torch.')}: rounding to so few digits can move its outputs "
            "past the bound. Run it in float32, as model.float() does, and ask for the bound of "
            "that model."
        )
