"""A fitted model of a table: an encoding and a network, and what follows from the two."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from dagnorm.architectures import Architecture
from dagnorm.arrays import Floats
from dagnorm.certificates import Statistics, collect
from dagnorm.certificates.certificate import Sample
from dagnorm.errors import DagnormWarning
from dagnorm.tables.encoding import OFFSET, ColumnValues, Encoding
from dagnorm.trainer.descent import repeatable
from dagnorm.trainer.stack import Stack

_ROUNDING = 1 + 1e-10  # covers the float64 sums in a mass


@dataclass(frozen=True)
class Model:
    """``network`` is a stack of one, in float64. A ``code``, if there is one, decodes to it."""

    encoding: Encoding
    network: Stack
    code: str | None = None

    def module(self) -> Architecture:
        """Return a copy of the network as a module."""
        return self.network.layout.module(self.network.flat[0])

    def predict(self, values: ColumnValues) -> Floats:
        outputs = np.empty(len(values[0]))
        with repeatable():
            for rows, features in self.encoding.batches(values):
                outputs[rows] = self.network.predict(torch.from_numpy(features))[0].numpy()
        return self.encoding.labels(outputs)

    def statistics(
        self, values: ColumnValues, y: Floats, sample: Sample, base: float
    ) -> Statistics:
        def batches() -> Iterator[tuple[Floats, Floats]]:
            # Unclipped, so that the certificate counts the rows that it clips.
            for rows, features in self.encoding.batches(values, clip=False):
                yield features, y[rows]

        setting: dict[str, Any] = {
            "x_range": (-1, 1),
            "y_range": (self.encoding.y_low, self.encoding.y_high),
            "offset": OFFSET,
        }
        with repeatable(), warnings.catch_warnings():
            # The zero network is a result like any other here, and its module is our own.
            warnings.filterwarnings("ignore", "The model's own output", DagnormWarning)
            module = self.module()
            return collect(
                module, batches(), sample=sample, task="regression", base=base, **setting
            )

    def importances(self, base: float) -> Floats:
        """Return each column's share of the mass of the paths that start at an input."""
        masses = np.array([part.sum() for part in self._input_masses(base)])
        return masses / (masses.sum() or 1)

    def lipschitz_bounds(self) -> Floats:
        """Bound the change in the prediction for one unit of each column, or a new category."""
        pairs = zip(self.encoding.columns, self._input_masses(1), strict=True)
        width = self.encoding.y_high - self.encoding.y_low
        with np.errstate(over="ignore"):
            return np.array([column.lipschitz(part) for column, part in pairs]) * width * _ROUNDING

    def _input_masses(self, base: float) -> list[Floats]:
        slopes = self.network.blank()
        self.network.measure(base, slopes)
        masses = (self.network.pairs[0][0].abs() * slopes.pairs[0][0]).sum((0, 1))
        return self.encoding.by_column(masses.numpy())
