"""What the trainer minimises on each row. Outputs and targets are shaped (rows, outputs)."""

from __future__ import annotations

from typing import Protocol

import numpy as np

from dagnorm.arrays import Floats
from dagnorm.trainer.weights import Array, library_of

IDENTITY, SIGMOID, SOFTMAX = range(3)


class Loss(Protocol):
    """A loss whose derivative by the outputs is ``mean(outputs) − targets``.

    ``link`` names that mean for the compiled trainer, which cannot call Python.
    """

    link: int

    def mean(self, outputs: Array) -> Array:
        """Return the targets that these outputs expect."""

    def errors(self, outputs: Floats, targets: Floats) -> Floats:
        """Return each row's loss."""

    def constant(self, means: Floats) -> Floats:
        """Return the outputs that expect these targets."""

    def unit(self, spread: float) -> float:
        """Return the size of a typical output, for targets with this standard deviation."""


class SquaredLoss:
    """Half the squared error, for targets in [−1/2, 1/2]. Outputs are scored clipped to that.

    Training on the unclipped loss is sound, and avoids the dead gradient of the clip.
    """

    link = IDENTITY

    def mean(self, outputs: Array) -> Array:
        return outputs

    def errors(self, outputs: Floats, targets: Floats) -> Floats:
        return ((outputs.clip(-0.5, 0.5) - targets) ** 2).sum(axis=1) / 2

    def constant(self, means: Floats) -> Floats:
        return means

    def unit(self, spread: float) -> float:
        return spread


class LogisticLoss:
    """The log loss of one logit, for targets 0 and 1."""

    link = SIGMOID

    def mean(self, outputs: Array) -> Array:
        return 1 / (1 + library_of(outputs).exp(-outputs.clip(-80, None)))

    def errors(self, outputs: Floats, targets: Floats) -> Floats:
        return (np.logaddexp(0, outputs) - outputs * targets)[:, 0]

    def constant(self, means: Floats) -> Floats:
        return np.log((means + 1e-6) / (1 - means + 1e-6))

    def unit(self, spread: float) -> float:
        return 1.0


class SoftmaxLoss:
    """The log loss of one logit for each class, for one-hot targets."""

    link = SOFTMAX

    def mean(self, outputs: Array) -> Array:
        library = library_of(outputs)
        odds = library.exp(outputs - library.amax(outputs, 1)[:, None])
        return odds / odds.sum(1)[:, None]

    def errors(self, outputs: Floats, targets: Floats) -> Floats:
        below = outputs - outputs.max(axis=1, keepdims=True)
        return np.log(np.exp(below).sum(axis=1)) - (below * targets).sum(axis=1)

    def constant(self, means: Floats) -> Floats:
        logits = np.log(means + 1e-6)
        return logits - np.median(logits)

    def unit(self, spread: float) -> float:
        return 1.0
