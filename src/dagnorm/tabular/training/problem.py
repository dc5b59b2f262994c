"""The objective ``J`` on some rows: their features, targets and weights, and the loss."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
from numpy.typing import NDArray

from dagnorm._common.arrays import Floats, Mask
from dagnorm._common.compiled import Kernel
from dagnorm.tabular.features.encoding import Encoding
from dagnorm.tabular.features.sparse import ALL_ROWS, RowIndex, SparseFeatures
from dagnorm.tabular.losses.base import Float32s, Loss
from dagnorm.tabular.training.spec import NetworkSpec
from dagnorm.tabular.training.weights import Weights

Gradient = Callable[[Float32s, Float32s, float], None]

_LEAST_SCALE = 1e-6  # of the outputs and of the gradient, which are used as units
_LEAST_SPREAD = 0.1  # a feature is scaled up by at most 10 to standardise it
_SAMPLE_CELLS, _FEWEST_SAMPLE_ROWS, _MOST_SAMPLE_ROWS = 10**6, 500, 1000
_GRID_SIZE = 9


@cache
def compiled_gradient(gradient: Gradient) -> Kernel:
    return Kernel(gradient, fastmath=True, error_model="numpy")


def loss_gradient(loss: Loss, outputs: Floats, targets: Floats) -> Float32s:
    """Return the derivative of each row's loss by its outputs."""
    result, targets32 = (np.array(array, np.float32, order="C") for array in (outputs, targets))
    compiled_gradient(loss.gradient)(result, targets32, float(loss.parameter))
    return result


@dataclass(frozen=True, eq=False)
class Problem:
    """``J = R_S + λ P/√n``, with ``R_S`` the mean of the ``loss`` under the row ``weights``.

    Attributes:
        weights: They have mean 1.
        n: The size of the training set, of which this may hold only the first rows.
        base: The factor by which a ReLU weights the paths through it, in ``P``.
        directions: 1 for a feature that must never lower the output, −1 for one that must never
            raise it, and else 0.
    """

    x: SparseFeatures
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
        return max(self.loss.output_scale(self.targets, self.weights), _LEAST_SCALE)

    @cached_property
    def noise(self) -> float:
        """The root mean square of the loss's gradient at the best constant."""
        squares = self.residuals().astype(float) ** 2
        return max(math.sqrt(np.average(squares, 0, self.weights).mean()), _LEAST_SCALE)

    @cached_property
    def sample(self) -> Floats:
        """The features of the first rows, as a dense matrix."""
        return self.x[: _sample_rows(self.x.d)].dense()

    def residuals(self, outputs: Floats | None = None, rows: RowIndex = ALL_ROWS) -> Float32s:
        """Return the loss's gradient on some rows, by default at the best constant."""
        targets = self.targets[rows]
        outputs = self.best_constant if outputs is None else outputs
        return loss_gradient(self.loss, np.broadcast_to(outputs, targets.shape), targets)

    def constant(self, spec: NetworkSpec) -> Weights:
        """Return the best constant, as a network of that architecture without ReLUs."""
        no_relus = (0,) * len(spec.widths)
        network = Weights(NetworkSpec(spec.architecture, self.x.d, no_relus, spec.outputs))
        _, output_bias = network.pairs[-1]
        output_bias[:] = self.best_constant
        return network

    def errors(self, outputs: Floats) -> Floats:
        """Return each row's weighted loss."""
        return self.loss.losses(outputs, self.targets) * self.weights

    def risk(self, network: Weights) -> float:
        return float(self.errors(network.predict(self.x)).mean())

    def objective(self, network: Weights, lam: float) -> float:
        return self.risk(network) + lam * network.norm(self.base) / math.sqrt(self.n)


@dataclass(frozen=True, eq=False, kw_only=True)
class TableProblem(Problem):
    """A problem that knows the ``encoding`` of its features, and each row's validation fold."""

    encoding: Encoding
    folds: NDArray[np.intp]

    @property
    def fold_count(self) -> int:
        return int(self.folds.max()) + 1

    @cached_property
    def centre(self) -> Floats:
        """The mean of each feature."""
        return self.sample.mean(axis=0, dtype=float)

    @cached_property
    def is_ramp(self) -> Mask:
        return self.x.ramp_counts > 0

    @cached_property
    def is_level(self) -> Mask:
        kinds = np.array([column.kind for column in self.encoding.columns])
        return kinds[self.encoding.owners] == "category"

    @cached_property
    def scales(self) -> Floats:
        """The factors that standardise the numbers. Ramps and levels stay as they are."""
        spreads = np.maximum(self.sample.std(axis=0, dtype=float), _LEAST_SPREAD)
        return np.where(self.is_ramp | self.is_level, 1, 1 / spreads)

    def ridge(self, strength: float) -> Floats:
        """Return an L2 penalty on the shortcut from each standardised feature. Ramps get none."""
        return strength * ~self.is_ramp / self.scales**2


def sample_size(encoding: Encoding) -> int:
    """Return how many rows are cheap to hold as a dense matrix."""
    return _sample_rows(encoding.size)


def _sample_rows(features: int) -> int:
    return min(max(_SAMPLE_CELLS // features, _FEWEST_SAMPLE_ROWS), _MOST_SAMPLE_ROWS)


def lambda_grid(problem: Problem, top: float, ratio: float = 3) -> list[float]:
    """Return nine values of λ, which fall by this ``ratio`` from ``top`` times the level of noise.

    A neuron pays for itself when its correlation with the residual exceeds ``λ · base/√n``, and
    pure noise has a correlation of about ``noise/√n``.
    """
    return [top * problem.noise / problem.base / ratio**k for k in range(_GRID_SIZE)]
