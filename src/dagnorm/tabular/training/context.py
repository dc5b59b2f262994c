"""What all the runs of one fit share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dagnorm.tabular.training.workers import RunAll


@dataclass(frozen=True)
class FitContext:
    """The budget, the random numbers, the workers and the progress bar of a fit.

    Attributes:
        steps: The optimiser's steps at each λ.
        seeds: Gives each run its seed. Seeds are drawn before a run is handed to a worker, so the
            result does not depend on the number of workers.
        run_all: Runs some tasks on the workers, and returns their results in order.
        advance: Moves the progress bar on by a share of the whole.
    """

    steps: int
    seeds: np.random.Generator
    run_all: RunAll
    advance: Callable[[float], None]

    def seed(self) -> int:
        return int(self.seeds.integers(2**63))
