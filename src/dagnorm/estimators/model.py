"""A fitted model of a table: an encoding, a network and its labels, and what follows from them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dagnorm.arrays import Floats
from dagnorm.certificates import Certificate
from dagnorm.estimators.intervals import Calibration
from dagnorm.estimators.labels import Labels
from dagnorm.estimators.seen import Seen
from dagnorm.features.encoding import ColumnValues, Encoding
from dagnorm.trainer.path import LambdaPath
from dagnorm.trainer.weights import Weights

ROUNDING = 1 + 1e-10  # covers the float64 sums in a mass
LOG_SCALE_UNIT = 10
"""The change in the logarithm of the error scale for a change of 1 in its network's output."""


@dataclass(frozen=True, eq=False)
class Model:
    """What predicts. A ``code``, if there is one, decodes to the ``network``."""

    encoding: Encoding
    labels: Labels
    network: Weights
    code: str | None = None

    def outputs(self, values: ColumnValues, network: Weights | None = None) -> Floats:
        """Run the network, or another on the same features."""
        network = network or self.network
        return np.concatenate([network.predict(batch) for batch in self.encoding.batches(values)])

    def predict(self, values: ColumnValues) -> Floats:
        """Return the prediction as one column, or the probability of each class."""
        return self.labels.predictions(self.outputs(values))

    def error_scales(self, values: ColumnValues, error_scale: Weights | None) -> Floats:
        """Return a positive number for each row that grows with its likely error."""
        if error_scale is None:
            return np.ones(len(values[0]))
        return np.exp(LOG_SCALE_UNIT * self.outputs(values, error_scale)[:, 0].clip(-0.5, 0.5))

    def path_shares(self, base: float) -> Floats:
        """Return each column's share of the mass of the paths that start at an input."""
        masses = [part.sum() for part in self.encoding.by_column(self.network.input_masses(base))]
        return np.array(masses) / (sum(masses) or 1)

    def lipschitz_bounds(self) -> Floats:
        """Bound the change in the prediction for one unit of each column, or another value."""
        masses = self.encoding.by_column(self.network.input_masses(1))
        pairs = zip(self.encoding.columns, masses, strict=True)
        with np.errstate(over="ignore"):
            slopes = np.array([column.lipschitz(part) for column, part in pairs])
            return slopes * self.labels.unit * ROUNDING


@dataclass(frozen=True, eq=False)
class Outcome:
    """What a search arrives at.

    Attributes:
        relus: Those that were trained, dead or alive.
        left_out: The outputs on the first rows from networks that did not train on them.
    """

    model: Model
    path: LambdaPath
    relus: int
    left_out: Floats | None = None


@dataclass(frozen=True, eq=False)
class Fitted:
    """All that a fit leaves, and a model file holds.

    Attributes:
        named: Whether the columns had names of their own.
        centre: The mean of each feature in training, which explanations start from.
        importances: Each column's share of the effect on the training rows.
        error_scale: A network for the size of a regressor's error, by which intervals widen.

    A version 1 file has none of the last four.
    """

    model: Model
    path: LambdaPath
    certificate: Certificate
    seen: Seen
    base: float
    target: str | None
    named: bool
    centre: Floats | None = None
    importances: Floats | None = None
    error_scale: Weights | None = None
    calibration: Calibration | None = None
