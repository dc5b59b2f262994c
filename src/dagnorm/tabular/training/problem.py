"""What is minimised, and the plan of one run of the optimiser."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from dagnorm._common.arrays import Floats
from dagnorm._common.compiled import Kernel
from dagnorm.tabular.features.lookup import Lookup
from dagnorm.tabular.training.spec import NetworkSpec
from dagnorm.tabular.training.weights import Weights

Float32s = NDArray[np.float32]


class Loss(Protocol):
    """What is minimised on each row. Outputs and targets are shaped (rows, outputs)."""

    @property
    def parameter(self) -> float:
        """The number that `gradient` is given, such as a Tweedie power or a quantile."""

    @staticmethod
    def gradient(outputs: Float32s, targets: Float32s, parameter: float) -> None:
        """Overwrite the outputs with the derivative of each row's loss. Numba compiles this."""

    def losses(self, outputs: Floats, targets: Floats) -> Floats:
        """Return each row's loss."""

    def constant(self, targets: Floats, weights: Floats) -> Floats:
        """Return the constant outputs with the least loss."""

    def output_scale(self, targets: Floats, weights: Floats) -> float:
        """Return how far a typical output lies from that constant."""


@cache
def compiled_gradient(gradient: Any) -> Kernel:
    return Kernel(gradient, fastmath=True, error_model="numpy")


def loss_gradient(loss: Loss, outputs: Floats, targets: Floats) -> Float32s:
    """Return the derivative of each row's loss by its outputs."""
    result, targets32 = (np.array(array, np.float32, order="C") for array in (outputs, targets))
    compiled_gradient(loss.gradient)(result, targets32, float(loss.parameter))
    return result


@dataclass(frozen=True, eq=False)
class Problem:
    """``J = R_S + λ P/√n``, with ``R_S`` the mean of the ``loss`` under the row ``weights``.

    The weights have mean 1. ``n`` may count more rows than are held here. ``directions`` is 1 for
    a feature that must never lower the output, −1 for one that must never raise it, and else 0.
    """

    x: Lookup
    targets: Floats
    weights: Floats
    loss: Loss
    n: int
    base: float
    device: str = "cpu"
    directions: Floats | None = None

    @cached_property
    def best_constant(self) -> Floats:
        return self.loss.constant(self.targets, self.weights)

    @cached_property
    def output_scale(self) -> float:
        return max(self.loss.output_scale(self.targets, self.weights), 1e-6)

    @cached_property
    def noise(self) -> float:
        """The root mean square of the loss's gradient at the best constant."""
        squares = self.residuals().astype(float) ** 2
        return max(math.sqrt(np.average(squares, 0, self.weights).mean()), 1e-6)

    def residuals(self, outputs: Floats | None = None, rows: Any = slice(None)) -> Float32s:
        """Return the loss's gradient on some rows, by default at the best constant."""
        targets = self.targets[rows]
        outputs = self.best_constant if outputs is None else outputs
        return loss_gradient(self.loss, np.broadcast_to(outputs, targets.shape), targets)

    def constant(self, spec: NetworkSpec) -> Weights:
        """Return the best constant, as a network of that architecture without ReLUs."""
        empty = Weights(
            NetworkSpec(spec.architecture, self.x.d, (0,) * len(spec.widths), spec.outputs)
        )
        empty.pairs[-1][1][:] = self.best_constant
        return empty

    def errors(self, outputs: Floats) -> Floats:
        """Return each row's weighted loss."""
        return self.loss.losses(outputs, self.targets) * self.weights

    def risk(self, network: Weights) -> float:
        return float(self.errors(network.predict(self.x)).mean())

    def objective(self, network: Weights, lam: float) -> float:
        return self.risk(network) + lam * network.norm(self.base) / math.sqrt(self.n)


def lambda_grid(problem: Problem, top: float) -> list[float]:
    """Return nine values of λ, each a third of the last, from ``top`` times the level of noise.

    A neuron pays for itself when its correlation with the residual exceeds ``λ · base/√n``, and
    pure noise has a correlation of about ``noise/√n``.
    """
    return [top * problem.noise / problem.base / 3**stage for stage in range(9)]
