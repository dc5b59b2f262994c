"""What is minimised, and the plan of one run of the optimiser."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from dagnorm.arrays import Floats
from dagnorm.features.lookup import Lookup
from dagnorm.trainer.losses import Loss
from dagnorm.trainer.spec import NetworkSpec
from dagnorm.trainer.weights import Weights

Float32s = NDArray[np.float32]

MOST_STEPS = 1000
"""At each λ, unless the user asks for more."""
BETAS = 0.9, 0.99
EPSILON = 1e-8
TINY = 1e-25
"""Added to each gradient, so that a dead weight's mean never turns subnormal, which is slow."""
REFRESH, YOUNG = 8, 32
"""Thresholds move slowly, and are renewed every so many steps once new neurons have settled."""


@dataclass(frozen=True, eq=False)
class Problem:
    """``J = R_S + λ P/√n``, with ``R_S`` the mean of the ``loss`` under the row ``weights``.

    The weights have mean 1. ``n`` may count more rows than are held here.
    """

    x: Lookup
    targets: Floats
    weights: Floats
    loss: Loss
    n: int
    base: float
    device: str = "cpu"

    @cached_property
    def means(self) -> Floats:
        return np.average(self.targets, 0, self.weights)

    @cached_property
    def spread(self) -> float:
        """The standard deviation of a target."""
        variances = np.average((self.targets - self.means) ** 2, 0, self.weights)
        return max(math.sqrt(variances.mean()), 1e-6)

    def constant(self, spec: NetworkSpec) -> Weights:
        """Return the best constant, as a network of that architecture without ReLUs."""
        empty = Weights(
            NetworkSpec(spec.architecture, self.x.d, (0,) * len(spec.widths), spec.outputs)
        )
        empty.pairs[-1][1][:] = self.loss.constant(self.means)
        return empty

    def errors(self, outputs: Floats) -> Floats:
        """Return each row's weighted loss."""
        return self.loss.errors(outputs, self.targets) * self.weights

    def risk(self, network: Weights) -> float:
        return float(self.errors(network.predict(self.x)).mean())

    def objective(self, network: Weights, lam: float) -> float:
        return self.risk(network) + lam * network.norm(self.base) / math.sqrt(self.n)


@dataclass(frozen=True, eq=False)
class Regulariser:
    """What a run does beyond minimising J. The default is nothing.

    Attributes:
        prices: What each feature's paths cost, in place of 1.
        bias_price: What the paths from the first layer's biases cost.
        outer_pressure: A factor on the thresholds of the last layer's weights. Below 1, more
            neurons survive, and each reads fewer features.
        dropout: The share of ReLUs that are switched off for each row.
        decay: How fast all weights shrink, for a learning rate of 1.
    """

    prices: Floats | None = None
    bias_price: float = 1.0
    outer_pressure: float = 1.0
    dropout: float = 0.0
    decay: float = 0.0


@dataclass(frozen=True, eq=False)
class Run:
    """All that the general and the compiled loop need, with every random choice made.

    Attributes:
        batches: The rows of each step.
        rates: The learning rate of each step.
        speeds: A factor on that rate for each weight. With 0 a weight stays as it is.
        prices: A factor on each weight in the penalty.
        masks: Factors on the ReLUs. Each step takes one for each row, starting one further on.
        targets: In the units of the network's outputs during the run.
        strength: The penalty's factor, in those units.
    """

    batches: NDArray[np.intp]
    rates: Floats
    speeds: Weights
    prices: Weights
    masks: Float32s
    targets: Float32s
    strength: float
    outer_pressure: float
    decay: float
