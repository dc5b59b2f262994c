"""Which channels of a network must be removed together, and which parameters hold them.

Each output of a linear layer gets a new *label*, which travels with its values through activations,
pooling, reshaping and concatenation. Where two labels meet entry by entry, as in a residual sum,
they are joined. Each set of joined labels is one channel. Channel 0 is all that has to stay.
"""

import math
from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch

from dagnorm._common.arrays import Mask
from dagnorm.frontends.common import refusal
from dagnorm.network.constants import Constant, ancestry
from dagnorm.network.dag import Dag
from dagnorm.network.ops import (
    Concatenate,
    Convolution,
    Input,
    Linear,
    Maximum,
    Node,
    Permute,
    Reshape,
    Softmax,
    Stencil,
)
from dagnorm.network.windows import Indices

FIXED = 0  # the channel of everything that has to stay


@dataclass
class Layer:
    """A linear layer or a convolution, with the channel of each of its inputs and outputs."""

    node: Node
    inputs: Indices
    outputs: Indices

    @property
    def op(self) -> Linear | Convolution:
        return cast(Linear | Convolution, self.node.op)

    @property
    def groups(self) -> int:
        return self.op.groups if isinstance(self.op, Convolution) else 1

    @property
    def depthwise(self) -> bool:
        """Whether each input is a group of its own. Then the outputs carry the inputs' channels."""
        return self.groups > 1 and self.groups == len(self.inputs)

    @property
    def name(self) -> str:
        return self.node.path or ", ".join(self.op.weight.names)


class Channels:
    """The channels of a model's DAG, numbered from 1 to ``count − 1``."""

    layers: list[Layer]
    axes: dict[str, dict[int, Indices]]
    """For each tensor of the model and each of its axes, the channel of every entry."""
    left_whole: dict[str, str]
    """The layers whose outputs cannot be narrowed, each with the reason."""
    norms: dict[str, Indices]
    """The channels that each batch or instance norm reads, by the name of its module."""

    def __init__(self, dag: Dag, registered: Container[str]) -> None:
        """Only the ``registered`` tensors, a model's parameters and buffers, can be cut."""
        self._registered = registered
        self.layers, self.axes, self.left_whole = [], defaultdict(dict), {}
        self.norms = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._label_count = 1
        self._pairs: list[Indices] = []  # of labels that are one channel
        self._fixed: list[tuple[Indices, str]] = []  # labels that must stay, and why
        labels: dict[Node, Indices] = {}
        for node in dag.nodes:
            labels[node] = _compact(self._follow(node, [labels[n] for n in node.inputs]))
        ends = (n.inputs[0] if isinstance(n.op, Softmax) else n for n in dag.outputs)
        self._renumber([labels[node] for node in ends])

    def kept_shape(self, name: str, kept: Mask) -> tuple[int, ...]:
        """Return the shape that a tensor has when only some channels are kept."""
        shape = list(self.shapes[name])
        for axis, labels in self.axes[name].items():
            shape[axis] = int(kept[labels].sum(axis).max())
        return tuple(shape)

    def _follow(self, node: Node, inputs: list[Indices]) -> Indices:
        """Return the channel of each entry of a node, as an array that broadcasts to its shape."""
        op, shape = node.op, node.shape
        # Instance norm is traced as batch norm too. Both treat each channel by itself.
        normalises = node.call == "batch_norm" and len(inputs) == 1 and len(shape) > 1
        if normalises and inputs[0].size == inputs[0].shape[1]:
            self.norms[node.path] = np.broadcast_to(inputs[0].ravel(), shape[1])
            return self._entrywise(node, inputs)
        if isinstance(op, Linear | Convolution):
            return self._layer(node, op, inputs[0])
        if isinstance(op, Reshape):
            return np.broadcast_to(inputs[0], node.inputs[0].shape).reshape(shape)
        if isinstance(op, Permute):
            return inputs[0].transpose(op.order)
        if isinstance(op, Concatenate) and all(x.size == x.shape[op.axis] for x in inputs):
            sizes = (source.shape[op.axis] for source in node.inputs)
            parts = [np.broadcast_to(x.ravel(), n) for x, n in zip(inputs, sizes, strict=True)]
            return _along(np.concatenate(parts), op.axis, len(shape))
        if isinstance(op, Concatenate | Stencil | Maximum):
            windowed = list(op.taps) if isinstance(op, Maximum) else [op.axis]
            if all(x.shape[axis] == 1 for x in inputs for axis in windowed):
                return self._entrywise(node, inputs)
        elif op.entrywise or _is_product(node):
            return self._entrywise(node, inputs)
        if not isinstance(op, Input):
            reason = f"{node.call} needs all of the channels"
            self._fixed += [(labels, reason) for labels in inputs]
            for constant in op.constants:
                self._keep_whole(constant, reason)
        return _all_fixed(len(shape))

    def _entrywise(self, node: Node, inputs: list[Indices]) -> Indices:
        """Join the labels that meet in an entrywise op, and assign them to its constants."""
        rank = len(node.shape)
        inputs = [x.reshape(*[1] * (rank - x.ndim), *x.shape) for x in inputs]
        result = max(inputs, key=np.size, default=_all_fixed(rank))
        for labels, source in zip(inputs, node.inputs, strict=True):
            shape = *[1] * (rank - len(source.shape)), *source.shape
            if all(size > 1 for size, count in zip(shape, result.shape, strict=True) if count > 1):
                self._join(result, labels)
            else:  # an operand with a single channel, such as a spatial gate, meets every channel
                self._join(labels, np.array(FIXED))
        for constant in node.op.constants:
            own_rank = len(constant.shape)
            counts = result.shape[rank - own_rank :]
            axes = []
            for i, (size, count) in enumerate(zip(constant.shape, counts, strict=True)):
                if count > 1 and size > 1:
                    labels = self._labels_along(result, i - own_rank, size, node)
                    axes.append(_along(labels, i, own_rank))
                else:
                    axes.append(_all_fixed(own_rank))
            self._assign(constant, axes)
        return result

    def _layer(self, node: Node, op: Linear | Convolution, read: Indices) -> Indices:
        """Give a layer's outputs new labels, and assign both ends' labels to its weight."""
        axis = len(node.shape) - 1 if isinstance(op, Linear) else 1
        shape = op.weight.shape
        inputs = self._labels_along(read, axis, node.inputs[0].shape[axis], node)
        layer = Layer(node, inputs, self._new_labels(shape[0]))
        self.layers.append(layer)
        per_group = shape[0] // layer.groups
        if layer.depthwise:
            self._join(layer.outputs, inputs.repeat(per_group))
        columns = inputs.reshape(layer.groups, -1)
        if layer.groups > 1:  # each output reads the inputs of its own group
            columns = columns.repeat(per_group, 0)
        taps = [1] * (len(shape) - 2)
        axes = [layer.outputs.reshape(-1, 1, *taps), columns.reshape(*columns.shape, *taps)]
        self._assign(op.weight, axes + [_all_fixed(len(shape))] * len(taps))
        return _along(layer.outputs, axis, len(node.shape))

    def _new_labels(self, count: int) -> Indices:
        self._label_count += count
        return np.arange(self._label_count - count, self._label_count)

    def _labels_along(self, labels: Indices, axis: int, size: int, reader: Node) -> Indices:
        """Return the channel at each of the ``size`` positions along an axis."""
        if labels.size == labels.shape[axis]:
            return np.broadcast_to(labels.ravel(), size)
        self._fixed.append((labels, f"{reader.path or reader.call} mixes along another axis"))
        return np.full(size, FIXED)

    def _assign(self, constant: Constant, axes: Sequence[Indices]) -> None:
        """Note the channels along each axis of a constant, on the tensors that it is made of."""
        origin = constant.origin
        if math.prod(origin.shape) == 1:
            return
        sources = [c for c in origin.inputs if math.prod(c.shape) > 1]
        order = _axis_order(constant)
        entrywise = bool(sources) and all(_long_sizes(c) == _long_sizes(origin) for c in sources)
        # A tensor of the model is cut itself, and a computed one through what it is made of.
        can_cut = origin.name in self._registered if origin.name else entrywise
        if order is None or not can_cut:
            names = ", ".join(constant.names) or "a constant"
            reason = f"{names} cannot be cut: it is computed, rearranged or no parameter or buffer"
            self._fixed += [(labels, reason) for labels in axes]
            self._keep_whole(constant, reason)
            return
        single = [i for i in range(len(constant.shape)) if i not in order]
        for source in [origin] if origin.name else sources:
            long = [i for i, size in enumerate(source.shape) if size > 1]
            moved = [_all_fixed(len(source.shape))] * len(source.shape)
            for axis, own in zip(long, order, strict=True):
                labels = axes[own].transpose(*order, *single)
                sizes = dict(zip(long, labels.shape, strict=False))
                moved[axis] = labels.reshape([sizes.get(i, 1) for i in range(len(source.shape))])
            if source is origin:
                self._record(origin, {axis: moved[axis] for axis in long})
            else:
                self._assign(source, moved)

    def _record(self, tensor: Constant, axes: dict[int, Indices]) -> None:
        """Note the labels along a tensor's axes. Those of an earlier use are joined to them."""
        name = str(tensor.name)
        self.shapes[name] = tensor.shape
        for axis, labels in axes.items():
            sizes = [n if i == axis else labels.shape[i] for i, n in enumerate(tensor.shape)]
            labels = np.broadcast_to(labels, sizes)
            self._join(self.axes[name].setdefault(axis, labels), labels)

    def _keep_whole(self, constant: Constant, reason: str) -> None:
        """Fix every entry of the model's tensors that a constant is made of."""
        for tensor in ancestry([constant]):
            if tensor.name:
                label, rank = self._new_labels(1), len(tensor.shape)
                self._fixed.append((label, reason))
                self._record(tensor, {axis: label.reshape([1] * rank) for axis in range(rank)})

    def _join(self, first: Indices, second: Indices) -> None:
        """Make one channel of each pair of labels. The arrays broadcast."""
        self._pairs.append(np.stack(np.broadcast_arrays(first, second)).reshape(2, -1))

    def _renumber(self, outputs: list[Indices]) -> None:
        """Replace labels by channels: one number for all that were joined, 0 for all that stay."""
        from scipy.sparse import coo_array
        from scipy.sparse.csgraph import connected_components

        for labels in [np.array(FIXED), *outputs]:
            self._join(labels, np.array(FIXED))
        ends = np.hstack(self._pairs)
        links = coo_array((np.ones(ends.shape[1], bool), tuple(ends)), (self._label_count,) * 2)
        joined = connected_components(links, directed=False)[1]  # FIXED is found first, as 0
        reasons: dict[int, str] = {}
        for labels, reason in self._fixed:
            for channel in np.unique(joined[labels]):
                reasons.setdefault(channel, reason)
        reasons.pop(FIXED, None)  # that the model's inputs and outputs stay needs no notice
        stays = np.isin(joined, list(reasons))
        number = np.unique(np.where(stays, FIXED, joined), return_inverse=True)[1]
        self.count = int(number.max()) + 1
        for layer in self.layers:
            if blocked := [k for k in joined[layer.outputs] if k in reasons]:
                self.left_whole[layer.name] = reasons[blocked[0]]
            layer.inputs, layer.outputs = number[layer.inputs], number[layer.outputs]
        self.norms = {path: number[labels] for path, labels in self.norms.items()}
        for name, axes in self.axes.items():
            self.axes[name] = {axis: number[own] for axis, own in axes.items() if number[own].any()}


def _is_product(node: Node) -> bool:
    """Whether a node multiplies two values entry by entry, as a gate does."""
    return getattr(node.op, "reason", "") == refusal.PRODUCT and node.call.rstrip("_") == "mul"


def _axis_order(constant: Constant) -> list[int] | None:
    """Return the constant's axis for each axis of its origin that is longer than 1.

    It is None if the constant is more than a transposition of its origin.
    """
    origin, shape = constant.origin, constant.shape
    long = [i for i, size in enumerate(shape) if size > 1]
    if constant is origin:
        return long
    # Move the entries' indices as the entries were moved, and sort the axes by their stride.
    index = torch.arange(math.prod(origin.shape)).view(origin.shape)
    moved = constant.push_forward(index)
    order = sorted(long, key=lambda axis: -int(moved.select(axis, 1).flatten()[0]))
    same = torch.equal(moved.squeeze().permute([long.index(i) for i in order]), index.squeeze())
    return order if same else None


def _long_sizes(constant: Constant) -> list[int]:
    return [size for size in constant.shape if size > 1]


def _all_fixed(rank: int) -> Indices:
    return np.full([1] * rank, FIXED)


def _along(labels: Indices, axis: int, rank: int) -> Indices:
    """Shape a vector of labels so that it broadcasts along one axis."""
    return labels.reshape([-1 if i == axis else 1 for i in range(rank)])


def _compact(labels: Indices) -> Indices:
    """Keep one entry along each axis on which the channel does not change."""
    for axis in range(labels.ndim):
        first = labels.take([0], axis)
        labels = first if (labels == first).all() else labels
    return labels
