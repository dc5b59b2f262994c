"""The one training routine: a run of proximal Adam on ``J``, from any starting network."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dagnorm._common.arrays import Floats
from dagnorm.tabular.features.sparse import SparseFeatures
from dagnorm.tabular.losses import SquaredError
from dagnorm.tabular.training import compiled, general
from dagnorm.tabular.training.lanes import WIDTH
from dagnorm.tabular.training.monotone import weight_signs
from dagnorm.tabular.training.problem import Problem
from dagnorm.tabular.training.proximal import signed_soft_threshold, soft_threshold
from dagnorm.tabular.training.run import Run
from dagnorm.tabular.training.spec import NetworkSpec
from dagnorm.tabular.training.surgery import add_sparse_neurons, remove_dead_neurons
from dagnorm.tabular.training.weights import Weights

_SPARE_MASKS = 61  # rows of dropout masks beyond one batch, so that the steps get different ones
_PROBED_ROWS = 256  # show which features a new neuron should read
_BASE_CHANCE = 3  # is added to each feature's score there, so that any may be drawn
_MOST_SHUFFLES = 4
_BATCH_SIZES = ((2000, 64), (20_000, 128))  # (below this many rows, this batch size)
_LARGEST_BATCH = 256


@dataclass(frozen=True, eq=False)
class RunOptions:
    """What a run does beyond minimising J. The default is nothing.

    Attributes:
        dropout: The share of ReLUs that are switched off for each row.
        rate: The highest learning rate. By default it follows from the number of steps.

    `Run` explains the other fields.
    """

    prices: Floats | None = None
    output_penalty_factor: float = 1.0
    dropout: float = 0.0
    weight_decay: float = 0.0
    ridge: Floats | None = None
    centre: Floats | None = None
    rate_factors: Floats | None = None
    rate: float | None = None


def batch_rows(n: int) -> int:
    """Return the rows of one step. The compiled loop takes them in pairs."""
    for fewer_than, size in _BATCH_SIZES:
        if n < fewer_than:
            return min(n + n % 2, size)
    return _LARGEST_BATCH


def steps_to_read_twice(n: int) -> int:
    """Return the steps that read n rows twice. A last run takes at least these, to use all rows."""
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
    seconds: float = math.inf,
) -> Weights:
    """Train on from a network, and return it without its dead neurons.

    Args:
        widths: Add new neurons first, up to these. Without it none are added.
        rows: The rows to learn from, by default all.
        seconds: Take fewer steps, if they would take longer than this.
    """
    rng = np.random.default_rng(seed)
    options, d = options or RunOptions(), problem.x.d
    rows = np.arange(len(problem.x)) if rows is None else rows
    prices = np.ones(d) if options.prices is None else options.prices
    if widths is not None:
        wider = tuple(map(_grown_width, network.spec.widths, widths))
        # A new neuron reads no ramp, and prefers cheap features that go with the residuals.
        chances = _feature_scores(network, problem, rows, rng) / prices**2
        network = add_sparse_neurons(network, wider, problem.sample, chances, rng)

    # Neighbouring ramps move together, so at the full rate their sum would overshoot.
    rate_factors = np.maximum(problem.x.ramp_counts, 1) ** -0.5
    if options.rate_factors is not None:
        rate_factors = rate_factors * options.rate_factors

    size = batch_rows(len(rows))
    kept = rng.random((size + _SPARE_MASKS, sum(network.spec.widths))) >= options.dropout
    signs = None if problem.directions is None else weight_signs(network, problem.directions, rng)
    run = Run(
        order=_shuffles(rows, steps * size, rng),
        batch_size=size,
        steps=steps,
        seconds=seconds,
        peak_rate=options.rate,
        masks=(kept / (1 - options.dropout)).astype(np.float32),
        centre=np.zeros(d) if options.centre is None else options.centre,
        rate_factors=rate_factors,
        prices=prices,
        output_penalty_factor=options.output_penalty_factor,
        strength=lam / (problem.noise * math.sqrt(problem.n)),
        ridge=np.zeros(d) if options.ridge is None else options.ridge,
        weight_decay=options.weight_decay,
        proximal_step=soft_threshold if signs is None else signed_soft_threshold,
        signs=signs,
    )

    # The run works on centred features, and on outputs in units of their scale.
    network = network.scale_outputs(1 / problem.output_scale)
    _shift_biases(network, run.centre)
    train = compiled.train if problem.device == "cpu" else general.train
    network = train(network, problem, run).scale_outputs(problem.output_scale)
    _shift_biases(network, -run.centre)
    return remove_dead_neurons(network)


def load_trainer(device: str, *, monotone: bool) -> None:
    """Take one step on two rows, which compiles the training loop or reads it from the cache."""
    column = np.array([[0.0], [1.0]])
    x = SparseFeatures(np.zeros((2, 1), np.uint16), column, np.zeros((0, 2), np.int64), np.zeros(1))
    directions = np.ones(1) if monotone else None
    problem = Problem(x, column, np.ones(2), SquaredError(), 2, 1.0, device, directions)
    descend(Weights(NetworkSpec("two_layer", 1, (1,))), problem, lam=0, steps=1, seed=0)


def _grown_width(alive: int, limit: int) -> int:
    """Return the next multiple of `WIDTH` above twice the neurons that are alive, within a limit.

    Where few neurons survive, the rest of the width would only cost time.
    """
    wanted = (2 * alive // WIDTH + 1) * WIDTH
    return max(min(wanted, limit), alive)


def _shift_biases(network: Weights, centre: Floats) -> None:
    """Change the biases, so that the network gives on ``x - centre`` what it gave on ``x``."""
    for layer, (weight, bias) in zip(network.spec.layers, network.pairs, strict=True):
        if layer.reads_inputs:
            bias += weight[:, : len(centre)] @ centre


def _feature_scores(
    network: Weights, problem: Problem, rows: NDArray[np.intp], rng: np.random.Generator
) -> Floats:
    """Score each feature by its correlation with the residuals. Noise gets about 6, and a ramp 0.

    Among thousands of features, a neuron drawn blindly would seldom read one that matters.
    """
    is_scored = problem.x.ramp_counts == 0
    scores = np.where(is_scored, _BASE_CHANCE, 0.0)
    rows = rng.permutation(rows[rows < len(problem.sample)])[:_PROBED_ROWS]
    if len(rows):
        x = problem.sample[rows]
        residuals = problem.residuals(network.like(network.flat.astype(x.dtype)).predict(x), rows)
        x = x[:, is_scored]
        x, residuals = x - x.mean(axis=0), residuals - residuals.mean(axis=0)
        squares = (x.T @ residuals) ** 2 / ((x**2).T @ residuals**2 + 1e-30)
        scores[is_scored] += squares.max(axis=1) ** 2
    return scores


def _shuffles(rows: NDArray[np.intp], reads: int, rng: np.random.Generator) -> NDArray[np.intp]:
    """Return a few shuffles of the rows to go round. A new one for each epoch would cost time."""
    epochs = math.ceil(reads / len(rows))
    return np.concatenate([rng.permutation(rows) for _ in range(min(epochs, _MOST_SHUFFLES))])
