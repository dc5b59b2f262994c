"""For each tensor of a network, a bound on the Euclidean length of its change.

Each layer multiplies the length by at most its largest singular value. Tight Lipschitz bounds and
certified radii use this beside the path masses.
"""

import math
from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from dagnorm._common.magnitude import Magnitude
from dagnorm.network import singular
from dagnorm.network.devices import in_float64
from dagnorm.network.ops import Affine, Concatenate, Convolution, Linear, Node
from dagnorm.network.ops.linear import swap_channels
from dagnorm.network.query import MassQuery

_BUDGET = 10**11  # operations, shared equally among convolutions, for their finer bounds
_ROUNDING = 1 + 2.0**-48  # of the few products and roots at one node
_LEAST_FACTOR = 2.0**-200  # raising a factor to this is safe, and keeps products from underflow


class ChangeLengths:
    """How long a change can be at each node, given the length of that at each input.

    ``moves`` bounds the same change entry by entry, which caps each length.
    """

    def __init__(self, moves: MassQuery, starts: Mapping[Node, Magnitude]) -> None:
        self._moves, self._values = moves, moves.values
        nodes = moves.dag.nodes
        self._allowance = _BUDGET / max(1, sum(isinstance(n.op, Convolution) for n in nodes))
        self._readers: dict[Node, list[Node | None]] = defaultdict(list)  # None marks an output
        for node in nodes:
            for source in node.inputs:
                self._readers[source].append(node)
        for node in moves.dag.outputs:
            self._readers[node].append(None)
        self._lengths = dict(starts)
        self._folded: set[Node] = set()  # those that were merged into the layer before them
        moves.node_length(nodes[0])  # raises if a weight is not finite
        with moves.sweep_context():
            for node in nodes:
                if node not in self._lengths and node not in self._folded:
                    self._visit(node)

    def __getitem__(self, node: Node) -> Magnitude:
        return self._lengths[node]

    def _visit(self, node: Node) -> None:
        length: Magnitude | None
        if isinstance(node.op, Linear | Convolution):
            node, length = self._layer(node, node.op)
        elif (factors := node.op.lipschitz_factors(node, self._values)) is None:
            length = None
        else:
            pairs = zip(node.inputs, factors, strict=True)
            parts = [self[source] * float(in_float64(s).abs().max()) for source, s in pairs]
            power = 2 if isinstance(node.op, Concatenate) else 1
            length = sum((part**power for part in parts), Magnitude()) ** (1 / power)
        cap = self._moves.node_length(node)
        self._lengths[node] = _ROUNDING * (cap if length is None else min(length, cap))

    def _layer(self, node: Node, op: Linear | Convolution) -> tuple[Node, Magnitude]:
        """Take a layer together with the per-channel factors on both sides.

        Return the last node that was taken in, and its length.
        """
        axis = -1 if isinstance(op, Linear) else 1 - len(node.shape)
        groups = 1 if isinstance(op, Linear) else op.groups
        weight = in_float64(self._values[op.weight]).to(self._moves.device)
        kernel = weight.reshape(groups, -1, *weight.shape[1:])  # (groups, outputs, inputs, *taps)
        taps = [1] * (kernel.ndim - 3)
        factors = []

        start = node.inputs[0]
        while start not in self._folded:
            factor = self._channel_slopes(start, axis)
            if factor is None:
                break
            factors.append(factor.view(groups if factor.ndim else 1, 1, -1, *taps))
            start = start.inputs[0]

        end = node
        while len(self._readers[end]) == 1:
            (reader,) = self._readers[end]
            if reader is None or not isinstance(reader.op, Affine):
                break
            factor = self._channel_slopes(reader, axis)
            if factor is None:
                break
            factors.append(factor.view(groups if factor.ndim else 1, -1, 1, *taps))
            self._folded.add(reader)
            end = reader

        # Only the ratios between channels go into the kernel, so that it cannot overflow.
        size = Magnitude(1)
        for factor in factors:
            largest = float(factor.max())
            size *= largest * _ROUNDING
            if largest and factor.numel() > 1:
                kernel = kernel * (factor / largest).clamp(min=_LEAST_FACTOR)

        if isinstance(op, Linear):
            return end, self[start] * size * singular.largest_singular_value(kernel)
        return end, self[start] * size * self._convolution(node, op, kernel)

    def _channel_slopes(self, node: Node, axis: int) -> Tensor | None:
        """Return the slope of an entrywise node, if that is one number or one for each channel."""
        if not node.op.entrywise or [source.shape for source in node.inputs] != [node.shape]:
            return None
        factors = node.op.lipschitz_factors(node, self._values)
        assert factors is not None  # every entrywise op has them
        slope = in_float64(factors[0]).to(self._moves.device).abs()
        if slope.numel() == 1:
            return slope.reshape(())
        along = slope.ndim >= -axis and slope.shape[axis] == slope.numel()
        return slope.flatten() if along else None

    def _convolution(self, node: Node, op: Convolution, kernel: Tensor) -> Magnitude:
        """Return the least bound on a convolution's norm that costs no more than the allowance."""
        groups, outputs, inputs, *taps = kernel.shape
        before, after = node.inputs[0].shape[2:], node.shape[2:]
        rows, columns = outputs * math.prod(after), inputs * math.prod(before)
        small = groups * rows * columns <= singular.MOST_ENTRIES
        overlaps = math.prod(taps) > 1
        if overlaps and small and singular.cost(groups, rows, columns) <= self._allowance:
            return singular.largest_singular_value(_as_matrix(kernel, op, before))

        if op.output_padding is not None:  # a transpose has the same norm
            kernel = swap_channels(kernel.flatten(0, 1), groups).unflatten(0, (groups, -1))
            after = before
        axes = list(map(singular.KernelAxis, after, taps, op.stride, op.dilation))
        unfolded = singular.unfolded_bound(kernel, axes)
        fourier = singular.fourier_bound(kernel, axes, self._allowance) if overlaps else None
        return unfolded if fourier is None else min(unfolded, fourier)


def _as_matrix(kernel: Tensor, op: Convolution, sizes: tuple[int, ...]) -> Tensor:
    """Write a convolution out for each group. Each entry is a weight or zero, so none rounds."""
    which = np.zeros((1, 1), np.int64)  # the tap that joins an output to an input, or −1
    for table, size in zip((windows.table for windows in op.taps), sizes, strict=True):
        along = np.full((len(table), size + 1), -1)
        along[np.arange(len(table))[:, None], table] = np.arange(table.shape[1])
        outer, inner = which[:, None, :, None], along[None, :, None, :-1]
        which = np.where((outer < 0) | (inner < 0), -1, outer * table.shape[1] + inner)
        which = which.reshape(len(outer) * len(table), -1)
    matrix = torch.nn.functional.pad(kernel.flatten(3), (0, 1))[..., which]
    return matrix.transpose(2, 3).flatten(3).flatten(1, 2)
