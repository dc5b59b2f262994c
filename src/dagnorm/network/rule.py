"""The substitutions that turn a network into its symbol, one for each question."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, cast

from dagnorm._common.errors import DagnormError, UnsupportedModelError
from dagnorm.graph.symbol import check_base_and_q

if TYPE_CHECKING:
    import numpy as np
    import torch

Coefficient: TypeAlias = "float | torch.Tensor"
"""One number, or a tensor with a number for each channel."""

NO_SHARES = "The norm is 0, so no weight has a share of it. Check that the weights were loaded."


@dataclass(frozen=True, kw_only=True)
class ActivationRule:
    """The five numbers that decide how a continuous activation φ carries mass.

    Its path norm symbol at base ξ is ``p → (at_zero + ξ · moment) + (slope + ξ · bend) p``.
    Each is an absolute value, and an upper bound will do. Tensors give one value for each channel.
    """

    lipschitz: Coefficient
    """The supremum of ``abs(φ′)``."""
    bend: Coefficient
    """``∫ abs(dφ′)``: the total change of slope, kinks included."""
    moment: Coefficient
    """``∫ abs(t) abs(dφ′(t))``."""
    slope: Coefficient
    """The number between ``φ′(0−)`` and ``φ′(0+)`` that is nearest 0."""
    at_zero: Coefficient
    """``φ(0)``."""


@dataclass(frozen=True)
class Rule:
    """What replaces the nonlinearities, and the power ``q`` of every factor.

    The ``question`` is the path norm at ``base``, a Lipschitz bound or a bound on the outputs.
    """

    question: Literal["norm", "lipschitz", "output"]
    base: float = 1.0
    q: float = 1.0
    largest: bool = False  # a maximum passes on its largest mass, not their sum; forward only

    def __post_init__(self) -> None:
        check_base_and_q(self.base, self.q)

    @property
    def constant_mass(self) -> float:
        """The mass of the constant input. A Lipschitz bound drops the bias edges."""
        return 0.0 if self.question == "lipschitz" else 1.0

    def activation_offset(self, activation: ActivationRule) -> Coefficient:
        """``c0`` in an activation's symbol ``p → c0 + c1 p``."""
        if self.question == "norm":
            return _absolute(activation.at_zero) + self._times_base(activation.moment)
        return _absolute(activation.at_zero)

    def activation_slope(self, activation: ActivationRule) -> Coefficient:
        """``c1`` in an activation's symbol ``p → c0 + c1 p``."""
        if self.question == "norm":
            return _absolute(activation.slope) + self._times_base(activation.bend)
        return activation.lipschitz

    def maximum_factor(self, depth: int) -> float:
        """The factor on the summed masses of a maximum that is ``depth`` pairwise ones deep."""
        factor = 1.0
        if self.question == "norm":
            for _ in range(depth):
                factor = float(self._times_base(factor))
        return factor

    def _times_base(self, factor: Coefficient) -> Coefficient:
        product = self.base * factor
        if isinstance(product, float) and product == math.inf and factor < math.inf:
            raise DagnormError(
                f"At base {self.base:g} the factor of one activation or maximum is too large for "
                "a float. Use a smaller base."
            )
        return product


def _absolute(value: Coefficient) -> Coefficient:
    return cast(Coefficient, abs(value))


def refuse_half_precision(dtype: "torch.dtype | np.dtype[Any]", what: str) -> None:
    """Raise if a model computes in fewer than 32 bits. ``what`` names the bound that would fail."""
    if dtype.itemsize < 4:
        raise UnsupportedModelError(
            f"{what} would not hold for this model, which computes in "
            f"{str(dtype).removeprefix('torch.')}: rounding to so few digits can move its outputs "
            "past the bound. Run it in float32, as model.float() does, and ask for the bound of "
            "that model."
        )
