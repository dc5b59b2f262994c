"""A table that is ready for training: its columns as numbers, and the rows to learn from."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from dagnorm import bounds
from dagnorm._common.arrays import Floats, Mask
from dagnorm._common.errors import DagnormError
from dagnorm._common.progress import progress_if
from dagnorm._common.wording import argument
from dagnorm.tabular.features.encoding import ColumnValues, Encoding, take_rows
from dagnorm.tabular.features.sparse import RowIndex
from dagnorm.tabular.targets import Target
from dagnorm.tabular.training.context import FitContext
from dagnorm.tabular.training.deadline import NEVER, Deadline
from dagnorm.tabular.training.monotone import feature_directions
from dagnorm.tabular.training.problem import TableProblem
from dagnorm.tabular.training.settings import TrainingSettings
from dagnorm.tabular.training.spec import NetworkSpec
from dagnorm.tabular.training.workers import count_workers, workers

SEARCH_ROWS = 100_000
"""A search reads at most this many rows. The last training reads all."""
MOST_STEPS = 1000
"""At each λ, unless the user asks for more."""
_FEWEST_STEPS, _STEPS_PER_ROOT_OF_ROWS = 20, 6
_MOST_WEIGHTS = 10**8


@dataclass(frozen=True, eq=False, kw_only=True)
class TrainingSet:
    """The whole table as numbers, and the ``rows`` of it that train. Its length counts those.

    Attributes:
        base_encoding: The encoding that read ``values``. A search adds ramps to it.
        values, y: The columns and the labels of every row, in the table's order.
        held: Marks the rows of the table that are held out.
        rows: The positions of the training rows, in random order. The first of them are
            therefore a random sample.
        weights, folds: The weight in the loss and the validation fold of each of ``rows``.
        encoding_rows: The rows that alone decided the encoding and the target's range. There are
            none if the user declared those. It is None if all training rows decided.
        directions: Each column's monotonic constraint: 1, −1, or 0 for none.
        seeds: The source of the seeds of all runs on these rows.
        deadline: When all training on these rows must end.
    """

    base_encoding: Encoding
    values: ColumnValues
    y: Floats
    held: Mask
    rows: NDArray[np.intp]
    weights: Floats
    folds: NDArray[np.intp]
    encoding_rows: NDArray[np.intp] | None
    target: Target
    settings: TrainingSettings
    directions: list[int]
    seeds: np.random.Generator
    deadline: Deadline = NEVER

    def __len__(self) -> int:
        return len(self.rows)

    def subset(self, which: RowIndex) -> TrainingSet:
        """Keep only some of the training rows. ``which`` indexes ``rows``."""
        return replace(
            self, rows=self.rows[which], weights=self.weights[which], folds=self.folds[which]
        )

    def training_values(self, limit: int | None = None) -> ColumnValues:
        """Return the columns of the first ``limit`` training rows, or of all."""
        return take_rows(self.values, self.rows[:limit])

    @property
    def is_declared(self) -> bool:
        """Whether the user fixed every range and list of categories, so no ramp may be added."""
        return self.encoding_rows is not None and len(self.encoding_rows) == 0

    def problem(self, encoding: Encoding, limit: int | None = None) -> TableProblem:
        """Return the objective on the first ``limit`` training rows, or on all."""
        rows, weights = self.rows[:limit], self.weights[:limit]
        exposure = self.base_encoding.exposures(self.values)[rows]
        directions = feature_directions(encoding, self.directions) if any(self.directions) else None
        return TableProblem(
            x=encoding.features(self.values, rows, np.float32),
            targets=self.target.loss_targets(self.y[rows], exposure),
            weights=weights / weights.mean(),
            loss=self.target.loss,
            n=len(self),
            base=float(self.settings.base),
            device=str(self.settings.device),
            directions=directions,
            encoding=encoding,
            folds=self.folds[:limit],
        )

    @contextmanager
    def fit_context(self, title: str) -> Iterator[FitContext]:
        """Start the workers, and a progress bar with this title."""
        steps = self.settings.steps
        if steps is None:
            steps = round(_STEPS_PER_ROOT_OF_ROWS * math.sqrt(len(self)))
            steps = min(max(steps, _FEWEST_STEPS), MOST_STEPS)
        n_jobs, verbose = self.settings.n_jobs, self.settings.verbose
        with workers(n_jobs) as run_all, progress_if(verbose, title) as advance:
            count = count_workers(n_jobs)
            yield FitContext(int(steps), self.seeds, run_all, count, self.deadline, advance)

    def spec(self, encoding: Encoding, architecture: str | None = None) -> NetworkSpec:
        """Return the sizes of one network on these features, by default of the user's architecture.

        Only validation can tell whether depth pays, so here "auto" stands for two layers.
        """
        name = architecture or self.settings.architecture
        spec = NetworkSpec.plan(
            "two_layer" if name == "auto" else name,
            encoding.size,
            int(self.settings.width),
            int(self.settings.depth),
            self.target.outputs,
        )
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

    def fixed_lambda(self, encoding: Encoding) -> float | None:
        """Return the λ that the user asked for, or None if it is to be chosen."""
        lam = self.settings.lam
        if lam == "auto":
            return None
        if lam == "theory":
            return float(bounds.least_lambda(encoding.size + 1))
        return float(lam)
