"""What every way of fitting a table is given."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dagnorm.arrays import Floats
from dagnorm.estimators.labels import Labels
from dagnorm.estimators.settings import Settings
from dagnorm.features.encoding import ColumnValues, Encoding
from dagnorm.trainer.context import Trainer
from dagnorm.trainer.problem import Problem
from dagnorm.trainer.spec import NetworkSpec

SEARCH_ROWS = 100_000


@dataclass(frozen=True, eq=False)
class FitContext:
    """The training rows in random order, with their ``folds``, and the settings of one fit."""

    values: ColumnValues
    y: Floats
    weights: Floats
    folds: NDArray[np.intp]
    labels: Labels
    settings: Settings
    trainer: Trainer

    def problem(self, encoding: Encoding, rows: int | None = None) -> Problem:
        """Encode the first ``rows``, or all."""
        first, settings = slice(rows), self.settings
        x, weights = encoding.lookup(self.values, first, np.float32), self.weights[first]
        targets, base = self.labels.targets(self.y[first]), float(settings.base)
        return Problem(
            x,
            targets,
            weights / weights.mean(),
            self.labels.loss,
            len(self.y),
            base,
            str(settings.device),
        )

    def spec(self, encoding: Encoding, architecture: str | None = None) -> NetworkSpec:
        return self.settings.spec(encoding.size, self.labels.outputs, architecture)
