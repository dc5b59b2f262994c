"""What the optimiser needs to know about a loss."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod

import numpy as np
from numpy.typing import NDArray

from dagnorm._common.arrays import Floats

Float32s = NDArray[np.float32]
NO_LIMITS = -math.inf, math.inf


class Loss(ABC):
    """Compares a network's outputs with targets. Both are shaped (rows, outputs)."""

    @property
    def parameter(self) -> float:
        """The number that `gradient` is given, such as a Tweedie power or a quantile."""
        return 0.0

    @staticmethod
    @abstractmethod
    def gradient(outputs: Float32s, targets: Float32s, parameter: float) -> None:
        """Overwrite the outputs with the derivative of each row's loss.

        Numba compiles this, so it is static and is written as loops.
        """

    @abstractmethod
    def losses(self, outputs: Floats, targets: Floats) -> Floats:
        """Return each row's loss, which is 0 for a perfect output."""

    @abstractmethod
    def constant(self, targets: Floats, weights: Floats) -> Floats:
        """Return the constant outputs with the least weighted loss."""

    def output_scale(self, targets: Floats, weights: Floats) -> float:
        """Return how far a typical output lies from that constant."""
        return 1.0


def standard_deviation(targets: Floats, weights: Floats) -> float:
    """Return the weighted standard deviation, pooled over the outputs."""
    squares = (targets - np.average(targets, 0, weights)) ** 2
    return float(np.sqrt(np.average(squares, 0, weights).mean()))
