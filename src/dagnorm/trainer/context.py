"""What all the runs of one fit share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dagnorm.trainer.descent import batch_rows
from dagnorm.trainer.problem import Problem
from dagnorm.trainer.workers import RunAll

_STAGES, _RATIO = 9, 3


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

    def final_steps(self, n: int) -> int:
        """Train for longer at the end, and see every row of a large table at least twice."""
        return max(3 * self.steps, 2 * n // batch_rows(n))


def ladder(problem: Problem, top: float) -> list[float]:
    """Return falling values of λ, from ``top`` times the level of pure noise.

    A neuron pays for itself when its correlation with the residual exceeds ``λ ξ/√n``, and noise
    has a correlation of about ``noise/√n``.
    """
    return [top * problem.noise / problem.base / _RATIO**stage for stage in range(_STAGES)]
