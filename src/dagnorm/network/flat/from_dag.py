"""From a network's DAG to a program. Linear ops are read from their `Op.edges`."""

import math
from collections import Counter, defaultdict
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch

from dagnorm._common.arrays import Floats, on_host
from dagnorm._common.errors import DagnormError, UnsupportedModelError
from dagnorm.network import ops
from dagnorm.network.constants import Constant, Values, not_finite
from dagnorm.network.dag import Dag
from dagnorm.network.flat.curves import Curve, softmax
from dagnorm.network.flat.maps import DENSE_ENTRIES, Indices, Map, Matrix, Scale, Take
from dagnorm.network.flat.program import Program
from dagnorm.network.flat.steps import Maximum, Precision, Relu, Step, Sum, concatenate
from dagnorm.network.ops import InfiniteFill, Node
from dagnorm.network.ops.linear import swap_channels
from dagnorm.network.symbol import Factor

_LIMITS = {"sigmoid": (0, 1), "hardsigmoid": (0, 1), "tanh": (-1, 1)}
_MOST_KEPT = 2**21  # weights. A translation of up to so many is kept while they stay the same.


class Translated(NamedTuple):
    """A network's last step, and a copy of the weights that it was made from, if it is small."""

    output: Step
    weights: Values | None


def dag_program(dag: Dag, *, in_torch: bool = True) -> Program:
    """Return a program on all inputs and all outputs, each laid end to end.

    ``in_torch`` is False for a model that another runtime runs, such as an ONNX file.
    """
    return Program(translate(dag).output, precision_of(dag.dtype, in_torch=in_torch))


def translate(dag: Dag) -> Translated:
    """Translate a DAG with its current weights. For a small one that is a third of a bound."""
    values, kept = dag.values(), dag.cache.get(Translated)
    if kept and are_unchanged(kept.weights, values):
        return kept
    if sum(values[weight].numel() for weight in dag.weights) > _MOST_KEPT:
        return Translated(_Translation(dag, values).output, None)
    copies = {weight: values[weight].clone() for weight in dag.weights}
    dag.cache[Translated] = Translated(_Translation(dag, values | copies).output, copies)
    return dag.cache[Translated]


def are_unchanged(copies: Values, values: Values) -> bool:
    """Whether some weights still have the values of which these are copies."""
    return all(torch.equal(values[weight], copy) for weight, copy in copies.items())


def precision_of(dtype: torch.dtype, *, in_torch: bool = True) -> Precision:
    if dtype == torch.float64:
        return Precision(keeps_limits=in_torch)
    info = torch.finfo(dtype)
    # Only float16 is sure to keep its subnormal numbers. Others may flush them to zero.
    underflow = info.tiny * (info.eps if dtype == torch.float16 else 1)
    return Precision(info.eps / 2, underflow, info.max, keeps_limits=in_torch)


class _Translation:
    """Turns each node into a step. The result is ``output``."""

    def __init__(self, dag: Dag, values: Values) -> None:
        self.values, self.arrays = values, {w: on_host(values[w]) for w in dag.weights}
        self.readers = Counter([*(n for node in dag.nodes for n in node.inputs), *dag.outputs])
        self.window_terms: dict[object, int] = defaultdict(lambda: 1)
        for node in dag.nodes:  # the model sums a whole window, where we take an axis at a time
            if isinstance(node.op, ops.Stencil):
                self.window_terms[node.origin or node] *= node.op.taps.width
        self.blank: dict[Node, Floats] = {}  # above 0 at the infinite fill that a maximum ignores

        self.has_batch_axis_twice = any(node.shape[:2] == (1, 1) for node in dag.inputs)
        self.input = Step(sum(node.size for node in dag.inputs))
        steps, start = {}, 0
        for node in dag.inputs:
            steps[node] = self.input
            if len(dag.inputs) > 1:
                entries = start + np.arange(node.size)
                steps[node] = Sum.of(self.input, Take(entries, self.input.size))
            start += node.size
        for node in dag.nodes:
            if node not in steps:
                sources = [steps[source] for source in node.inputs]
                if not isinstance(node.op, ops.Activation) and not all(
                    np.isfinite(self.arrays[weight]).all() for weight in node.op.constants
                ):
                    raise not_finite(values, node.op.constants)
                steps[node] = self._step(node, sources)
                if self.blank or isinstance(node.op, InfiniteFill):
                    self._follow_blanks(node)
        self.output = concatenate([steps[node] for node in dag.outputs])

    def _step(self, node: Node, sources: list[Step]) -> Step:
        op = node.op
        if isinstance(op, ops.Reshape):
            return sources[0]
        if isinstance(op, ops.Activation):
            return Relu(sources[0]) if op.is_relu else self._curve(node, op, sources[0])
        if isinstance(op, ops.Maximum):
            return self._maximum(node, op, sources[0])
        if isinstance(op, ops.Softmax):
            if node.shape[op.axis] == 1 and self.has_batch_axis_twice:
                raise DagnormError(
                    "The model takes a softmax along an axis of length 1, which is always 1. Its "
                    "input's shape probably includes the batch axis: leave that out."
                )
            return softmax(sources[0], node.shape, op.axis, log=op.log)
        if op.nonlinear:
            raise UnsupportedModelError(f"There are no bounds over a box for {node.call}.")
        if isinstance(op, ops.Affine):
            return self._affine(node, op, sources)
        if isinstance(op, ops.Linear):
            weight = self.arrays[op.weight]
            matrix = Matrix.of_weights(weight, node.size // len(weight))
            return Sum.of(sources[0], matrix, weight.shape[1])
        if isinstance(op, ops.Convolution):
            convolution: Map = _Convolution(node, op, self.arrays[op.weight])
            if node.size * sources[0].size <= DENSE_ENTRIES:
                convolution = Matrix(convolution.rows(np.arange(node.size)))
            return Sum.of(sources[0], convolution, math.prod(op.weight.shape[1:]))
        terms = self.window_terms.get(node.origin or node, node.op.edge_count(node) // node.size)
        return Sum(node.size, self._from_edges(node, sources), 0 if op.copies else terms)

    def _affine(self, node: Node, op: ops.Affine, sources: list[Step]) -> Step:
        shift = self._spread(op.shift or 0.0, node)
        if any(source.size != node.size for source in sources):
            return Sum(node.size, self._from_edges(node, sources), len(sources), shift)
        if op.scales == (1,) and isinstance(layer := sources[0], Sum):
            is_layer = isinstance(node.inputs[0].op, ops.Linear | ops.Convolution)
            if is_layer and self.readers[node.inputs[0]] == 1:  # a bias joins its layer's sum
                return Sum(node.size, layer.parts, layer.terms + 1, shift)
        scales = [Scale(self._spread(scale, node), node.size) for scale in op.scales]
        parts: list[tuple[Step, Map]] = list(zip(sources, scales, strict=True))
        if not parts:  # a constant, which reads nothing from the input
            parts = [(self.input, Take(np.full(node.size, -1), self.input.size))]
        step = Sum(node.size, parts, len(parts) + 1, shift)
        if isinstance(op.shift, Constant) and (bias := op.shift.stands_for) in self.values:
            # Batch norm's shift is a difference, which the model rounds in its own type.
            sizes = np.abs(on_host(self.values[bias])).reshape(op.shift.shape)
            step.shift_terms += 2 * np.broadcast_to(sizes, node.shape).ravel()
        return step

    def _value(self, factor: Factor) -> Floats:
        return self.arrays[factor] if isinstance(factor, Constant) else np.asarray(factor)

    def _spread(self, factor: Constant | float, node: Node) -> Floats:
        """Return a factor's value for each entry of a node."""
        full = np.empty(node.shape)
        full[...] = self._value(factor)
        return full.ravel()

    def _from_edges(self, node: Node, sources: list[Step]) -> list[tuple[Step, Map]]:
        parts: list[tuple[Step, Map]] = []
        neurons = np.arange(node.size)
        for port, tails, factor, entries in node.op.edges(node, neurons):
            if port is None:
                continue
            source, weights = sources[port], self._value(factor)
            if node.op.copies:
                parts.append((source, Take(tails[:, 0], source.size)))
                continue
            weights = weights.ravel()[entries] if weights.ndim else weights
            shape = node.size, source.size
            parts.append((source, Matrix.of_entries(weights, neurons[:, None], tails, shape)))
        return parts

    def _curve(self, node: Node, op: ops.Activation, source: Step) -> Step:
        filled = [
            torch.tensor(self.arrays[a]) if isinstance(a, Constant) else a for a in op.arguments
        ]

        @torch.no_grad()
        def function(x: Floats) -> Floats:
            return op.function(torch.tensor(x), *filled).numpy()

        rule, channels = op.rule(*filled), np.broadcast_shapes(*(c.shape for c in op.constants))
        lipschitz, bend = (
            np.broadcast_to(np.abs(on_host(part)), channels) for part in (rule.lipschitz, rule.bend)
        )
        return Curve(
            source, function, lipschitz, bend, node.shape, _LIMITS.get(op.name), op.takes_exp
        )

    def _maximum(self, node: Node, op: ops.Maximum, source: Step) -> Step:
        table = next(op.edges(node, np.arange(node.size))).sources.T
        if node.inputs[0] in self.blank:
            table = np.where(self.blank[node.inputs[0]][table] > 0, -1, table)
        if not op.smallest:
            return Maximum(source, table)
        largest = Maximum(Sum.of(source, Scale(-1.0, source.size)), table)
        return Sum.of(largest, Scale(-1.0, largest.size))

    def _follow_blanks(self, node: Node) -> None:
        """Mark the entries of a node that hold an infinite fill, or were moved from one."""
        if isinstance(node.op, InfiniteFill):
            marks = self._spread(node.op.mask, node)
        elif node.op.nonlinear or self.blank.keys().isdisjoint(node.inputs):
            return
        else:
            marks = np.zeros(node.size)
        for port, tails, *_ in node.op.edges(node, np.arange(node.size)):
            if port is not None and (before := self.blank.get(node.inputs[port])) is not None:
                marks += (before[tails] * (tails >= 0)).sum(1)
        self.blank[node] = marks


class _Convolution(Map):
    """A convolution that is too large to write out as a matrix, run by PyTorch."""

    def __init__(self, node: Node, op: ops.Convolution, weight: Floats) -> None:
        self.node, self.op, self.weight, self.size = node, op, weight, node.size
        self.cost = 4 * node.size * weight[0].size  # slower than a matrix

    def forward(self, x: Floats) -> Floats:
        batch = torch.tensor(x).view(-1, *self.node.inputs[0].shape)
        y = self.op.compute(self.node, [batch], {self.op.weight: torch.from_numpy(self.weight)})
        return y.numpy().reshape(*x.shape[:-1], -1)

    def backward(self, c: Floats) -> Floats:
        op, weight = self.op, torch.from_numpy(self.weight)
        after = torch.from_numpy(np.require(c, requirements=["C", "W"])).view(
            -1, *self.node.shape[1:]
        )
        before = after.new_empty(len(after), *self.node.inputs[0].shape[1:])
        transposed = op.output_padding is not None
        gradient, _, _ = torch.ops.aten.convolution_backward(
            grad_output=after,
            input=before,
            weight=swap_channels(weight, op.groups) if transposed else weight,
            bias_sizes=None,
            stride=op.stride,
            padding=op.padding,
            dilation=op.dilation,
            transposed=transposed,
            output_padding=op.output_padding or (0,) * len(op.stride),
            groups=op.groups,
            output_mask=(True, False, False),  # only the input's gradient
        )
        return gradient.numpy().reshape(*c.shape[:-1], -1)

    @cached_property
    def absolute(self) -> Map:
        return _Convolution(self.node, self.op, np.abs(self.weight))

    @cached_property
    def norm(self) -> float:
        """It copies each entry at most once for each tap, and multiplies by the flat kernel."""
        kernel = Matrix(self.weight.reshape(len(self.weight), -1))
        return min(self.norm_by_sums, kernel.norm * math.sqrt(self.weight[0, 0].size))

    def rows(self, picks: Indices) -> Floats:
        """Write the kernels out, which is far cheaper than convolving rows of zeros."""
        edges = next(self.op.edges(self.node, picks.ravel()))
        rows = np.zeros((picks.size, self.node.inputs[0].size + 1))  # the last takes the padding
        rows[np.arange(picks.size)[:, None], edges.sources] = self.weight.ravel()[edges.entries]
        return rows[:, :-1].reshape(*picks.shape, -1)
