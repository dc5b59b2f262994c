"""Proximal Adam for a two-layer network on the CPU, compiled. It does what `general` does.

The ReLUs lie in *blocks* of `WIDTH`. A block has one row of lanes for each input, then one for the
bias, then one for each output. A row of data reads only the rows of weights that its `Lookup`
names, so a category costs one and all the ramps of a column cost two.
"""

from __future__ import annotations

import math
from typing import Any

import numba
import numpy as np

from dagnorm.graph.compiled import Kernel
from dagnorm.trainer.lanes import (
    WIDTH,
    call_gradient,
    larger,
    load,
    over_root,
    smaller,
    store,
    total,
    where_positive,
)
from dagnorm.trainer.problem import (
    BETAS,
    EPSILON,
    REFRESH,
    TINY,
    YOUNG,
    Float32s,
    Problem,
    Run,
    compiled_gradient,
)
from dagnorm.trainer.weights import Array, Weights

_OPTIONS: dict[str, Any] = {"fastmath": True, "error_model": "numpy"}
_inlined = numba.njit(inline="always", **_OPTIONS)
_CACHE_LINE = 64


def train(network: Weights, problem: Problem, run: Run) -> Weights:
    """Return the network after the run."""
    (width,), d, x = network.spec.widths, network.spec.d, problem.x
    blocks = -(-width // WIDTH)
    weights, table, *moments, speeds = _aligned(6, blocks, d + 1 + network.spec.outputs, WIDTH)
    weights[:] = table[:] = _blocked(network, blocks)
    speeds[:] = _blocked(run.speeds, blocks)
    state = weights, table, *moments, speeds, _aligned(blocks, run.batches.shape[1], WIDTH)
    offsets = network.pairs[1][1].astype(np.float32)
    prices = np.hstack([part[0] for part in run.prices.pairs[0]], dtype=np.float32)
    masks = np.zeros((len(run.masks), blocks * WIDTH), np.float32)
    masks[:, :width] = run.masks
    by_block = masks.reshape(-1, blocks, WIDTH).transpose(1, 0, 2).copy()
    targets, parameter = _own(problem.targets, "f4"), float(problem.loss.parameter)
    address = compiled_gradient(problem.loss.gradient).address(targets, targets, parameter)
    rows = _own(x.index), _own(x.value, "f4"), targets, _own(problem.weights / problem.noise, "f4")
    knots, plan = (_own(x.spans), _own(x.line, "f4")), (run.batches, run.rates, by_block, prices)
    numbers = run.strength, problem.base, run.decay, run.outer_pressure
    _train(
        state,
        offsets,
        rows,
        knots,
        plan,
        (address, parameter, problem.output_scale),
        *map(float, numbers),
    )

    by_neuron = weights.transpose(0, 2, 1).reshape(blocks * WIDTH, -1)[:width]
    parts = by_neuron[:, :d], by_neuron[:, d], by_neuron[:, d + 1 :].T, offsets
    return network.like(np.concatenate([part.ravel() for part in parts], dtype=float))


def _own(array: Array, dtype: str | None = None) -> Array:
    """Workers may hold read-only maps, for which Numba would compile everything again."""
    return np.array(array, dtype, order="C", copy=None if array.flags.writeable else True)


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
def _tabulate(weights: Array, table: Array, spans: Array, line: Array) -> None:
    """Write the value at each knot of each span of one block."""
    for span in range(len(spans)):
        start, stop = spans[span, 0], spans[span, 1]
        first = load(weights, start)
        level = first * 0
        for j in range(start + 1, stop):
            level = level - load(weights, j)
        store(table, start, level + first * line[start])
        for j in range(start + 1, stop):
            level = level + load(weights, j) * 2
            store(table, j, level + first * line[j])


@_inlined
def _untabulate(gradient: Array, spans: Array, line: Array) -> None:
    """Turn the gradient by the values at the knots into that by the weights."""
    for span in range(len(spans)):
        start, stop = spans[span, 0], spans[span, 1]
        passed = load(gradient, start)
        whole, first = passed, passed * line[start]
        for j in range(start + 1, stop):
            here = load(gradient, j)
            whole, first = whole + here, first + here * line[j]
        store(gradient, start, first)
        for j in range(start + 1, stop):
            here = load(gradient, j)
            store(gradient, j, whole - passed * 2)
            passed = passed + here


@_inlined
def _thresholds(weights: Array, into: Array, block: int, prices: Array, factor: float) -> None:
    """Write the threshold of each ReLU's incoming weights, and then that of its outgoing ones."""
    height = weights.shape[1]
    mass = gain = load(weights, 0) * 0
    for j in range(height):
        w = load(weights, block * height + j)
        if j < len(prices):
            mass = mass + larger(w, 0 - w) * prices[j]
        else:
            gain = gain + larger(w, 0 - w)
    store(into, 2 * block, gain * factor)
    store(into, 2 * block + 1, mass * factor)


@_inlined
def _forward(
    table: Array, index: Array, value: Array, masks: Array, hidden: Array, outputs: Array
) -> None:
    """Write one block's ReLUs for each row, and add its part to the outputs."""
    first_output = len(table) - outputs.shape[1]
    for i in range(len(index)):
        z = load(table, first_output - 1)
        for e in range(index.shape[1]):
            z = z + load(table, index[i, e]) * value[i, e]
        z = larger(z, 0) * load(masks, i)
        store(hidden, i, z)
        for k in range(outputs.shape[1]):
            outputs[i, k] += total(z * load(table, first_output + k))


@_inlined
def _backward(
    table: Array,
    index: Array,
    value: Array,
    masks: Array,
    hidden: Array,
    slopes: Array,
    gradient: Array,
) -> None:
    """Add up one block's gradient, given the slopes at the outputs."""
    first_output = len(table) - slopes.shape[1]
    by_bias = load(table, 0) * 0
    for i in range(len(index)):
        h = load(hidden, i)
        slope = h * 0
        for k in range(slopes.shape[1]):
            j = first_output + k
            slope = slope + load(table, j) * slopes[i, k]
            store(gradient, j, load(gradient, j) + h * slopes[i, k])
        slope = where_positive(h, slope) * load(masks, i)
        by_bias = by_bias + slope
        for e in range(index.shape[1]):
            store(gradient, index[i, e], load(gradient, index[i, e]) + slope * value[i, e])
    store(gradient, first_output - 1, by_bias)


@_inlined
def _gather(source: Array, rows: Array, into: Array) -> None:
    for i in range(len(rows)):
        row = np.uintp(rows[i])
        for e in range(into.shape[1]):
            into[i, e] = source[row, e]


def _loop(
    state: Any, offsets: Array, rows: Any, knots: Any, plan: Any,
    loss: Any, strength: float, base: float, decay: float, outer: float,
) -> None:  # fmt: skip
    weights, table, gradient, means, squares, speeds, hidden = state
    (all_index, all_value, all_targets, row_weights), (spans, line) = rows, knots
    batches, rates, masks, prices = plan
    address, parameter, output_scale = loss
    (blocks, height, _), count, size = weights.shape, len(offsets), batches.shape[1]
    index, value, targets = (
        all_index[:size].copy(),
        all_value[:size].copy(),
        all_targets[:size].copy(),
    )
    outputs, thresholds = np.empty_like(targets), np.empty((2 * blocks, WIDTH), np.float32)
    offset_means, offset_squares = np.zeros_like(offsets), np.zeros_like(offsets)

    for step in range(len(batches)):
        batch, first_mask = batches[step], step % (masks.shape[1] - size)
        _gather(all_index, batch, index)
        _gather(all_value, batch, value)
        _gather(all_targets, batch, targets)
        for i in range(size):
            for k in range(count):
                outputs[i, k] = offsets[k]
        for block in range(blocks):
            if step < YOUNG or step % REFRESH == 0:
                _thresholds(weights, thresholds, block, prices, base * strength)
            _tabulate(weights[block], table[block], spans, line)
            _forward(table[block], index, value, masks[block, first_mask:], hidden[block], outputs)
        for i in range(size):
            for k in range(count):
                outputs[i, k] *= output_scale
        call_gradient(address, outputs, targets, parameter)
        for i in range(size):
            share = row_weights[batch[i]] / np.float32(size)
            for k in range(count):
                outputs[i, k] *= share

        rate = rates[step] * math.sqrt(1 - BETAS[1] ** (step + 1))
        unbias, shrink = 1 / (1 - BETAS[0] ** (step + 1)), 1 - rates[step] * decay
        for block in range(blocks):
            own_masks = masks[block, first_mask:]
            _backward(
                table[block], index, value, own_masks, hidden[block], outputs, gradient[block]
            )
            _untabulate(gradient[block], spans, line)
            for place in range(height):
                j, outgoing = block * height + place, place >= len(prices)
                g = load(gradient, j) + TINY
                mean = load(means, j) * BETAS[0] + g * (1 - BETAS[0])
                square = load(squares, j) * BETAS[1] + (g * g + EPSILON**2) * (1 - BETAS[1])
                stride = over_root(load(speeds, j) * rate, square)
                threshold = load(thresholds, 2 * block + outgoing)
                reach = stride * threshold * (outer if outgoing else prices[place])
                w = load(weights, j) * shrink - stride * mean * unbias
                w = w - smaller(larger(w, 0 - reach), reach)
                store(gradient, j, 0)
                store(means, j, mean)
                store(squares, j, square)
                store(weights, j, w)
                store(table, j, w)
        for k in range(count):
            slope = outputs[:, k].sum()
            offset_means[k] += (slope - offset_means[k]) * (1 - BETAS[0])
            offset_squares[k] += (slope**2 + EPSILON**2 - offset_squares[k]) * (1 - BETAS[1])
            pace = rate / math.sqrt(offset_squares[k])
            offset = offsets[k] * shrink - pace * offset_means[k] * unbias
            offsets[k] = offset - min(max(offset, -pace * strength), pace * strength)


_train = Kernel(_loop, **_OPTIONS)
