"""The one fit routine: a run of proximal Adam on equation 25, from any starting network."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from dagnorm.arrays import Floats
from dagnorm.trainer import compiled, general
from dagnorm.trainer.lanes import WIDTH
from dagnorm.trainer.problem import Problem, Regulariser, Run
from dagnorm.trainer.surgery import widened, without_dead
from dagnorm.trainer.weights import Weights

_WARM_UP = 10
_SPARE_MASKS = 61
_PROBED_ROWS = 256


def batch_rows(n: int) -> int:
    return min(n, 64 if n < 2000 else 128 if n < 20_000 else 256)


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
    keep_zeros: bool = False,
) -> Weights:
    """Train on from a network, and return it without its dead neurons.

    Args:
        widths: Add new neurons first, up to these. Without it none are added.
        rows: The rows to learn from, by default all.
        keep_zeros: Leave at zero the weights that are, though not the biases.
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

    # The network learns outputs of size 1, which suits one learning rate on every table.
    # That only scales J, and leaves its minimisers alone.
    unit = problem.output_scale
    batches = _batches(rows, steps, rng)
    shape = batches.shape[1] + _SPARE_MASKS, sum(network.spec.widths)
    dropped = rng.random(shape) < regulariser.dropout
    priced = _by_input(network, prices)
    priced.pairs[0][1][:] = regulariser.bias_price
    run = Run(
        batches=batches,
        rates=_rates(steps),
        speeds=_by_input(network, speeds, keep_zeros),
        prices=priced,
        masks=(~dropped / (1 - regulariser.dropout)).astype(np.float32),
        strength=lam / (problem.noise * math.sqrt(problem.n)),
        outer_pressure=regulariser.outer_pressure,
        decay=regulariser.decay,
    )
    fast = network.spec.architecture == "two_layer" and problem.device == "cpu" and dropped.size
    trained = (compiled if fast else general).train(network.scaled(1 / unit), problem, run)
    return without_dead(trained.scaled(unit))


def _promise(network: Weights, problem: Problem, rows: NDArray[np.intp]) -> Floats:
    """Score each feature by its correlation with the residuals. Noise gets about 6.

    Among thousands of features, a neuron drawn blindly would seldom read one that matters.
    """
    x = problem.x[rows].dense()
    residuals = problem.residuals(network.predict(x), rows)
    x, residuals = x - x.mean(axis=0), residuals - residuals.mean(axis=0)
    scores = (x.T @ residuals) ** 2 / ((x**2).T @ residuals**2 + 1e-30)
    return 3 + scores.max(axis=1) ** 2


def _batches(rows: NDArray[np.intp], steps: int, rng: np.random.Generator) -> NDArray[np.intp]:
    """Go round a few shuffles of the rows. A new one for each epoch would only cost time."""
    size = batch_rows(len(rows))
    shuffles = np.concatenate(
        [rng.permutation(rows) for _ in range(min(-(-steps * size // len(rows)), 4))]
    )
    return np.resize(shuffles, (steps, size))


def _rates(steps: int) -> Floats:
    """Warm up, hold, and fall to zero. Short runs must travel as far as long ones."""
    step, peak = np.arange(steps), min(max(3.2 / steps, 0.004), 0.05)
    return peak * np.minimum(np.minimum(1, (step + 1) / _WARM_UP), 2 * (1 - step / steps))


def _by_input(network: Weights, factors: Floats, keep_zeros: bool = False) -> Weights:
    """Return each input's factor at the weights that leave it, and 1 at all others."""
    spread = network.like(np.ones(network.spec.size))
    for layer, (weight, _), (current, _) in zip(
        network.spec.layers, spread.pairs, network.pairs, strict=True
    ):
        if not layer.reads.start:
            weight[:, : len(factors)] = factors
        if keep_zeros:
            weight *= current != 0
    return spread
