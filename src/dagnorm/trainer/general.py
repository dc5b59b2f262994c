"""Proximal Adam for any architecture, on NumPy or on a torch device."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from dagnorm.arrays import on_host
from dagnorm.trainer.problem import BETAS, EPSILON, REFRESH, TINY, YOUNG, Problem, Run
from dagnorm.trainer.spec import Layer
from dagnorm.trainer.weights import Array, Weights

_CELLS_AT_ONCE = 2**20


def train(network: Weights, problem: Problem, run: Run) -> Weights:
    """Return the network after the run."""
    if problem.device == "cpu":
        return network.like(
            _loop(network, problem, run, partial(np.array, dtype="f4")).astype(float)
        )
    import torch

    with torch.inference_mode():
        place = partial(torch.tensor, dtype=torch.float32, device=problem.device)
        return network.like(_loop(network, problem, run, place).cpu().double().numpy())


def _loop(network: Weights, problem: Problem, run: Run, place: Callable[..., Array]) -> Array:
    network, d = network.like(place(network.flat)), network.spec.d
    flat, speeds, prices = network.flat, place(run.speeds.flat), place(run.prices.flat)
    mean, square, size = flat * 0, flat * 0, run.batches.shape[1]
    masks = place(run.masks)
    at_once = max(_CELLS_AT_ONCE // (size * d), 1)
    for step, rate in enumerate(run.rates.tolist()):
        if step % at_once == 0:
            rows = run.batches[step : step + at_once].ravel()
            parts = problem.x[rows].dense(), problem.weights[rows, None] / (size * problem.noise)
            chunk = [place(part) for part in parts]
        if step < YOUNG or step % REFRESH == 0:
            priced = network.like(flat * prices).thresholds(problem.base)
            priced.pairs[-1][0][:] *= run.outer_pressure
            thresholds = priced.flat * prices * run.strength
        x, shares = (part[step % at_once * size :][:size] for part in chunk)
        rule = partial(_dropped, masks[step % (len(masks) - size) :][:size], d)
        values, slopes = network.forward(x, rule)
        outputs = on_host(values[:, -network.spec.outputs :]) * problem.output_scale
        residuals = place(problem.residuals(outputs, run.batches[step]))
        gradient = network.gradient(x, values, network.backward(residuals * shares, slopes)).flat
        mean += (gradient + TINY - mean) * (1 - BETAS[0])
        square += (gradient * gradient + EPSILON**2 - square) * (1 - BETAS[1])
        stride = speeds * (rate * math.sqrt(1 - BETAS[1] ** (step + 1))) / square**0.5
        flat *= 1 - rate * run.decay
        flat -= stride * mean / (1 - BETAS[0] ** (step + 1))
        reach = stride * thresholds
        flat -= flat.clip(-reach, reach)
    return flat


def _dropped(masks: Array, d: int, layer: Layer, inputs: Array) -> Array:
    return (inputs > 0) * masks[:, layer.neurons.start - d : layer.neurons.stop - d]
