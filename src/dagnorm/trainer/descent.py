"""The one fit routine: a run of proximal Adam on equation 25, from any starting network."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from dagnorm.arrays import Floats
from dagnorm.trainer import compiled, general
from dagnorm.trainer.lanes import WIDTH
from dagnorm.trainer.problem import Problem, Regulariser
from dagnorm.trainer.proximal import soft_threshold
from dagnorm.trainer.run import Run
from dagnorm.trainer.surgery import widened, without_dead
from dagnorm.trainer.weights import Weights

_WARM_UP = 10
_SPARE_MASKS = 61
_PROBED_ROWS = 256


def batch_rows(n: int) -> int:
    """Return the rows of one step. The compiled loop takes them in pairs."""
    return min(n + n % 2, 64 if n < 2000 else 128 if n < 20_000 else 256)


def descend(
    network: Weights,
    problem: Problem,
    lam: float,
    steps: int,
    seed: int,
    *,
    widths: tuple[int, ...] | None = None,
    rows: NDArray[np.intp] | None = None,
    regulariser: Regulariser | None = None,
) -> Weights:
    """Train on from a network, and return it without its dead neurons.

    Args:
        widths: Add new neurons first, up to these. Without it none are added.
        rows: The rows to learn from, by default all.
    """
    rng, regulariser = np.random.default_rng(seed), regulariser or Regulariser()
    rows = np.arange(len(problem.x)) if rows is None else rows
    prices = np.ones(problem.x.d) if regulariser.prices is None else regulariser.prices
    speeds = np.ones(problem.x.d)
    for start, stop in problem.x.spans:  # neighbouring ramps move together, and would overshoot
        speeds[start + 1 : stop] = max(stop - start - 1, 2) ** -0.5
    if widths is not None:
        # Where few neurons survive, the rest of the width would only cost time.
        room = [
            min(w, (2 * k // WIDTH + 1) * WIDTH)
            for w, k in zip(widths, network.spec.widths, strict=True)
        ]
        wider = tuple(map(max, room, network.spec.widths))
        promise = _promise(network, problem, rng.choice(rows, _PROBED_ROWS))
        network = widened(network, wider, problem.x, promise * (speeds == 1) / prices**2, rng)

    size = batch_rows(len(rows))
    dropped = rng.random((size + _SPARE_MASKS, sum(network.spec.widths))) < regulariser.dropout
    centre = np.zeros(problem.x.d) if regulariser.centre is None else regulariser.centre
    run = Run(
        order=_shuffles(rows, steps * size, rng),
        batch_size=size,
        rates=_rates(steps, regulariser.rate),
        masks=(~dropped / (1 - regulariser.dropout)).astype(np.float32),
        centre=centre,
        rate_factors=speeds if regulariser.rate_factors is None else regulariser.rate_factors,
        prices=prices,
        bias_price=regulariser.bias_price,
        output_penalty_factor=regulariser.output_penalty_factor,
        strength=lam / (problem.noise * math.sqrt(problem.n)),
        ridge=regulariser.ridge,
        weight_decay=regulariser.weight_decay,
        proximal_step=soft_threshold,
        signs=None,
    )
    start = _shifted(network.scaled(1 / problem.output_scale), centre)
    trained = (compiled if problem.device == "cpu" else general).train(start, problem, run)
    return without_dead(_shifted(trained.scaled(problem.output_scale), -centre))


def _shifted(network: Weights, centre: Floats) -> Weights:
    """Change the biases in place, so that the function stays when the features lose ``centre``."""
    for layer, (weight, bias) in zip(network.spec.layers, network.pairs, strict=True):
        if not layer.reads.start:
            bias += weight[:, : len(centre)] @ centre
    return network


def _promise(network: Weights, problem: Problem, rows: NDArray[np.intp]) -> Floats:
    """Score each feature by its correlation with the residuals. Noise gets about 6.

    Among thousands of features, a neuron drawn blindly would seldom read one that matters.
    """
    x = problem.x[rows].dense()
    residuals = problem.residuals(network.predict(x), rows)
    x, residuals = x - x.mean(axis=0), residuals - residuals.mean(axis=0)
    scores = (x.T @ residuals) ** 2 / ((x**2).T @ residuals**2 + 1e-30)
    return 3 + scores.max(axis=1) ** 2


def _shuffles(rows: NDArray[np.intp], reads: int, rng: np.random.Generator) -> NDArray[np.intp]:
    """Return a few shuffles of the rows to go round. A new one for each epoch would cost time."""
    return np.concatenate([rng.permutation(rows) for _ in range(min(-(-reads // len(rows)), 4))])


def _rates(steps: int, peak: float | None) -> Floats:
    """Warm up, hold, and fall to zero. Short runs must travel as far as long ones."""
    step, peak = np.arange(steps), peak or min(max(3.2 / steps, 0.004), 0.05)
    return peak * np.minimum(np.minimum(1, (step + 1) / _WARM_UP), 2 * (1 - step / steps))
