"""The squared error, which is least at the mean."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dagnorm._common.arrays import Floats
from dagnorm.tabular.losses.base import NO_LIMITS, Float32s, Loss, standard_deviation


@dataclass(frozen=True)
class SquaredError(Loss):
    """Half the squared error: the paper's loss.

    Attributes:
        output_limits: `losses` clips the outputs to these, as predictions are clipped. `gradient`
            does not, so that an output beyond a limit is still pulled towards its target.
    """

    output_limits: tuple[float, float] = NO_LIMITS

    @staticmethod
    def gradient(outputs: Float32s, targets: Float32s, parameter: float) -> None:
        for i in range(outputs.shape[0]):
            for k in range(outputs.shape[1]):
                outputs[i, k] -= targets[i, k]

    def losses(self, outputs: Floats, targets: Floats) -> Floats:
        return ((outputs.clip(*self.output_limits) - targets) ** 2).sum(axis=1) / 2

    def constant(self, targets: Floats, weights: Floats) -> Floats:
        return np.average(targets, 0, weights)

    def output_scale(self, targets: Floats, weights: Floats) -> float:
        return standard_deviation(targets, weights)
