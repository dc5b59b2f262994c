"""A two-layer network whose ReLUs share a few directions, and its fit by Gauss-Newton steps."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dagnorm._common.arrays import Floats, Mask
from dagnorm.tabular.losses import Loss, SquaredError
from dagnorm.tabular.training.problem import loss_gradient

_DAMPING = 1e-6  # of the curvature along each weight, so that redundant weights stay finite
_RIDGE = 1e-9
_CLIPPED_CURVATURE = 0.1  # of the squared loss where a prediction is clipped, in place of 0
_LEAST_CURVATURE = 1e-4  # of the log loss
_DAMPING_TRIALS = 6  # in one Levenberg-Marquardt step


@dataclass(frozen=True, eq=False)
class Ridges:
    """``offsets + Σ_j slopes[j] · relu(directions[owners[j]] · x − knots[j])``.

    ``owners[j]`` is the direction that ReLU j reads, and is sorted. Sharing makes the code short:
    it holds each direction once, however many ReLUs read it.
    """

    directions: Floats
    owners: NDArray[np.intp]
    knots: Floats
    slopes: Floats
    offsets: Floats

    @classmethod
    def constant(cls, d: int, offsets: Floats) -> Ridges:
        none = np.zeros(0, np.intp)
        return cls(np.zeros((0, d)), none, np.zeros(0), np.zeros((0, len(offsets))), offsets)

    @property
    def flat(self) -> Floats:
        """A new vector of all the numbers: directions, knots, slopes and offsets."""
        return np.concatenate(
            [self.directions.ravel(), self.knots, self.slopes.ravel(), self.offsets]
        )

    def with_flat(self, flat: NDArray[Any]) -> Ridges:
        """Return ridges of this shape whose parts are views of ``flat``, which may be a mask."""
        knots_start = self.directions.size
        slopes_start = knots_start + len(self.knots)
        offsets_start = len(flat) - len(self.offsets)
        return Ridges(
            flat[:knots_start].reshape(self.directions.shape),
            self.owners,
            flat[knots_start:slopes_start],
            flat[slopes_start:offsets_start].reshape(self.slopes.shape),
            flat[offsets_start:],
        )

    def hidden(self, x: Floats) -> Floats:
        """Return the ReLUs' values. Here and below, rows lie along the last axis."""
        used = np.flatnonzero(self.directions.any(axis=0))
        sums = (self.directions[:, used] @ x[used])[self.owners]
        sums -= self.knots[:, None]
        return np.maximum(sums, 0, out=sums)

    def outputs(self, x: Floats) -> Floats:
        return self.slopes.T @ self.hidden(x) + self.offsets[:, None]

    def with_relu(self, owner: int | Floats, knot: float, slopes: Floats) -> Ridges:
        """Add a ReLU to the direction of that number, or to a new direction."""
        directions = self.directions
        if isinstance(owner, np.ndarray):
            directions, owner = np.vstack([directions, owner]), len(directions)
        at = np.searchsorted(self.owners, owner)
        owners, knots = np.insert(self.owners, at, owner), np.insert(self.knots, at, knot)
        return Ridges(
            directions, owners, knots, np.insert(self.slopes, at, slopes, 0), self.offsets
        )

    def select(self, kept: Mask) -> Ridges:
        """Keep the marked ReLUs, except those with no input or output. Drop unused directions."""
        kept = kept & self.slopes.any(axis=1) & self.directions[self.owners].any(axis=1)
        used, owners = np.unique(self.owners[kept], return_inverse=True)
        return Ridges(
            self.directions[used], owners, self.knots[kept], self.slopes[kept], self.offsets
        )

    def without_dead_relus(self) -> Ridges:
        return self.select(np.ones(len(self.knots), bool))

    def rescale(self, factors: Floats) -> Ridges:
        """Return the same function with each direction multiplied by its positive factor."""
        own = factors[self.owners]
        directions = self.directions * factors[:, None]
        return replace(
            self, directions=directions, knots=self.knots * own, slopes=self.slopes / own[:, None]
        )


class LossDerivatives(NamedTuple):
    """The loss's first and Gauss-Newton second derivative by each output of each row."""

    first: Floats
    second: Floats


@dataclass(frozen=True, eq=False)
class SearchRows:
    """Features (d, rows), targets (outputs, rows), and row weights that add up to 1."""

    x: Floats
    targets: Floats
    weights: Floats
    loss: Loss

    @cached_property
    def spreads(self) -> Floats:
        return self.x.std(axis=1)

    @property
    def is_regression(self) -> bool:
        return isinstance(self.loss, SquaredError)

    def first_rows(self, rows: int) -> SearchRows:
        weights = self.weights[:rows] / self.weights[:rows].sum()
        return SearchRows(
            self.x[:, :rows].copy(), self.targets[:, :rows].copy(), weights, self.loss
        )

    def risk(self, outputs: Floats) -> float:
        return float(self.loss.losses(outputs.T, self.targets.T) @ self.weights)

    def loss_derivatives(self, outputs: Floats) -> LossDerivatives:
        if isinstance(self.loss, SquaredError):
            # The loss is flat where a prediction is clipped. With no curvature there, dropping
            # the ReLU that pushes the prediction past the limit would seem to cost nothing.
            inside = outputs == outputs.clip(*self.loss.output_limits)
            second = np.where(inside, 1, _CLIPPED_CURVATURE) * self.weights
            return LossDerivatives((outputs - self.targets) * inside * self.weights, second)
        means = loss_gradient(self.loss, outputs.T, self.targets.T).T + self.targets
        return LossDerivatives(
            (means - self.targets) * self.weights,
            (means * (1 - means) + _LEAST_CURVATURE) * self.weights,
        )

    def derivatives(self, ridges: Ridges, free: Mask) -> tuple[Floats, Floats]:
        """Return the risk's gradient and curvature in the ``free`` entries of ``ridges.flat``."""
        hidden, chosen = ridges.hidden(self.x), ridges.with_flat(free)
        slope = self.loss_derivatives(ridges.slopes.T @ hidden + ridges.offsets[:, None])
        units, features = np.nonzero(chosen.directions)
        relus, outputs = np.nonzero(chosen.slopes)
        active, count = (hidden > 0).astype(np.float64), int(free.sum())
        members = ridges.owners == np.arange(len(ridges.directions))[:, None]
        gradient, curvature = np.zeros(count), np.zeros((count, count))
        for k, (first, second) in enumerate(zip(*slope, strict=True)):
            root = np.sqrt(second)
            gates = active * root * ridges.slopes[:, k, None]
            own = np.concatenate(
                [
                    np.ones(len(units) + chosen.knots.sum(), bool),
                    outputs == k,
                    np.flatnonzero(chosen.offsets) == k,
                ]
            )
            jacobian_rows = [
                (members @ gates)[units] * self.x[features],
                -gates[chosen.knots],
                hidden[relus[outputs == k]] * root,
            ]
            if chosen.offsets[k]:
                jacobian_rows.append(root)
            jacobian = np.vstack(jacobian_rows)
            gradient[own] += jacobian @ (first / (root + 1e-300))
            curvature[np.ix_(own, own)] += jacobian @ jacobian.T
        curvature[np.diag_indices(count)] += _DAMPING * curvature.diagonal() + _RIDGE
        return gradient, curvature

    def fit(self, ridges: Ridges, free: Mask, tolerance: float, steps: int = 6) -> Ridges:
        """Lower the risk by Levenberg-Marquardt steps, until one gains less than ``tolerance``."""
        if not free.any():
            return ridges
        risk, damping = self.risk(ridges.outputs(self.x)), 1e-3
        for _ in range(steps):
            gradient, curvature = self.derivatives(ridges, free)
            damping_matrix = np.diag(curvature.diagonal() + 1e-3 * np.median(curvature.diagonal()))
            for _ in range(_DAMPING_TRIALS):
                flat = ridges.flat
                flat[free] -= np.linalg.solve(curvature + damping * damping_matrix, gradient)
                gain = risk - self.risk(ridges.with_flat(flat).outputs(self.x))
                if gain > 0:
                    ridges, risk, damping = ridges.with_flat(flat), risk - gain, damping / 10
                    break
                damping *= 10
            if not gain > tolerance:
                break
        return ridges

    def anchors(self, ridges: Ridges) -> NDArray[np.intp]:
        """Return each direction's *anchor*: the feature that contributes most to its spread.

        A direction's scale is arbitrary, so a fit holds the anchor's weight fixed.
        """
        sizes = np.abs(ridges.directions) * (self.spreads + 1e-9)
        return np.array([row.argmax() for row in sizes], np.intp)

    def movable(self, ridges: Ridges) -> Mask:
        """Mark what a fit may change: knots, offsets, and nonzero weights other than anchors."""
        free = ridges.flat != 0
        parts = ridges.with_flat(free)
        parts.knots[:] = parts.offsets[:] = True
        parts.directions[np.arange(len(ridges.directions)), self.anchors(ridges)] = False
        return free
