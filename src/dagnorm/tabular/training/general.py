"""Proximal Adam in array operations, for a torch device. `compiled` takes the same steps."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from dagnorm._common.arrays import Floats, on_host
from dagnorm.tabular.training.problem import Problem
from dagnorm.tabular.training.run import (
    BETAS,
    DISTANCE_FLOOR,
    EPSILON,
    GRADIENT_FLOOR,
    THRESHOLD_REFRESH_STEPS,
    THRESHOLD_WARMUP_STEPS,
    Run,
)
from dagnorm.tabular.training.spec import LayerSpec
from dagnorm.tabular.training.weights import Array, Weights

_CELLS_AT_ONCE = 2**20


def train(network: Weights, problem: Problem, run: Run) -> Weights:
    """Return the network after the run."""
    if problem.device == "cpu":
        flat = _loop(network, problem, run, partial(np.array, dtype="f4"))
        return network.like(flat.astype(float))
    import torch

    with torch.inference_mode():
        place = partial(torch.tensor, dtype=torch.float32, device=problem.device)
        return network.like(_loop(network, problem, run, place).cpu().double().numpy())


def _loop(network: Weights, problem: Problem, run: Run, place: Callable[..., Array]) -> Array:
    rate_factors, prices, penalties, ridge = map(place, _per_weight(network, run))
    signs = place(0 if run.signs is None else run.signs.flat)
    network, d, size = network.like(place(network.flat)), network.spec.d, run.batch_size
    flat, masks = network.flat, place(run.masks)
    mean, square = flat * 0, flat * 0
    at_once = max(_CELLS_AT_ONCE // (size * d), 1)  # steps whose rows go to the device together
    for step, rate in _steps(run):
        if step % at_once == 0:
            rows = run.rows(step, min(at_once, run.steps - step))
            features = place(problem.x[rows].dense() - run.centre)
            row_shares = place(problem.weights[rows, None] / (size * problem.noise))
        if step < THRESHOLD_WARMUP_STEPS or step % THRESHOLD_REFRESH_STEPS == 0:
            thresholds = network.like(flat * prices).thresholds(problem.base).flat * penalties
        first = step % at_once * size
        x, shares = features[first : first + size], row_shares[first : first + size]
        first_mask = step % (len(masks) - size)
        dropout = partial(_relu_with_dropout, masks[first_mask : first_mask + size], d)

        activations = network.forward(x, dropout)
        outputs = on_host(activations.outputs) * problem.output_scale
        residuals = place(problem.residuals(outputs, run.rows(step))) * shares
        by_sums = network.backward(residuals, activations.slopes)
        gradient = network.gradient(activations.values, by_sums).flat

        # Adam's step, and then the proximal step.
        gradient += ridge * flat + GRADIENT_FLOOR
        mean += (gradient - mean) * (1 - BETAS[0])
        square += (gradient * gradient + EPSILON**2 - square) * (1 - BETAS[1])
        stride = rate_factors * (rate * math.sqrt(1 - BETAS[1] ** (step + 1))) / square**0.5
        flat *= 1 - rate * run.weight_decay
        flat -= stride * mean / (1 - BETAS[0] ** (step + 1))
        flat[:] = run.proximal_step(flat, stride * thresholds + DISTANCE_FLOOR, signs)
    return flat


def _steps(run: Run) -> Iterator[tuple[int, float]]:
    """Yield each step with its learning rate."""
    for first_step, rates in run.stretches():
        yield from enumerate(rates.tolist(), first_step)


def _per_weight(network: Weights, run: Run) -> list[Floats]:
    """Return each weight's rate factor, price, factor on its threshold, and L2 penalty."""
    spec, d = network.spec, network.spec.d
    rate_factors, prices = (network.like(np.ones(spec.size)) for _ in range(2))
    for k, layer in enumerate(spec.layers):
        if layer.reads_inputs:
            rate_factors.pairs[k][0][:, :d] = run.rate_factors
            prices.pairs[k][0][:, :d] = run.prices
    penalties, ridge = network.like(prices.flat * run.strength), Weights(spec)
    penalties.pairs[-1][0][:, d * spec.has_shortcuts :] *= run.output_penalty_factor
    if spec.has_shortcuts:
        penalties.pairs[-1][0][:, :d] *= run.ridge == 0
        ridge.pairs[-1][0][:, :d] = run.ridge
    return [one.flat for one in (rate_factors, prices, penalties, ridge)]


def _relu_with_dropout(masks: Array, d: int, layer: LayerSpec, inputs: Array) -> Array:
    return (inputs > 0) * masks[:, layer.neurons.start - d : layer.neurons.stop - d]
