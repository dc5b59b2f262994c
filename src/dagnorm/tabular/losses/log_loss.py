"""The log loss, for outputs that are logits. A target is 1 for the row's class, and else 0."""

from __future__ import annotations

import numpy as np

from dagnorm._common.arrays import Floats
from dagnorm.tabular.losses.base import Float32s, Loss

_LOWEST_LOGIT = -30  # keeps its exponential, and that of its negative, normal in float32
_LEAST_SHARE = 1e-6  # keeps the logit of a class without rows finite


class Logistic(Loss):
    """For two classes, with one logit: that of the second class."""

    @staticmethod
    def gradient(outputs: Float32s, targets: Float32s, parameter: float) -> None:
        for i in range(outputs.shape[0]):
            odds_against = np.exp(-max(outputs[i, 0], np.float32(_LOWEST_LOGIT)))
            outputs[i, 0] = 1 / (1 + odds_against) - targets[i, 0]

    def losses(self, outputs: Floats, targets: Floats) -> Floats:
        return (np.logaddexp(0, outputs) - outputs * targets)[:, 0]

    def constant(self, targets: Floats, weights: Floats) -> Floats:
        share = np.average(targets, 0, weights)
        return np.log((share + _LEAST_SHARE) / (1 - share + _LEAST_SHARE))


class Softmax(Loss):
    """For more classes, with a logit for each."""

    @staticmethod
    def gradient(outputs: Float32s, targets: Float32s, parameter: float) -> None:
        for i in range(outputs.shape[0]):
            highest, total = outputs[i, 0], np.float32(0)
            for k in range(outputs.shape[1]):
                highest = max(highest, outputs[i, k])
            for k in range(outputs.shape[1]):
                outputs[i, k] = np.exp(max(outputs[i, k] - highest, np.float32(_LOWEST_LOGIT)))
                total += outputs[i, k]
            for k in range(outputs.shape[1]):
                outputs[i, k] = outputs[i, k] / total - targets[i, k]

    def losses(self, outputs: Floats, targets: Floats) -> Floats:
        shifted = outputs - outputs.max(axis=1, keepdims=True)
        return np.log(np.exp(shifted).sum(axis=1)) - (shifted * targets).sum(axis=1)

    def constant(self, targets: Floats, weights: Floats) -> Floats:
        logits = np.log(np.average(targets, 0, weights) + _LEAST_SHARE)
        return logits - np.median(logits)
