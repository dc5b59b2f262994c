"""Proximal Adam on the CPU, compiled: this file lays a network out for `kernel`, and back.

The neurons of each layer are cut into *blocks* of `WIDTH`, one neuron to a vector lane. A block's
weights are consecutive rows of lanes, in this order:

1. a row for each feature, if its layer reads the features;
2. a row of biases;
3. a row for each ReLU that it reads;
4. for a block of ReLUs that the outputs read, a row for each output.

The outputs are blocks too, and hold only their shortcuts and biases. Keeping the rest of their
weights with the ReLUs means that a single output wastes no lanes.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cache
from itertools import accumulate

import numpy as np

from dagnorm.tabular.losses.base import Float32s
from dagnorm.tabular.training.kernel import Block, Factors, Rows, Schedule, State, training_loop
from dagnorm.tabular.training.lanes import WIDTH
from dagnorm.tabular.training.problem import Gradient, Problem, compiled_gradient
from dagnorm.tabular.training.run import Run
from dagnorm.tabular.training.spec import NetworkSpec
from dagnorm.tabular.training.weights import Array, Weights

_CACHE_LINE = 64


def train(network: Weights, problem: Problem, run: Run) -> Weights:
    """Return the network after the run."""
    layout = _Layout(network.spec)
    weights = layout.pack(network, _aligned_zeros(layout.rows, WIDTH))
    signs = weights  # any array will do, where the proximal step reads no signs
    if run.signs is not None:
        signs = layout.pack(run.signs, _aligned_zeros(layout.rows, WIDTH))
    means, squares = _aligned_zeros(2, layout.rows, WIDTH)
    table, gradient = _aligned_zeros(2, layout.scratch_rows, WIDTH)
    values, derivatives = _aligned_zeros(2, len(layout.blocks), run.batch_size, WIDTH)
    masses, gains = _aligned_zeros(2, len(layout.blocks), WIDTH)
    residuals = _aligned_zeros(run.batch_size, network.spec.outputs)
    state = State(
        weights,
        means,
        squares,
        signs,
        table,
        gradient,
        values,
        derivatives,
        masses,
        gains,
        residuals,
    )
    is_ramp = problem.x.ramp_counts > 0
    is_in_span = is_ramp | np.roll(is_ramp, -1)
    rows = Rows(
        places=_writable(problem.x.index),
        value=_writable(problem.x.value, "f4"),
        is_ramp=is_ramp,
        line=np.where(is_in_span, problem.x.line, 1).astype("f4"),
        shift=(run.centre + is_ramp).astype("f4"),
        targets=_writable(problem.targets, "f4"),
        weights=_writable(problem.weights / problem.noise, "f4"),
    )
    batch = rows._replace(
        places=np.empty((run.batch_size, rows.places.shape[1]), np.uint16),
        value=np.empty((run.batch_size, rows.value.shape[1]), np.float32),
        targets=np.empty((run.batch_size, rows.targets.shape[1]), np.float32),
        weights=np.empty(run.batch_size, np.float32),
    )
    schedule = Schedule(
        order=_writable(run.order),
        first_step=0,
        rates=np.zeros(0),
        masks=layout.masks(run.masks),
        strength=float(run.strength),
        weight_decay=float(run.weight_decay),
        base=float(problem.base),
    )
    address = _address(problem.loss.gradient)
    loss = address, float(problem.loss.parameter), float(problem.output_scale)
    loop = training_loop(run.proximal_step)
    blocks, factors = np.array(layout.blocks), layout.factors(run, rows.shift)
    for first_step, rates in run.stretches():
        stretch = schedule._replace(first_step=first_step, rates=rates)
        loop(blocks, state, factors, rows, batch, stretch, loss)
    return layout.unpack(weights)


@cache
def _address(gradient: Gradient) -> int:
    outputs = np.zeros((1, 1), np.float32)
    return compiled_gradient(gradient).address(outputs, outputs, 0.0)


class _Layout:
    """Where each weight of a network lies among the rows of lanes."""

    def __init__(self, spec: NetworkSpec) -> None:
        self.spec, self.rows = spec, 0
        self.blocks: list[Block] = []
        self.neurons: list[tuple[int, slice]] = []  # each block's layer, and its neurons there
        counts = [math.ceil(layer.shape[0] / WIDTH) for layer in spec.layers]
        first_blocks, last = [0, *accumulate(counts)], len(spec.widths)
        for k, layer in enumerate(spec.layers):
            features = spec.d if k == 0 or spec.has_shortcuts else 0
            first_read = 0 if spec.has_shortcuts else first_blocks[max(k - 1, 0)]
            reads = first_blocks[k] - first_read if layer.relu else 0
            feeds_outputs = layer.relu and (spec.has_shortcuts or k == last - 1)
            for low in range(0, layer.shape[0], WIDTH):
                bias = self.rows + features
                outgoing = bias + 1 + reads * WIDTH
                stop = outgoing + spec.outputs if feeds_outputs else outgoing
                self.blocks.append(Block(self.rows, bias, outgoing, stop, first_read, reads))
                self.neurons.append((k, slice(low, min(low + WIDTH, layer.shape[0]))))
                self.rows = stop
        heights = (block.stop - block.start for block in self.blocks)
        self.scratch_rows = max(WIDTH, len(self.blocks), *heights)

    def pack(self, network: Weights, lanes: Float32s) -> Float32s:
        for part, place in self._parts(network, lanes):
            place[:] = part
        return lanes

    def unpack(self, lanes: Float32s) -> Weights:
        network = Weights(self.spec)
        for part, place in self._parts(network, lanes):
            part[:] = place
        return network

    def masks(self, masks: Float32s) -> Float32s:
        """Return the dropout factors of each block of ReLUs."""
        relus = [self._columns(k, own) for k, own in self.neurons if k < len(self.spec.widths)]
        by_block = _aligned_zeros(len(relus), len(masks), WIDTH)
        for block, own in zip(by_block, relus, strict=True):
            block[:, : own.stop - own.start] = masks[:, own]
        return by_block

    def factors(self, run: Run, feature_shifts: Float32s) -> Factors:
        """Spread the run's options over the rows of lanes that they concern."""
        rate, price = np.ones((2, self.rows), np.float32)
        ridge, shift = np.zeros((2, self.rows), np.float32)
        factors = Factors(rate, price, ridge, shift)
        for block, (k, _) in zip(self.blocks, self.neurons, strict=True):
            features = slice(block.start, block.bias)
            factors.price[block.outgoing : block.stop] = run.output_penalty_factor
            if block.start == block.bias:  # it reads no features
                continue
            factors.rate[features], factors.shift[features] = run.rate_factors, feature_shifts
            factors.price[features] = run.prices
            if k == len(self.spec.widths):  # a shortcut pays the L2 penalty or the path norm
                factors.price[features] *= run.ridge == 0
                factors.ridge[features] = run.ridge
        return factors

    def _parts(self, network: Weights, lanes: Float32s) -> Iterator[tuple[Array, Array]]:
        """Yield a view of each part of the network, and a view of its place among the lanes."""
        spec, output_weight = self.spec, network.pairs[-1][0]
        for block, (k, own) in zip(self.blocks, self.neurons, strict=True):
            weight, bias = network.pairs[k]
            rows = lanes[:, : own.stop - own.start]
            yield weight[own, : block.bias - block.start].T, rows[block.start : block.bias]
            yield bias[own], rows[block.bias]
            for j, source in enumerate(self.neurons[block.first_read :][: block.reads]):
                part = weight[own, self._columns(*source, spec.d - spec.layers[k].reads.start)].T
                yield part, rows[block.bias + 1 + j * WIDTH :][: len(part)]
            if block.outgoing < block.stop:
                columns = self._columns(k, own, spec.d - spec.layers[-1].reads.start)
                yield output_weight[:, columns], rows[block.outgoing : block.stop]

    def _columns(self, k: int, neurons: slice, shift: int = 0) -> slice:
        """Return the places of some of layer k's ReLUs among all ReLUs, plus a shift."""
        shift += sum(self.spec.widths[:k])
        return slice(neurons.start + shift, neurons.stop + shift)


def _writable(array: Array, dtype: str | None = None) -> Array:
    """Workers may hold read-only maps, for which Numba would compile everything again."""
    return np.array(array, dtype, order="C", copy=None if array.flags.writeable else True)


def _aligned_zeros(*shape: int) -> Float32s:
    """Return zeros that start on a cache line, so that no vector straddles two."""
    size, item_bytes = math.prod(shape), 4
    memory = np.zeros(size + _CACHE_LINE // item_bytes, np.float32)
    skipped = -memory.ctypes.data % _CACHE_LINE // item_bytes
    return memory[skipped : skipped + size].reshape(shape)
