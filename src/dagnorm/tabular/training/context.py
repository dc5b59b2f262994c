"""What all the runs of one fit share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dagnorm.tabular.training.workers import RunAll


@dataclass(frozen=True)
class Trainer:
    """The ``steps`` at each λ, where tasks run, and the progress bar.

    Seeds are drawn here, in one order, so the result does not depend on where tasks run.
    """

    steps: int
    seeds: np.random.Generator
    run_all: RunAll
    advance: Callable[[float], None]

    def seed(self) -> int:
        return int(self.seeds.integers(2**63))
