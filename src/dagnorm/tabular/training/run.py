"""One run of the optimiser, described so that the general and the compiled loop can both do it."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dagnorm._common.arrays import Floats
from dagnorm.tabular.training.proximal import ProximalStep
from dagnorm.tabular.training.weights import Weights

BETAS = 0.9, 0.99
EPSILON = 1e-8
"""Adam's usual constants."""
GRADIENT_FLOOR, DISTANCE_FLOOR = 1e-25, 1e-12
"""Added to each gradient and to each proximal distance. They keep the numbers of a dead neuron
from turning subnormal, which makes a processor many times slower."""
THRESHOLD_WARMUP_STEPS, THRESHOLD_REFRESH_STEPS = 32, 8
"""The thresholds ``∂P/∂|w|`` are computed at each of the first steps, and after that only every
few steps, because they then change slowly."""

# The default peak rate is `_TRAVEL` over the steps, so that a short run moves as far as a long one.
_TRAVEL, _LEAST_RATE, _MOST_RATE = 3.2, 0.004, 0.05
_WARMUP_STEPS = 10
_WARMUPS_PER_RUN = 20  # under a given rate, the warm-up is a twentieth of the run
_STEPS_BETWEEN_CLOCK_READINGS = 16


@dataclass(frozen=True, eq=False)
class Run:
    """The steps of one run, with every random choice made.

    During a run the outputs are in units of `Problem.output_scale`, and the loss's gradient is in
    units of `Problem.noise`. That lets one learning rate suit every table.

    Attributes:
        order: The rows in the order in which they are read. It starts over when it runs out.
        batch_size: How many rows each step reads.
        steps: How many steps it takes, if there is time.
        seconds: The most time that it may take, which may be infinite.
        peak_rate: The highest learning rate, or None if that follows from the number of steps.
        masks: The dropout factor of each ReLU, shaped (a few more than a batch, ReLUs). Each step
            takes a batch of them, starting one row further on.
        centre: What is subtracted from each feature.
        rate_factors: For each feature, a factor on the learning rate of the weights that read it.
        prices: For each feature, a factor on its paths in the penalty.
        output_penalty_factor: A factor on the thresholds of the weights from ReLUs to outputs.
        strength: The factor on the whole path norm.
        ridge: For each feature, an L2 penalty on its shortcut to the outputs. Where it is not 0,
            it takes the place of the path norm.
        weight_decay: How fast all weights shrink, for a learning rate of 1.
        proximal_step: What the path norm does to the weights after each step.
        signs: The sign that ``proximal_step`` is given for each weight, if it needs one.
    """

    order: NDArray[np.intp]
    batch_size: int
    steps: int
    seconds: float
    peak_rate: float | None
    masks: NDArray[np.float32]
    centre: Floats
    rate_factors: Floats
    prices: Floats
    output_penalty_factor: float
    strength: float
    ridge: Floats
    weight_decay: float
    proximal_step: ProximalStep
    signs: Weights | None

    def rows(self, step: int, steps: int = 1) -> NDArray[np.intp]:
        """Return the rows of one or more steps."""
        places = np.arange(step * self.batch_size, (step + steps) * self.batch_size)
        return self.order[places % len(self.order)]

    def stretches(self) -> Iterator[tuple[int, Floats]]:
        """Yield the first step of each stretch of steps, and the learning rate of each step in it.

        A run that would take too long is planned anew with fewer steps, and not cut off. So its
        learning rate still falls to zero, without which the weights would be left noisy.
        """
        if self.seconds == math.inf:
            yield 0, self._rates(np.arange(self.steps), self.steps)
            return
        started, done, planned = time.perf_counter(), 0, self.steps
        while done < planned:
            stretch = np.arange(done, min(done + _STEPS_BETWEEN_CLOCK_READINGS, planned))
            yield done, self._rates(stretch, planned)
            done += len(stretch)
            affordable = done * self.seconds / (time.perf_counter() - started)
            planned = int(min(affordable, self.steps))

    def _rates(self, steps: NDArray[np.intp], planned: int) -> Floats:
        """Return the learning rate of these steps. It rises from zero, and falls back to zero."""
        to_go = 1 - steps / planned
        if self.peak_rate is not None:
            return self.peak_rate * np.minimum(_WARMUPS_PER_RUN * (steps + 1) / planned, to_go)
        # The default rate stays at its peak for the first half of the run.
        peak = min(max(_TRAVEL / planned, _LEAST_RATE), _MOST_RATE)
        return peak * np.minimum((steps + 1) / _WARMUP_STEPS, 2 * to_go).clip(max=1)
