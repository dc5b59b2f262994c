"""The one training routine: a run of proximal Adam on ``J``, from any starting network."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dagnorm._common.arrays import Floats
from dagnorm.tabular.training import compiled, general
from dagnorm.tabular.training.lanes import WIDTH
from dagnorm.tabular.training.monotone import weight_signs
from dagnorm.tabular.training.problem import Problem
from dagnorm.tabular.training.proximal import signed_soft_threshold, soft_threshold
from dagnorm.tabular.training.run import Run
from dagnorm.tabular.training.surgery import add_sparse_neurons, remove_dead_neurons
from dagnorm.tabular.training.weights import Weights

_SPARE_MASKS = 61
_PROBED_ROWS = 256


@dataclass(frozen=True, eq=False)
class RunOptions:
    """What a run does beyond minimising J. The default is nothing.

    Attributes:
        dropout: The share of ReLUs that are switched off for each row.
        rate: The highest learning rate. By default it follows from the number of steps.

    `Run` explains the other fields.
    """

    prices: Floats | None = None
    bias_price: float = 1.0
    output_penalty_factor: float = 1.0
    dropout: float = 0.0
    weight_decay: float = 0.0
    ridge: Floats | None = None
    centre: Floats | None = None
    rate_factors: Floats | None = None
    rate: float | None = None


def batch_rows(n: int) -> int:
    """Return the rows of one step. The compiled loop takes them in pairs."""
    return min(n + n % 2, 64 if n < 2000 else 128 if n < 20_000 else 256)


def steps_to_read_twice(n: int) -> int:
    """The last run takes at least so many steps, so that it uses all rows of a large table."""
    return 2 * n // batch_rows(n)


def descend(
    network: Weights,
    problem: Problem,
    lam: float,
    steps: int,
    seed: int,
    *,
    widths: tuple[int, ...] | None = None,
    rows: NDArray[np.intp] | None = None,
    options: RunOptions | None = None,
) -> Weights:
    """Train on from a network, and return it without its dead neurons.

    Args:
        widths: Add new neurons first, up to these. Without it none are added.
        rows: The rows to learn from, by default all.
    """
    rng, options, d = np.random.default_rng(seed), options or RunOptions(), problem.x.d
    rows = np.arange(len(problem.x)) if rows is None else rows
    prices = np.ones(d) if options.prices is None else options.prices
    if widths is not None:
        # Where few neurons survive, the rest of the width would only cost time.
        pairs = zip(widths, network.spec.widths, strict=True)
        wider = tuple(max(min(most, (2 * now // WIDTH + 1) * WIDTH), now) for most, now in pairs)
        chances = _residual_correlation(network, problem, rng.choice(rows, _PROBED_ROWS))
        chances = chances * (problem.x.ramp_counts == 0) / prices**2
        network = add_sparse_neurons(network, wider, problem.x, chances, rng)

    size = batch_rows(len(rows))
    kept = rng.random((size + _SPARE_MASKS, sum(network.spec.widths))) >= options.dropout
    signs = None if problem.directions is None else weight_signs(network, problem.directions, rng)
    run = Run(
        order=_shuffles(rows, steps * size, rng),
        batch_size=size,
        rates=_rates(steps, options.rate),
        masks=(kept / (1 - options.dropout)).astype(np.float32),
        centre=np.zeros(d) if options.centre is None else options.centre,
        # Neighbouring ramps move together, so at the full rate their sum would overshoot.
        rate_factors=np.maximum(problem.x.ramp_counts, 1) ** -0.5
        * (1 if options.rate_factors is None else options.rate_factors),
        prices=prices,
        bias_price=options.bias_price,
        output_penalty_factor=options.output_penalty_factor,
        strength=lam / (problem.noise * math.sqrt(problem.n)),
        ridge=np.zeros(d) if options.ridge is None else options.ridge,
        weight_decay=options.weight_decay,
        proximal_step=soft_threshold if signs is None else signed_soft_threshold,
        signs=signs,
    )
    start = _shifted(network.scale_outputs(1 / problem.output_scale), run.centre)
    trained = (compiled if problem.device == "cpu" else general).train(start, problem, run)
    return remove_dead_neurons(_shifted(trained.scale_outputs(problem.output_scale), -run.centre))


def _shifted(network: Weights, centre: Floats) -> Weights:
    """Change the biases in place, so that the function stays when the features lose ``centre``."""
    for layer, (weight, bias) in zip(network.spec.layers, network.pairs, strict=True):
        if not layer.reads.start:
            bias += weight[:, : len(centre)] @ centre
    return network


def _residual_correlation(network: Weights, problem: Problem, rows: NDArray[np.intp]) -> Floats:
    """Score each feature by its correlation with the residuals. Pure noise gets about 6.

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
    """Return the learning rate of each step. It rises from zero at first, and falls to zero."""
    done = np.arange(steps) / steps
    if peak is not None:
        return peak * np.minimum(20 * (done + 1 / steps), 1 - done)
    peak = min(max(3.2 / steps, 0.004), 0.05)  # a short run must travel as far as a long one
    return peak * np.minimum((done * steps + 1) / 10, 2 * (1 - done)).clip(max=1)
