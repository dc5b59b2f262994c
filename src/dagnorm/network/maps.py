"""The few linear maps that every op's symbol is made of. They act on stored tensors.

Each is linear in the masses ``x`` and in its non-negative weights ``w``. It has a transpose, a
gradient in the weights, and a max-plus form on logarithms for the heaviest paths. The map of a
linear layer has a file of its own, ``contract``.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dagnorm.network.position_classes import PositionClasses, Shape, stored_shape
from dagnorm.network.readers import RowReader, RowView


class SymbolMap:
    """The identity, and the interface of the others. Without weights, ``w`` is None."""

    fan = 1  # the most inputs that one output adds up
    copies = True  # each output is one of the inputs, or that times its weight
    one_to_one = True  # and each input is used once

    def forward(self, x: Tensor, w: Any) -> Tensor:
        """Return the masses of the outputs, given those of the inputs."""
        return x

    def largest(self, x: Tensor, w: Any) -> Tensor:
        """Like `forward`, but a maximum takes the largest of its masses and not their sum."""
        return self.forward(x, w)

    def backward(self, gain: Tensor, w: Any) -> Tensor:
        """Apply the transpose: return the gains of the inputs, given those of the outputs."""
        return gain

    def weight_gain(self, x: Tensor, gain: Tensor) -> Tensor:
        """Return the derivative of ``gain · forward(x, w)`` in ``w``."""
        raise NotImplementedError

    def multiply_by_weights(
        self, gains: Tensor, w: Tensor, function: Callable[..., Tensor] = torch.abs
    ) -> Tensor:
        """Multiply a result of `weight_gain` by ``function(w)``, in place."""
        return gains.mul_(function(w))

    def heaviest(self, x: Tensor, w: Tensor | None) -> Tensor:
        """Like `forward` on logarithms, with the largest term in place of each sum."""
        return self.forward(x, None)


class Multiply(SymbolMap):
    """An entrywise product that broadcasts, into a sum that may broadcast further."""

    one_to_one = False

    def __init__(self, source: Shape, weights: Shape) -> None:
        self.source, self.weights = source, weights

    def forward(self, x: Tensor, w: Tensor | None) -> Tensor:
        return x if w is None else x * w

    def backward(self, gain: Tensor, w: Tensor | None) -> Tensor:
        return self.forward(gain, w).sum_to_size(self.source)

    def weight_gain(self, x: Tensor, gain: Tensor) -> Tensor:
        if not self.source:
            return x * gain.sum_to_size(self.weights)
        return (x * gain).sum_to_size(self.weights)

    def heaviest(self, x: Tensor, w: Tensor | None) -> Tensor:
        return x + (x.new_zeros(self.weights) if w is None else w)


class Total(SymbolMap):
    """The sum over the full tensor: each stored entry counts once for each of its positions."""

    copies = one_to_one = False

    def __init__(self, axes: PositionClasses, device: torch.device) -> None:
        counts = np.ones(())
        for axis in axes:
            along = np.ones(1) if axis.count == axis.size else np.bincount(axis.classes)
            counts = np.multiply.outer(counts, along)
        self.counts, self.source = torch.as_tensor(counts, device=device), stored_shape(axes)
        self.fan = math.prod(axis.size for axis in axes)

    def forward(self, x: Tensor, w: None) -> Tensor:
        return (x * self.counts).sum()

    def backward(self, gain: Tensor, w: None) -> Tensor:
        return (gain * self.counts).to(gain.dtype).expand(self.source)

    def heaviest(self, x: Tensor, w: Tensor | None) -> Tensor:
        return x.max()


class View(SymbolMap):
    """A reshape."""

    def __init__(self, source: Shape, target: Shape) -> None:
        self.source, self.target = source, target

    def forward(self, x: Tensor, w: None) -> Tensor:
        return x.reshape(self.target)

    def backward(self, gain: Tensor, w: None) -> Tensor:
        return gain.reshape(self.source)


class Transpose(SymbolMap):
    """A permutation of the axes."""

    def __init__(self, order: Sequence[int]) -> None:
        self.order, self.inverse = list(order), sorted(range(len(order)), key=order.__getitem__)

    def forward(self, x: Tensor, w: None) -> Tensor:
        return x.permute(self.order)

    def backward(self, gain: Tensor, w: None) -> Tensor:
        return gain.permute(self.inverse)


class Part(SymbolMap):
    """One operand of a concatenation. The sweep does the joining."""

    def __init__(self, axis: int, start: int, length: int) -> None:
        self.where = axis, start, length

    def backward(self, gain: Tensor, w: None) -> Tensor:
        return gain.narrow(*self.where)


class Gather(SymbolMap):
    """Pick positions along some axes."""

    one_to_one = False

    def __init__(
        self, source: Shape, target: Shape, axes: Sequence[int], reader: RowReader
    ) -> None:
        self.source, self.target, self.reader = RowView(source, axes), RowView(target, axes), reader
        self.copies = not reader.padded

    def forward(self, x: Tensor, w: Any, fill: float = 0.0) -> Tensor:
        return self.target.tensor([read for _, read in self.reader.read(self.source.rows(x), fill)])

    def backward(self, gain: Tensor, w: Any) -> Tensor:
        rows = self.target.rows(gain)
        return self.source.tensor([self.reader.spread(rows.shape[1], rows.__getitem__)])

    def heaviest(self, x: Tensor, w: Tensor | None) -> Tensor:
        return self.forward(x, None, -math.inf)


class WindowSum(SymbolMap):
    """Weighted sums along one axis. ``w`` is shaped (outputs, taps or 1, 1)."""

    copies = one_to_one = False

    def __init__(self, source: Shape, target: Shape, axis: int, reader: RowReader) -> None:
        self.source, self.target = RowView(source, [axis]), RowView(target, [axis])
        self.reader, self.fan = reader, reader.taps

    def forward(self, x: Tensor, w: Tensor | None) -> Tensor:
        return self._reduce_windows(x, 0, Tensor.mul_, w, torch.sum)

    def backward(self, gain: Tensor, w: Tensor | None) -> Tensor:
        rows = self.target.rows(gain).unsqueeze(1)

        def by_tap(part: slice) -> Tensor:
            return (rows[part] if w is None else rows[part] * w[part]).expand(-1, self.fan, -1)

        return self.source.tensor([self.reader.spread(rows.shape[2], by_tap)])

    def heaviest(self, x: Tensor, w: Tensor | None) -> Tensor:
        return self._reduce_windows(x, -math.inf, Tensor.add_, w, torch.amax)

    def _reduce_windows(
        self,
        x: Tensor,
        fill: float,
        weigh: Callable[[Tensor, Tensor], Tensor],
        w: Tensor | None,
        join: Callable[[Tensor, int], Tensor],
    ) -> Tensor:
        """Read each window with ``fill`` for padding, ``weigh`` its taps and ``join`` them."""
        parts = []
        for part, read in self.reader.read(self.source.rows(x), fill):
            read = read.view(len(read), self.fan, -1)
            parts.append(join(read if w is None else weigh(read, w[part]), 1))
        return self.target.tensor(parts)


class WindowMaximum(WindowSum):
    """A max pool along one axis. Its mass is the window's sum, unless the rule says ``largest``."""

    def largest(self, x: Tensor, w: None) -> Tensor:
        return self._reduce_windows(x, 0, Tensor.mul_, None, torch.amax)
