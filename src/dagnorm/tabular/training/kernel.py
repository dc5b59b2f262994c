"""The compiled training loop. It takes the steps of `general`, on the blocks of `compiled`.

A row of data touches only the rows of weights that its `SparseFeatures` name. So a category costs
one row of lanes, and all the ramps of a column together cost two. The weights between ReLUs are
dense, and go through `_multiply`. Read `training_loop`, at the end, first.
"""

from __future__ import annotations

import math
from functools import cache
from typing import Any, NamedTuple

import numba
import numpy as np

from dagnorm._common.compiled import Kernel
from dagnorm.tabular.training.lanes import (
    WIDTH,
    call_gradient,
    larger,
    load,
    number,
    over_root,
    store,
    total,
    where_positive,
)
from dagnorm.tabular.training.proximal import ProximalStep
from dagnorm.tabular.training.run import (
    BETAS,
    DISTANCE_FLOOR,
    EPSILON,
    GRADIENT_FLOOR,
    THRESHOLD_REFRESH_STEPS,
    THRESHOLD_WARMUP_STEPS,
)
from dagnorm.tabular.training.weights import Array

# The loop allocates nothing, so it can do without Numba's reference counts.
_OPTIONS: dict[str, Any] = {
    "fastmath": True,
    "error_model": "numpy",
    "_nrt": False,
    "no_rewrites": True,
    "no_cfunc_wrapper": True,
}
# The parts are inlined, since one that stands alone rounds differently after it is cached.
_part = numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)
# Numba would compile `_multiply` again for each plain number that it is called with.
_ONE, _WIDTH = np.intp(1), np.intp(WIDTH)

CompiledLoss = tuple[int, float, float]
"""The address of the loss's compiled gradient, its parameter, and the scale of the outputs."""


class Block(NamedTuple):
    """The first row of each part of a block's weights, and the blocks of ReLUs that it reads."""

    start: int
    bias: int
    outgoing: int
    stop: int
    first_read: int
    reads: int


class State(NamedTuple):
    """The arrays of lanes that the loop works on."""

    weights: Array
    means: Array  # Adam's moments
    squares: Array
    signs: Array
    table: Array  # one block's weights, as values at the knots of the SparseFeatures
    gradient: Array  # one block's. Whoever reads it leaves zeros.
    values: Array  # of each block, on each row of the batch
    derivatives: Array  # of the loss, by those values
    masses: Array  # of the paths that end at each neuron, including its own ReLU
    gains: Array  # of the paths from each neuron to the outputs, also including its ReLU
    residuals: Array  # the outputs on each row of the batch, and then the loss's derivative by them


class Factors(NamedTuple):
    """A number for each row of weights, as `Run` describes them.

    For a row that reads a ReLU, the loop keeps that ReLU's mass in ``price``.
    """

    rate: Array
    price: Array
    ridge: Array
    shift: Array  # as in `Rows`


class Rows(NamedTuple):
    """The entries of a `SparseFeatures`, facts on its features, and each row's targets."""

    places: Array
    value: Array
    is_ramp: Array
    line: Array  # 1 for a feature outside the spans
    shift: Array  # each feature's centre, plus 1 for a ramp
    targets: Array
    weights: Array


class Schedule(NamedTuple):
    """The fields of a `Run` that hold for all weights, and the base of the path norm."""

    order: Array
    first_step: int
    rates: Array  # of the steps to take, from that one on
    masks: Array
    strength: float
    weight_decay: float
    base: float


@_part
def _block(blocks: Array, b: int) -> Block:
    return Block(blocks[b, 0], blocks[b, 1], blocks[b, 2], blocks[b, 3], blocks[b, 4], blocks[b, 5])


@_part
def _multiply(
    into: Array, rows: int, left: Array, row_step: int, inner_step: int, right: Array, inner: int
) -> None:
    """Add a matrix product to ``rows`` rows of lanes. The steps say how to walk along ``left``.

    Four rows are summed at once, so that each row of ``right`` is loaded once for all four.
    """
    for row in range(0, rows - 3, 4):
        a, b, c, d = load(into, row), load(into, row + 1), load(into, row + 2), load(into, row + 3)
        for k in range(inner):
            lanes, at = load(right, k), row * row_step + k * inner_step
            a = a + lanes * number(left, at)
            b = b + lanes * number(left, at + row_step)
            c = c + lanes * number(left, at + 2 * row_step)
            d = d + lanes * number(left, at + 3 * row_step)
        store(into, row, a)
        store(into, row + 1, b)
        store(into, row + 2, c)
        store(into, row + 3, d)
    for row in range(rows - rows % 4, rows):
        a = load(into, row)
        for k in range(inner):
            a = a + load(right, k) * number(left, row * row_step + k * inner_step)
        store(into, row, a)


@_part
def _tabulate(weights: Array, table: Array, rows: Rows) -> None:
    """Write the table that the stored entries multiply, and after it the bias.

    A ramp is −1 before its knot and 1 from there on. The table holds the rise by 2, and the bias
    takes the −1, as well as the centring of every feature.
    """
    bias = load(weights, len(rows.line))
    first = risen = bias * 0
    for j in range(len(rows.line)):
        weight = load(weights, j)
        if rows.is_ramp[j]:
            risen = risen + weight * 2
        else:
            first, risen = weight, weight * 0
        store(table, j, risen + first * number(rows.line, j))
        bias = bias - weight * number(rows.shift, j)
    store(table, len(rows.line), bias)


@_part
def _untabulate(gradient: Array, rows: Rows) -> None:
    """Turn the gradient by the table into that by the weights. The bias's part is added later."""
    by_first = by_rise = load(gradient, 0) * 0
    for j in range(len(rows.line) - 1, -1, -1):
        here = load(gradient, j)
        by_first = by_first + here * number(rows.line, j)
        if rows.is_ramp[j]:
            by_rise = by_rise + here * 2
            store(gradient, j, by_rise)
        else:
            store(gradient, j, by_first)
            by_first = by_rise = here * 0


@_part
def _sweep(blocks: Array, relus: int, state: State, price: Array, base: float) -> None:
    """Compute the masses forwards and the gains backwards. A threshold is one times the other."""
    weights, masses, gains = state.weights, state.masses, state.gains
    for b in range(relus):
        block, mass = _block(blocks, b), load(masses, b) * 0
        for k in range(block.reads * WIDTH):
            price[block.bias + 1 + k] = number(masses, block.first_read * WIDTH + k)
        for j in range(block.start, block.outgoing):
            mass = mass + larger(load(weights, j), 0 - load(weights, j)) * price[j]
        store(masses, b, mass * base)
    for b in range(len(blocks)):
        store(gains, b, 0 if b < relus else 1)
    for b in range(relus - 1, -1, -1):
        block, gain = _block(blocks, b), load(gains, b)
        for j in range(block.outgoing, block.stop):
            gain = gain + larger(load(weights, j), 0 - load(weights, j))
        gain = gain * base
        store(gains, b, gain)
        for k in range(block.reads * WIDTH):
            w = load(weights, block.bias + 1 + k)
            gains[block.first_read + k // WIDTH, k % WIDTH] += total(larger(w, 0 - w) * gain)


@_part
def _forward(block: Block, b: int, state: State, batch: Rows) -> None:
    """Write the sums of one block's neurons, for each row of the batch."""
    table, sums, size = state.table, state.values[b], len(batch.places)
    entries = batch.places.shape[1] if block.start < block.bias else 0
    bias = load(state.weights, block.bias)
    if entries:
        _tabulate(state.weights[block.start :], table, batch)
        bias = load(table, len(batch.line))
    for i in range(0, size, 2):  # two rows at once, so that neither waits for its own last sum
        one, two = bias, bias
        for e in range(i * entries, (i + 1) * entries):
            one = one + load(table, number(batch.places, e)) * number(batch.value, e)
            e += entries
            two = two + load(table, number(batch.places, e)) * number(batch.value, e)
        store(sums, i, one)
        store(sums, i + 1, two)
    for j in range(block.reads):
        weights = state.weights[block.bias + 1 + j * WIDTH :]
        _multiply(sums, size, state.values[block.first_read + j], _WIDTH, _ONE, weights, _WIDTH)


@_part
def _outputs(
    blocks: Array, state: State, masks: Array, mask: int, batch: Rows, into: Array
) -> None:
    """Run the network on the batch, with the dropout factors from row ``mask`` on."""
    relus, size, outputs = len(masks), into.shape[0], into.shape[1]
    feeding = 0  # the first block that the outputs read
    for b in range(len(blocks)):
        block, values = _block(blocks, b), state.values[b]
        _forward(block, b, state, batch)
        if b < relus:
            feeding += block.outgoing == block.stop
            for i in range(size):
                store(values, i, larger(load(values, i), 0) * load(masks[b], mask + i))
    for k in range(outputs):
        for b in range(feeding, relus):
            store(state.table, b, load(state.weights, blocks[b, 2] + k))
        for i in range(size):
            terms = load(state.table, 0) * 0
            for b in range(feeding, relus):
                terms = terms + load(state.values, b * size + i) * load(state.table, b)
            own = number(state.values, ((relus + k // WIDTH) * size + i) * WIDTH + k % WIDTH)
            into[i, k] = total(terms) + own


@_part
def _backward(
    block: Block, b: int, state: State, masks: Array, mask: int, batch: Rows, residuals: Array
) -> None:
    """Write one block's gradient, and pass its derivatives on to the blocks that it reads."""
    gradient, values, derivatives = state.gradient, state.values[b], state.derivatives[b]
    size, outputs, bias = len(residuals), block.stop - block.outgoing, block.bias - block.start
    if b < len(masks):
        outgoing = block.outgoing
        _multiply(
            gradient[outgoing - block.start :], outputs, residuals, _ONE, outputs, values, size
        )
        _multiply(derivatives, size, residuals, outputs, _ONE, state.weights[outgoing:], outputs)
        for i in range(size):
            slope = where_positive(load(values, i), load(masks[b], mask + i))
            store(derivatives, i, load(derivatives, i) * slope)
    entries, by_bias = batch.places.shape[1] if bias else 0, load(gradient, bias)
    for i in range(size):
        derivative = load(derivatives, i)
        by_bias = by_bias + derivative
        for e in range(i * entries, (i + 1) * entries):
            j = number(batch.places, e)
            store(gradient, j, load(gradient, j) + derivative * number(batch.value, e))
    store(gradient, bias, by_bias)
    if entries:
        _untabulate(gradient, batch)
    for j in range(block.reads):
        source, at, transposed = block.first_read + j, 1 + j * WIDTH, state.table
        _multiply(
            gradient[bias + at :], _WIDTH, state.values[source], _ONE, _WIDTH, derivatives, size
        )
        for k in range(WIDTH):
            for lane in range(WIDTH):
                transposed[k, lane] = number(state.weights, (block.bias + at + lane) * WIDTH + k)
        _multiply(state.derivatives[source], size, derivatives, _WIDTH, _ONE, transposed, _WIDTH)


@_part
def _gather(rows: Rows, order: Array, first: int, batch: Rows) -> None:
    """Copy the rows of one step."""
    place = first % len(order)
    for i in range(len(batch.places)):
        row = np.uintp(order[place])
        place = place + 1 if place + 1 < len(order) else 0
        for e in range(rows.places.shape[1]):
            batch.places[i, e], batch.value[i, e] = rows.places[row, e], rows.value[row, e]
        for k in range(rows.targets.shape[1]):
            batch.targets[i, k] = rows.targets[row, k]
        batch.weights[i] = rows.weights[row] / len(batch.places)


@_part
def _residuals(state: State, relus: int, batch: Rows, loss: CompiledLoss, outputs: Array) -> None:
    """Overwrite the outputs with the loss's derivative, which the backward pass starts from."""
    (address, parameter, output_scale), (size, count) = loss, outputs.shape
    for i in range(size):
        for k in range(count):
            outputs[i, k] *= output_scale
    call_gradient(address, outputs, batch.targets, parameter)
    for j in range(len(state.derivatives) * size):
        store(state.derivatives, j, 0)
    for i in range(size):
        for k in range(count):
            outputs[i, k] *= batch.weights[i]
            state.derivatives[relus + k // WIDTH, i, k % WIDTH] = outputs[i, k]


@cache
def training_loop(proximal_step: ProximalStep) -> Kernel:
    """Return the loop with this step compiled into it. Every loss shares one loop."""

    def loop(
        blocks: Array,
        state: State,
        factors: Factors,
        rows: Rows,
        batch: Rows,
        schedule: Schedule,
        loss: CompiledLoss,
    ) -> None:
        masks, size, relus = schedule.masks, state.values.shape[1], len(schedule.masks)
        residuals = state.residuals
        for k in range(len(schedule.rates)):
            step = schedule.first_step + k
            if step < THRESHOLD_WARMUP_STEPS or step % THRESHOLD_REFRESH_STEPS == 0:
                _sweep(blocks, relus, state, factors.price, schedule.base)
            mask = step % (masks.shape[1] - size)
            _gather(rows, schedule.order, step * size, batch)
            _outputs(blocks, state, masks, mask, batch, residuals)
            _residuals(state, relus, batch, loss, residuals)

            # From the last block to the first: its gradient, Adam's step and the proximal step.
            rate = np.float32(schedule.rates[k] * math.sqrt(1 - BETAS[1] ** (step + 1.0)))
            unbias = np.float32(1 / (1 - BETAS[0] ** (step + 1.0)))
            shrink = np.float32(1 - schedule.rates[k] * schedule.weight_decay)
            for b in range(len(blocks) - 1, -1, -1):
                block = _block(blocks, b)
                _backward(block, b, state, masks, mask, batch, residuals)
                by_bias = load(state.gradient, block.bias - block.start)
                incoming = load(state.gains, b) * schedule.strength
                outgoing = load(state.masses, b) * schedule.strength
                for j in range(block.start, block.stop):
                    w, g = load(state.weights, j), load(state.gradient, j - block.start)
                    store(state.gradient, j - block.start, 0)
                    g = g - by_bias * number(factors.shift, j) + w * number(factors.ridge, j)
                    mean = load(state.means, j) * BETAS[0] + (g + GRADIENT_FLOOR) * (1 - BETAS[0])
                    square = load(state.squares, j) * BETAS[1]
                    square = square + (g * g + EPSILON**2) * (1 - BETAS[1])
                    stride = over_root(number(factors.rate, j) * rate, square)
                    threshold = incoming if j < block.outgoing else outgoing
                    distance = stride * threshold * number(factors.price, j) + DISTANCE_FLOOR
                    w = w * shrink - stride * mean * unbias
                    store(state.weights, j, proximal_step(w, distance, load(state.signs, j)))
                    store(state.means, j, mean)
                    store(state.squares, j, square)

    return Kernel(loop, **_OPTIONS)
