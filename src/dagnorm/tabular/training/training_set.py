"""What every way of training on a table is given, and what it gives back."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dagnorm import bounds
from dagnorm._common.arrays import Floats
from dagnorm._common.errors import DagnormError
from dagnorm._common.wording import argument
from dagnorm.tabular.features.encoding import ColumnValues, Encoding
from dagnorm.tabular.losses import Task
from dagnorm.tabular.training.monotone import feature_directions
from dagnorm.tabular.training.path import LambdaPath
from dagnorm.tabular.training.problem import Problem
from dagnorm.tabular.training.settings import TrainingSettings
from dagnorm.tabular.training.spec import NetworkSpec
from dagnorm.tabular.training.weights import Weights

SEARCH_ROWS = 100_000
"""A search reads at most so many rows. The last training reads all."""
MOST_STEPS = 1000
"""At each λ, unless the user asks for more."""
_MOST_WEIGHTS = 10**8


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """The training rows in random order, each with its weight and its fold.

    ``directions`` holds each column's monotonic constraint: 1, −1, or 0 for none.
    """

    values: ColumnValues
    targets: Floats
    weights: Floats
    folds: NDArray[np.intp]
    task: Task
    settings: TrainingSettings
    directions: list[int]

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, rows: Any) -> TrainingSet:
        arrays: Any = {name: getattr(self, name)[rows] for name in ("targets", "weights", "folds")}
        return replace(self, values=[cells[rows] for cells in self.values], **arrays)

    @property
    def fold_count(self) -> int:
        return int(self.folds.max()) + 1

    def problem(self, encoding: Encoding, rows: int | None = None) -> Problem:
        """Encode the first ``rows``, or all."""
        first, settings = slice(rows), self.settings
        x, weights = encoding.lookup(self.values, first, np.float32), self.weights[first]
        where = len(self), float(settings.base), str(settings.device)
        directions = feature_directions(encoding, self.directions) if any(self.directions) else None
        targets = self.targets[first]
        return Problem(x, targets, weights / weights.mean(), self.task, *where, directions)

    def spec(self, encoding: Encoding, architecture: str | None = None) -> NetworkSpec:
        """Return the sizes of one network on these features.

        Only validation can tell whether depth pays, so here "auto" stands for two layers.
        """
        settings, name = self.settings, architecture or self.settings.architecture
        sizes = encoding.size, int(settings.width), int(settings.depth), self.task.outputs
        spec = NetworkSpec.plan("two_layer" if name == "auto" else name, *sizes)
        if spec.size > _MOST_WEIGHTS:
            raise DagnormError(
                f"The network would have {spec.size:,} weights, past the limit of "
                f"{_MOST_WEIGHTS:,}. Lower {argument('width')} or {argument('depth')}."
            )
        return spec

    def deep_spec(self, encoding: Encoding) -> NetworkSpec:
        """Return the sizes of the search's deep network, whose every block has the full width."""
        name = self.settings.architecture
        sizes = self.spec(encoding, "fully_connected")
        return replace(sizes, architecture="densenet" if name == "auto" else name)

    @property
    def steps(self) -> int:
        """The optimiser's steps at each λ."""
        return int(self.settings.steps or min(max(round(6 * math.sqrt(len(self))), 20), MOST_STEPS))

    def fixed_lambda(self, encoding: Encoding) -> float | None:
        """Return the λ that the user asked for, or None if it is to be chosen."""
        if (lam := self.settings.lam) == "auto":
            return None
        return float(bounds.least_lambda(encoding.size + 1) if lam == "theory" else lam)


class Trained(NamedTuple):
    """A network, the refinement of the encoding that it reads, and the way to it.

    Attributes:
        relus: Those that were trained, dead or alive.
        left_out: The outputs on the first rows from networks that did not train on them. They
            are NaN for a row that was not validated.
        code: Bits that decode to the network, if it was chosen for a short code.
    """

    encoding: Encoding
    network: Weights
    path: LambdaPath
    relus: int
    left_out: Floats | None = None
    code: str | None = None
