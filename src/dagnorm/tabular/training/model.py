"""What training gives: all that is needed to go from a table's columns to predictions."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from dagnorm._common.arrays import Floats
from dagnorm.tabular.features.encoding import ColumnValues, Encoding
from dagnorm.tabular.targets import Target
from dagnorm.tabular.training.path import LambdaPath
from dagnorm.tabular.training.weights import Weights

ROUNDING = 1 + 1e-10
"""A path norm times this is an upper bound, whatever the rounding of its float64 sums."""


@dataclass(frozen=True, eq=False)
class Model:
    """The ``encoding`` gives features, the ``network`` outputs, and the ``target`` predictions.

    Attributes:
        path: The networks that were tried on the way to this one.
        code: Bits that decode to the network, if it was chosen for a short code.
        trained_relus: How many ReLUs were trained, including those that died. Only the certificate
            of the fit itself reads this, so a model file does not hold it.
    """

    encoding: Encoding
    target: Target
    network: Weights
    path: LambdaPath
    code: str | None = None
    trained_relus: int = 0

    def outputs(self, values: ColumnValues) -> Floats:
        return np.concatenate([self.network.predict(x) for x in self.encoding.batches(values)])

    def predict(self, values: ColumnValues) -> Floats:
        """Return the prediction as one column, or the probability of each class."""
        exposure = self.encoding.exposures(values)[:, None]
        return self.target.predictions(self.outputs(values), exposure)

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
            return slopes * self.target.link_slope * ROUNDING
