"""What all the runs of one fit share."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from dagnorm.tabular.training.deadline import Deadline
from dagnorm.tabular.training.workers import RunAll


@dataclass(frozen=True)
class FitContext:
    """The budget, the random numbers, the workers and the progress bar of a fit.

    Attributes:
        steps: The optimiser's steps at each λ.
        seeds: Gives each run its seed. Seeds are drawn before a run is handed to a worker, so the
            result does not depend on the number of workers.
        run_all: Runs some tasks on the workers, and returns their results in order.
        worker_count: How many of those tasks run at once.
        deadline: When the work must end.
        advance: Moves the progress bar on by a share of the whole.
    """

    steps: int
    seeds: np.random.Generator
    run_all: RunAll
    worker_count: int
    deadline: Deadline
    advance: Callable[[float], None]

    def seed(self) -> int:
        return int(self.seeds.integers(2**63))

    def with_time_share(self, share: float) -> FitContext:
        """Return the context for a part of the work that may use this share of the time left."""
        return replace(self, deadline=self.deadline.after_share(share))

    def seconds_for_each(self, tasks: int) -> float:
        """Return how long each of so many tasks may take, for all to end by the deadline."""
        return self.deadline.seconds_left / math.ceil(tasks / self.worker_count)
