"""The few linear maps that every op's symbol is made of. They act on stored tensors.

Each is linear in the masses ``x`` and in its non-negative weights ``w``. It has a transpose, a
gradient in the weights, and a max-plus form on logarithms for the heaviest paths.
"""

import math
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from dagnorm.network.position_classes import Indices, PositionClasses, Shape, stored_shape

_BLOCK = 2**20  # weights made non-negative at a time: no layer is ever copied whole
_THREAD = threading.local()


class Map:
    """The identity, and the interface of the others. Without weights, ``w`` is None."""

    sums = False  # an output may add up many inputs

    def forward(self, x: Tensor, w: Any) -> Tensor:
        return x

    def largest(self, x: Tensor, w: Any) -> Tensor:
        """Like `forward`, but a maximum takes the largest of its masses and not their sum."""
        return self.forward(x, w)

    def backward(self, gain: Tensor, w: Any) -> Tensor:
        return gain

    def weight_gain(self, x: Tensor, gain: Tensor) -> Tensor:
        raise NotImplementedError

    def weighted(self, gains: Tensor, w: Tensor) -> Tensor:
        """Multiply a result of `weight_gain` by ``abs(w)``, in place."""
        return gains.mul_(w)

    def heaviest(self, x: Tensor, w: Tensor | None) -> Tensor:
        return self.forward(x, None)


class Scale(Map):
    """An entrywise product that broadcasts, into a sum that may broadcast further."""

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


class Total(Map):
    """The sum over the full tensor: each stored entry counts once for each of its positions."""

    sums = True

    def __init__(self, axes: PositionClasses, device: torch.device) -> None:
        counts = np.ones(())
        for axis in axes:
            along = np.ones(1) if axis.count == axis.size else np.bincount(axis.classes)
            counts = np.multiply.outer(counts, along)
        self.counts, self.source = torch.as_tensor(counts, device=device), stored_shape(axes)

    def forward(self, x: Tensor, w: None) -> Tensor:
        return (x * self.counts).sum()

    def backward(self, gain: Tensor, w: None) -> Tensor:
        return (gain * self.counts).expand(self.source)

    def heaviest(self, x: Tensor, w: Tensor | None) -> Tensor:
        return x.max()


class View(Map):
    def __init__(self, source: Shape, target: Shape) -> None:
        self.source, self.target = source, target

    def forward(self, x: Tensor, w: None) -> Tensor:
        return x.reshape(self.target)

    def backward(self, gain: Tensor, w: None) -> Tensor:
        return gain.reshape(self.source)


class Transpose(Map):
    def __init__(self, order: Sequence[int]) -> None:
        self.order, self.inverse = list(order), np.argsort(order).tolist()

    def forward(self, x: Tensor, w: None) -> Tensor:
        return x.permute(self.order)

    def backward(self, gain: Tensor, w: None) -> Tensor:
        return gain.permute(self.inverse)


class Part(Map):
    """One stretch of a concatenation. The sweep does the joining."""

    def __init__(self, axis: int, start: int, length: int) -> None:
        self.where = axis, start, length

    def backward(self, gain: Tensor, w: None) -> Tensor:
        return gain.narrow(*self.where)


class Gather(Map):
    """Read the trailing axes through tables of shape (outputs, taps), where −1 reads nothing.

    The result is shaped (leading axes, all taps, outputs of each table).
    """

    def __init__(self, source: Shape, tables: Sequence[Indices], device: torch.device) -> None:
        lead = len(source) - len(tables)
        self.source, self.width = source, math.prod(source[lead:])
        index = np.zeros((1, 1), np.int64)
        for table, size in zip(tables, source[lead:], strict=True):
            outer, inner = index[:, None, :, None], table.T[None, :, None, :]
            index = np.where((outer < 0) | (inner < 0), -1, outer * size + inner)
            index = index.reshape(index.shape[0] * index.shape[1], -1)
        taps = [len(index)] if len(index) > 1 else []
        self.target = (*source[:lead], *taps, *(len(table) for table in tables))
        self.padded = bool((index < 0).any())
        index = np.where(index < 0, self.width, index).reshape(1, -1)
        self.index = torch.as_tensor(index, device=device).expand(math.prod(source[:lead]), -1)

    def forward(self, x: Tensor, w: None, nothing: float = 0.0) -> Tensor:
        rows = x.reshape(-1, self.width)
        rows = pad(rows, (0, 1), value=nothing) if self.padded else rows
        return rows.gather(1, self.index).view(self.target)

    def backward(self, gain: Tensor, w: None) -> Tensor:
        rows = gain.new_zeros(len(self.index), self.width + self.padded)
        rows.scatter_add_(1, self.index, gain.reshape(self.index.shape))
        return rows[:, : self.width].reshape(self.source)

    def heaviest(self, x: Tensor, w: Tensor | None) -> Tensor:
        return self.forward(x, None, -math.inf)


class WindowSum(Map):
    """Weighted sums along one axis, through a table. ``w`` is shaped (taps, outputs)."""

    sums = True

    def __init__(self, source: Shape, axis: int, table: Indices, device: torch.device) -> None:
        self.axis, self.taps = axis, table.T.shape
        self.rest = source[:axis] + source[axis + 1 :]
        self.gather = Gather((*self.rest, source[axis]), [table], device)

    def forward(self, x: Tensor, w: Tensor) -> Tensor:
        read = self.gather.forward(x.movedim(self.axis, -1), None)
        return (read.view(*self.rest, *self.taps) * w).sum(-2).movedim(-1, self.axis)

    def backward(self, gain: Tensor, w: Tensor) -> Tensor:
        spread = gain.movedim(self.axis, -1).unsqueeze(-2) * w
        return self.gather.backward(spread, None).movedim(-1, self.axis)

    def heaviest(self, x: Tensor, w: Tensor | None) -> Tensor:
        read = self.gather.heaviest(x.movedim(self.axis, -1), None).view(*self.rest, *self.taps)
        return (read if w is None else read + w).amax(-2).movedim(-1, self.axis)


class WindowMaximum(WindowSum):
    def largest(self, x: Tensor, w: Tensor) -> Tensor:
        read = self.gather.forward(x.movedim(self.axis, -1), None)
        return (read.view(*self.rest, *self.taps) * w).amax(-2).movedim(-1, self.axis)


class Contract(Map):
    """A grouped matrix product over one axis and the taps of the others: linear or convolution.

    ``w`` is read as (groups, outputs of a group, inputs of a group · taps). Unlike the other maps
    it may be signed and of any dtype, and is made non-negative block by block.
    """

    sums = True

    def __init__(
        self,
        source: Shape,
        axis: int,
        weights: Shape,
        groups: int,
        tables: Sequence[Indices],
        device: torch.device,
    ) -> None:
        self.axis, self.weights = axis, weights
        self.source = (source[axis], *source[:axis], *source[axis + 1 :])
        self.positions = tuple(len(table) for table in tables)
        depth = source[axis] // groups * math.prod(table.shape[1] for table in tables)
        self.matrix = (groups, math.prod(weights) // (groups * depth), depth)
        in_place = all(
            table.shape == (size, 1) and (table[:, 0] == np.arange(size)).all()
            for table, size in zip(tables, self.source[1:], strict=True)
        )
        self.gather = Map() if in_place else Gather(self.source, tables, device)

    def forward(self, x: Tensor, w: Tensor) -> Tensor:
        columns = self._columns(self.gather.forward(x.movedim(self.axis, 0), None))
        return self._joined([torch.bmm(block, columns) for _, block in self._blocks(w, x.dtype)])

    def backward(self, gain: Tensor, w: Tensor) -> Tensor:
        rows, total = self._rows(gain), None
        for part, block in self._blocks(w, gain.dtype):
            operands = block.mT, rows[:, part]
            total = torch.bmm(*operands) if total is None else total.baddbmm_(*operands)
        assert total is not None
        return self.gather.backward(total, None).reshape(self.source).movedim(0, self.axis)

    def weight_gain(self, x: Tensor, gain: Tensor) -> Tensor:
        columns = self._columns(self.gather.forward(x.movedim(self.axis, 0), None))
        return torch.bmm(self._rows(gain), columns.mT, out=_fresh(self.matrix, x)).view(
            self.weights
        )

    def heaviest(self, x: Tensor, w: Tensor | None) -> Tensor:
        columns = self._columns(self.gather.heaviest(x.movedim(self.axis, 0), None))
        if w is None:
            return self._joined([columns.amax(1, keepdim=True).expand(-1, self.matrix[1], -1)])
        columns = columns.mT.contiguous().unsqueeze(1)
        blocks = w.reshape(self.matrix).unsqueeze(2).split(max(1, _BLOCK // columns.numel()), 1)
        return self._joined([(block + columns).amax(-1) for block in blocks])

    def weighted(self, gains: Tensor, w: Tensor) -> Tensor:
        for part, block in self._blocks(w, gains.dtype):
            gains.view(self.matrix)[:, part].mul_(block)
        return gains

    def _blocks(self, w: Tensor, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
        """Yield some outputs and ``abs(w)`` for them, which the next block overwrites."""
        groups, outputs, depth = self.matrix
        w, step = w.reshape(self.matrix), max(1, _BLOCK // (groups * depth))
        scratch = _scratch((groups, min(step, outputs), depth), dtype, w.device)
        for start in range(0, outputs, step):
            part = slice(start, start + step)
            block = w if step >= outputs else w[:, part]
            into = scratch if block.shape == scratch.shape else scratch[:, : block.shape[1]]
            yield part, torch.abs(block, out=into) if w.dtype == dtype else into.copy_(block).abs_()

    def _columns(self, gathered: Tensor) -> Tensor:
        return gathered.reshape(self.matrix[0], self.matrix[2], -1)

    def _rows(self, gain: Tensor) -> Tensor:
        return gain.movedim(self.axis, 0).reshape(*self.matrix[:2], -1)

    def _joined(self, blocks: list[Tensor]) -> Tensor:
        joined = blocks[0] if len(blocks) == 1 else torch.cat(blocks, 1)
        return joined.reshape(-1, *self.positions).movedim(0, self.axis)


def _scratch(shape: Shape, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Lend this thread's 8 MiB. Fresh CPU memory costs more in page faults than a product does."""
    size = math.prod(shape)
    if device.type != "cpu" or size > _BLOCK:
        return torch.empty(shape, dtype=dtype, device=device)
    if not hasattr(_THREAD, "memory"):
        with torch.inference_mode(False):
            memory = torch.empty(_BLOCK, dtype=torch.float64, device=device)
            _THREAD.memory = {kind: memory.view(kind) for kind in (torch.float32, torch.float64)}
    return _THREAD.memory[dtype].as_strided(shape, (shape[1] * shape[2], shape[2], 1))


def _fresh(shape: Shape, like: Tensor) -> Tensor:
    """NumPy asks Linux for huge pages, which makes the first write to a large array far cheaper."""
    if like.device.type != "cpu":
        return like.new_empty(shape)
    return torch.from_numpy(np.empty(shape, f"f{like.element_size()}"))
