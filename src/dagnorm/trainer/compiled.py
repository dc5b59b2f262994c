"""Proximal Adam for a two-layer network on the CPU, compiled. It does what `general` does.

The ReLUs lie in *blocks* of `WIDTH`. A block has one row of lanes for each input, then one for the
bias, then one for each output. A row of data reads only the rows of weights that its `Lookup`
names, so a category costs one and all the ramps of a column cost two.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numba
import numpy as np

from dagnorm.graph.compiled import kernel
from dagnorm.trainer.lanes import (
    WIDTH,
    larger,
    load,
    over_root,
    smaller,
    store,
    total,
    where_positive,
)
from dagnorm.trainer.losses import SIGMOID, SOFTMAX
from dagnorm.trainer.problem import BETAS, EPSILON, REFRESH, Float32s, Problem, Run
from dagnorm.trainer.weights import Array, Weights

_OPTIONS: dict[str, Any] = {"fastmath": True, "error_model": "numpy"}
_inlined = numba.njit(inline="always", **_OPTIONS)
_CACHE_LINE = 64


def train(network: Weights, problem: Problem, run: Run) -> Weights:
    """Return the network after the run."""
    (width,), d, x = network.spec.widths, network.spec.d, problem.x
    blocks = -(-width // WIDTH)
    weights, speeds, *scratch = _aligned(6, blocks, d + 1 + network.spec.outputs, WIDTH)
    weights[:], speeds[:] = _blocked(network, blocks), _blocked(run.speeds, blocks)
    offsets = network.pairs[1][1].astype(np.float32)
    prices = np.append(run.prices.pairs[0][0][0], 1).astype(np.float32)
    masks = np.zeros((len(run.masks), blocks * WIDTH), np.float32)
    masks[:, :width] = run.masks
    # Workers may hold read-only maps, for which Numba would compile everything again.
    own = partial(np.require, requirements="CW")
    rows = own(x.index), own(x.value, np.float32), own(run.targets), problem.weights.astype("f4")
    spans = own(x.spans), x.line.astype(np.float32)
    plan = run.batches, run.rates, masks, speeds, prices
    numbers = problem.loss.link, float(run.strength), float(problem.base), float(run.decay)
    _train(weights, offsets, tuple(scratch), rows, spans, plan, *numbers)

    by_neuron = weights.transpose(0, 2, 1).reshape(blocks * WIDTH, -1)[:width]
    parts = by_neuron[:, :d], by_neuron[:, d], by_neuron[:, d + 1 :].T, offsets
    return network.like(np.concatenate([part.ravel() for part in parts], dtype=float))


def _aligned(*shape: int) -> Float32s:
    """Return zeros that start on a cache line, so that no row of lanes straddles a third."""
    memory = np.zeros(math.prod(shape) + _CACHE_LINE // 4, np.float32)
    return memory[-memory.ctypes.data % _CACHE_LINE // 4 :][: math.prod(shape)].reshape(shape)


def _blocked(network: Weights, blocks: int) -> Array:
    (weight, bias), (outer, _) = network.pairs
    by_neuron = np.zeros((blocks * WIDTH, weight.shape[1] + 1 + len(outer)), np.float32)
    by_neuron[: len(bias)] = np.column_stack([weight, bias, outer.T])
    return by_neuron.reshape(blocks, WIDTH, -1).transpose(0, 2, 1)


@_inlined
def _tabulate(weights: Array, table: Array, top: int, spans: Array, line: Array) -> None:
    """Write the value at each knot of each span, for the block whose first row is ``top``."""
    for span in range(len(spans)):
        start, stop = spans[span, 0], spans[span, 1]
        first = load(weights, top + start)
        level = first * 0
        for j in range(start + 1, stop):
            level = level - load(weights, top + j)
        store(table, top + start, level + first * line[start])
        for j in range(start + 1, stop):
            level = level + load(weights, top + j) * 2
            store(table, top + j, level + first * line[j])


@_inlined
def _untabulate(gradient: Array, top: int, spans: Array, line: Array) -> None:
    """Turn the gradient by the values at the knots into that by the weights."""
    for span in range(len(spans)):
        start, stop = spans[span, 0], spans[span, 1]
        passed = load(gradient, top + start)
        whole, first = passed, passed * line[start]
        for j in range(start + 1, stop):
            here = load(gradient, top + j)
            whole, first = whole + here, first + here * line[j]
        store(gradient, top + start, first)
        for j in range(start + 1, stop):
            here = load(gradient, top + j)
            store(gradient, top + j, whole - passed * 2)
            passed = passed + here


@_inlined
def _link(outputs: Array, link: int) -> None:
    """Turn the outputs into the targets that they expect."""
    least, one = np.float32(-30), np.float32(1)
    if link == SIGMOID:
        outputs[0] = one / (one + np.exp(-max(outputs[0], least)))
    elif link == SOFTMAX:
        highest, odds = outputs[0], np.float32(0)
        for k in range(len(outputs)):
            highest = max(highest, outputs[k])
        for k in range(len(outputs)):
            outputs[k] = np.exp(max(outputs[k] - highest, least))
            odds += outputs[k]
        for k in range(len(outputs)):
            outputs[k] /= odds


@partial(kernel, **_OPTIONS)
def _train(
    weights: Array,
    offsets: Array,
    scratch: Any,
    rows: Any,
    knots: Any,
    plan: Any,
    link: int,
    strength: float,
    base: float,
    decay: float,
) -> None:
    table, gradient, means, squares = scratch
    index, value, targets, row_weights = rows
    spans, line = knots
    batches, rates, masks, speeds, prices = plan
    (blocks, height, _), count, size = weights.shape, len(offsets), batches.shape[1]
    d, entries = height - 1 - count, index.shape[1]
    hidden, thresholds = (
        np.empty((blocks, WIDTH), np.float32),
        np.empty((2 * blocks, WIDTH), np.float32),
    )
    outputs, offset_state = np.empty(count, np.float32), np.zeros((3, count), np.float32)
    table[:] = weights

    for step in range(len(batches)):
        for block in range(blocks):
            top = block * height
            _tabulate(weights, table, top, spans, line)
            if step % REFRESH == 0:
                mass = gain = load(weights, top) * 0
                for j in range(height):
                    w = load(weights, top + j)
                    if j <= d:
                        mass = mass + larger(w, 0 - w) * prices[j]
                    else:
                        gain = gain + larger(w, 0 - w)
                store(thresholds, 2 * block, gain * (base * strength))
                store(thresholds, 2 * block + 1, mass * (base * strength))

        for i in range(size):
            row, mask = batches[step, i], (i + step) % len(masks) * blocks
            for k in range(count):
                outputs[k] = offsets[k]
            for block in range(blocks):
                top = block * height
                z = load(table, top + d)
                for e in range(entries):
                    z = z + load(table, top + index[row, e]) * value[row, e]
                z = larger(z, 0) * load(masks, mask + block)
                store(hidden, block, z)
                for k in range(count):
                    outputs[k] += total(z * load(table, top + d + 1 + k))
            _link(outputs, link)
            for k in range(count):
                outputs[k] = (outputs[k] - targets[row, k]) * row_weights[row] / np.float32(size)
                offset_state[0, k] += outputs[k]
            for block in range(blocks):
                top, h = block * height, load(hidden, block)
                slope = h * 0
                for k in range(count):
                    j = top + d + 1 + k
                    slope = slope + load(table, j) * outputs[k]
                    store(gradient, j, load(gradient, j) + h * outputs[k])
                slope = where_positive(h, slope) * load(masks, mask + block)
                store(gradient, top + d, load(gradient, top + d) + slope)
                for e in range(entries):
                    j = top + index[row, e]
                    store(gradient, j, load(gradient, j) + slope * value[row, e])

        rate = rates[step] * math.sqrt(1 - BETAS[1] ** (step + 1))
        unbias, shrink = 1 / (1 - BETAS[0] ** (step + 1)), 1 - rates[step] * decay
        for block in range(blocks):
            _untabulate(gradient, block * height, spans, line)
            for place in range(height):
                j = block * height + place
                g = load(gradient, j) + 1e-25  # keeps a dead weight's mean from going subnormal
                mean = load(means, j) * BETAS[0] + g * (1 - BETAS[0])
                square = load(squares, j) * BETAS[1] + (g * g + EPSILON**2) * (1 - BETAS[1])
                stride = over_root(load(speeds, j) * rate, square)
                reach = stride * load(thresholds, 2 * block + (place > d)) * prices[min(place, d)]
                w = load(weights, j) * shrink - stride * mean * unbias
                w = w - smaller(larger(w, 0 - reach), reach)
                store(gradient, j, 0)
                store(means, j, mean)
                store(squares, j, square)
                store(weights, j, w)
                store(table, j, w)
        for k in range(count):
            slope_k, mean_k, square_k = offset_state[0, k], offset_state[1, k], offset_state[2, k]
            mean_k = mean_k * BETAS[0] + slope_k * (1 - BETAS[0])
            square_k = square_k * BETAS[1] + (slope_k**2 + EPSILON**2) * (1 - BETAS[1])
            offset_state[0, k], offset_state[1, k], offset_state[2, k] = 0, mean_k, square_k
            stride_k = rate / math.sqrt(square_k)
            offset = offsets[k] * shrink - stride_k * mean_k * unbias
            offsets[k] = offset - min(max(offset, -stride_k * strength), stride_k * strength)
