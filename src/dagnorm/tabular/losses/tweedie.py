"""The Tweedie deviances, for outputs that are the logarithm of a mean."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import xlogy

from dagnorm._common.arrays import Floats
from dagnorm.tabular.losses.base import Float32s, Loss, standard_deviation

LARGEST_OUTPUT = 30.0  # keeps every mean positive and finite
_LARGEST_TRAINED_OUTPUT = 12.0  # keeps the square of a gradient within float32
_LEAST_MEAN = 1e-12


@dataclass(frozen=True)
class TweedieDeviance(Loss):
    """Half the deviance. A ``power`` of 1 gives the Poisson deviance, and 2 the gamma deviance."""

    power: float

    @property
    def parameter(self) -> float:
        return self.power

    @staticmethod
    def gradient(outputs: Float32s, targets: Float32s, parameter: float) -> None:
        for i in range(outputs.shape[0]):
            log_mean = min(max(outputs[i, 0], -_LARGEST_TRAINED_OUTPUT), _LARGEST_TRAINED_OUTPUT)
            error = math.exp(log_mean) - targets[i, 0]
            outputs[i, 0] = error * math.exp((1 - parameter) * log_mean)

    def losses(self, outputs: Floats, targets: Floats) -> Floats:
        means = np.exp(outputs[:, 0].clip(-LARGEST_OUTPUT, LARGEST_OUTPUT))
        return self.deviances(means, targets[:, 0]) / 2

    def constant(self, targets: Floats, weights: Floats) -> Floats:
        return np.log(np.average(targets, 0, weights) + _LEAST_MEAN)

    def output_scale(self, targets: Floats, weights: Floats) -> float:
        """Take the spread of the logarithm, as a log-normal target would have it, up to 1."""
        return min(math.sqrt(math.log1p(standard_deviation(targets, weights) ** 2)), 1.0)

    def deviances(self, means: Floats, y: Floats) -> Floats:
        """Return each row's deviance. Their mean is scikit-learn's ``mean_tweedie_deviance``."""
        p, ratios = self.power, y / means
        if p == 1:
            halves = xlogy(ratios, ratios) - ratios + 1
        elif p == 2:
            halves = ratios - np.log(ratios) - 1
        else:
            halves = ratios ** (2 - p) / ((1 - p) * (2 - p)) - ratios / (1 - p) + 1 / (2 - p)
        return 2 * means ** (2 - p) * halves.clip(0)
