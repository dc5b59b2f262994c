"""What the trainer minimises on each row. Outputs and targets are shaped (rows, outputs)."""

from __future__ import annotations

import numpy as np

from dagnorm.arrays import Floats
from dagnorm.trainer.problem import Float32s


class SquaredLoss:
    """Half the squared error."""

    parameter = 0.0

    @staticmethod
    def gradient(outputs: Float32s, targets: Float32s, parameter: float) -> None:
        for i in range(outputs.shape[0]):
            for k in range(outputs.shape[1]):
                outputs[i, k] -= targets[i, k]

    def losses(self, outputs: Floats, targets: Floats) -> Floats:
        return ((outputs - targets) ** 2).sum(axis=1) / 2

    def constant(self, targets: Floats, weights: Floats) -> Floats:
        return np.average(targets, 0, weights)

    def output_scale(self, targets: Floats, weights: Floats) -> float:
        squares = (targets - self.constant(targets, weights)) ** 2
        return float(np.sqrt(np.average(squares, 0, weights).mean()))


class LogisticLoss:
    """The log loss of one logit, for targets 0 and 1."""

    parameter = 0.0

    @staticmethod
    def gradient(outputs: Float32s, targets: Float32s, parameter: float) -> None:
        for i in range(outputs.shape[0]):
            odds_against = np.exp(-max(outputs[i, 0], np.float32(-30)))
            outputs[i, 0] = 1 / (1 + odds_against) - targets[i, 0]

    def losses(self, outputs: Floats, targets: Floats) -> Floats:
        return (np.logaddexp(0, outputs) - outputs * targets)[:, 0]

    def constant(self, targets: Floats, weights: Floats) -> Floats:
        means = np.average(targets, 0, weights)
        return np.log((means + 1e-6) / (1 - means + 1e-6))

    def output_scale(self, targets: Floats, weights: Floats) -> float:
        return 1.0


class SoftmaxLoss:
    """The log loss of one logit for each class, for one-hot targets."""

    parameter = 0.0

    @staticmethod
    def gradient(outputs: Float32s, targets: Float32s, parameter: float) -> None:
        for i in range(outputs.shape[0]):
            highest, odds = outputs[i, 0], np.float32(0)
            for k in range(outputs.shape[1]):
                highest = max(highest, outputs[i, k])
            for k in range(outputs.shape[1]):
                outputs[i, k] = np.exp(max(outputs[i, k] - highest, np.float32(-30)))
                odds += outputs[i, k]
            for k in range(outputs.shape[1]):
                outputs[i, k] = outputs[i, k] / odds - targets[i, k]

    def losses(self, outputs: Floats, targets: Floats) -> Floats:
        below = outputs - outputs.max(axis=1, keepdims=True)
        return np.log(np.exp(below).sum(axis=1)) - (below * targets).sum(axis=1)

    def constant(self, targets: Floats, weights: Floats) -> Floats:
        logits = np.log(np.average(targets, 0, weights) + 1e-6)
        return logits - np.median(logits)

    def output_scale(self, targets: Floats, weights: Floats) -> float:
        return 1.0
