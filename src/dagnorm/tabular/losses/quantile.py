"""The pinball loss, which is least at a quantile."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dagnorm._common.arrays import Floats
from dagnorm.tabular.losses.base import NO_LIMITS, Float32s, Loss


@dataclass(frozen=True)
class Pinball(Loss):
    """An output costs ``quantile`` per unit that it is too low, and ``1 - quantile`` if too high.

    ``output_limits`` are as for `SquaredError`.
    """

    quantile: float
    output_limits: tuple[float, float] = NO_LIMITS

    @property
    def parameter(self) -> float:
        return self.quantile

    @staticmethod
    def gradient(outputs: Float32s, targets: Float32s, parameter: float) -> None:
        for i in range(outputs.shape[0]):
            outputs[i, 0] = (outputs[i, 0] > targets[i, 0]) - parameter

    def losses(self, outputs: Floats, targets: Floats) -> Floats:
        errors = outputs[:, 0].clip(*self.output_limits) - targets[:, 0]
        return errors * ((errors > 0) - self.quantile)

    def constant(self, targets: Floats, weights: Floats) -> Floats:
        value = np.quantile(targets[:, 0], self.quantile, weights=weights, method="inverted_cdf")
        return np.array([value])

    def output_scale(self, targets: Floats, weights: Floats) -> float:
        """Take the mean distance, which a long tail inflates less than the standard deviation."""
        distances = np.abs(targets - self.constant(targets, weights))[:, 0]
        return float(np.average(distances, weights=weights))
