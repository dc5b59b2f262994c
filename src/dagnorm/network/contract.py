"""The map of a linear layer or a convolution: one matrix product, where the time goes."""

import math
import threading
from collections.abc import Callable, Iterator
from typing import cast

import numpy as np
import torch
from torch import Tensor

from dagnorm.network.maps import SymbolMap
from dagnorm.network.position_classes import Shape
from dagnorm.network.readers import MeanReader, RowReader, RowView, TableReader, times_transposed
from dagnorm.network.windows import ENTRIES_AT_ONCE

_BLOCK = 2**20  # weights made non-negative at a time: no layer is ever copied whole
_SUMS_IN_CACHE = 2**18
_FEW_POSITIONS = 64  # below it a product is bound by memory, and smaller blocks stay in the cache
_THREAD = threading.local()


class Contract(SymbolMap):
    """A grouped matrix product over the channels on one axis and the taps of the others.

    ``w`` is read as (groups, outputs of a group, inputs of a group · taps). Unlike the other maps
    it may be signed and of any dtype, and is made non-negative block by block.
    """

    copies = one_to_one = False

    def __init__(
        self,
        source: Shape,
        target: Shape,
        axis: int,
        weights: Shape,
        groups: int,
        reader: RowReader,
    ) -> None:
        others = [i for i in range(len(source)) if i != axis]
        self.source, self.target = RowView(source, others), RowView(target, others)
        self.weights, self.groups, self.reader, self.taps = weights, groups, reader, reader.taps
        self.averages = isinstance(reader, MeanReader)
        self.channels, self.fan = source[axis], math.prod(weights[1:])
        self.matrix: Shape = (weights[0] // groups, self.fan)
        if groups > 1:
            self.matrix = (groups, *self.matrix)
        positions = self.target.matrix[0]
        block = _BLOCK // 4 if positions < _FEW_POSITIONS else _BLOCK
        pieces = math.ceil(math.prod(weights) / block)
        self.block_rows = math.ceil(self.matrix[-2] / pieces)
        self.depthwise = groups > 1 and groups == self.channels == weights[0] and self.taps > 1
        # With fewer outputs than channels, it is cheaper to multiply first and gather afterwards.
        self.multiplies_first = (
            isinstance(reader, TableReader)
            and groups == 1
            and self.taps > 1
            and weights[0] <= min(self.channels, 2 * positions)
            and reader.inputs <= positions <= ENTRIES_AT_ONCE // (self.taps * weights[0])
        )

    def forward(self, x: Tensor, w: Tensor) -> Tensor:
        if self.multiplies_first:
            by_tap = _transpose_rows(w.reshape(1, -1), w.numel() // self.taps).view(
                -1, self.channels
            )
            operands = self.source.rows(x), _apply_in_scratch(by_tap, x.dtype, torch.abs)
            return self.target.tensor([cast(TableReader, self.reader).multiply_and_sum(*operands)])
        runs = (read for _, read in self.reader.read(self.source.rows(x)))
        if self.depthwise:
            by_tap = w.reshape(self.channels, -1).T.contiguous().to(x.dtype).abs()
            return self.target.tensor([r.view(-1, *by_tap.shape).mul_(by_tap).sum(1) for r in runs])
        parts = []
        for read in runs:
            columns = self._columns(read)
            pieces = [times_transposed(columns, block) for _, block in self._blocks(w, x.dtype)]
            parts.append(
                self._merge_groups(pieces[0] if len(pieces) == 1 else torch.cat(pieces, -1))
            )
        return self.target.tensor(parts)

    def backward(self, gain: Tensor, w: Tensor) -> Tensor:
        rows = self._split_groups(self.target.rows(gain))

        def by_tap(run: slice) -> Tensor:
            total = None
            for part, block in self._blocks(w, gain.dtype):
                # Slicing has a cost, so skip it if one block and one run cover everything.
                whole = self.block_rows == self.matrix[-2] and run.stop is None
                piece = (rows if whole else rows[..., run, part]) @ block
                total = piece if total is None else total.add_(piece)
            assert total is not None
            return _transpose_rows(self._merge_groups(total), self.channels)

        return self.source.tensor([self.reader.spread(self.channels, by_tap)])

    def weight_gain(self, x: Tensor, gain: Tensor) -> Tensor:
        rows, total = self._split_groups(self.target.rows(gain)).mT, None
        for run, read in self.reader.read(self.source.rows(x)):
            operands = rows if run.stop is None else rows[..., run], self._columns(read)
            if total is None:
                product = torch.mul if len(read) == 1 else torch.matmul
                total = product(*operands, out=_allocate(self.matrix, x))
            else:
                total += torch.matmul(*operands)
        assert total is not None
        return total.view(self.weights)

    def heaviest(self, x: Tensor, w: Tensor | None) -> Tensor:
        parts = []
        for _, read in self.reader.read(self.source.rows(x), -math.inf):
            columns = self._columns(read).unsqueeze(-2)
            if w is None:
                best = columns.amax(-1).expand(*columns.shape[:-2], self.matrix[-2])
            else:
                best = _max_plus_product(columns, w.reshape(self.matrix).unsqueeze(-3))
            parts.append(self._merge_groups(best))
        return self.target.tensor(parts)

    def multiply_by_weights(
        self, gains: Tensor, w: Tensor, function: Callable[..., Tensor] = torch.abs
    ) -> Tensor:
        for part, block in self._blocks(w, gains.dtype, function):
            gains.view(self.matrix)[..., part, :].mul_(block)
        return gains

    def _blocks(
        self, w: Tensor, dtype: torch.dtype, function: Callable[..., Tensor] = torch.abs
    ) -> Iterator[tuple[slice, Tensor]]:
        """Yield some outputs and ``function(w)`` for them, which the next block overwrites."""
        w = w if w.shape == self.matrix else w.reshape(self.matrix)
        whole = self.block_rows == self.matrix[-2]
        for start in range(0, self.matrix[-2], self.block_rows):
            part = slice(start, start + self.block_rows)
            yield part, _apply_in_scratch(w if whole else w[..., part, :], dtype, function)

    def _columns(self, read: Tensor) -> Tensor:
        """Put what was read in the order of the weights."""
        return self._split_groups(_transpose_rows(read, self.taps))

    def _split_groups(self, rows: Tensor) -> Tensor:
        """Reshape (positions, channels) to (groups, positions, channels of a group)."""
        if self.groups == 1:
            return rows
        return rows.reshape(len(rows), self.groups, -1).transpose(0, 1)

    def _merge_groups(self, rows: Tensor) -> Tensor:
        """Undo `_split_groups`."""
        return rows if self.groups == 1 else rows.transpose(0, 1).flatten(1)


def _max_plus_product(columns: Tensor, w: Tensor) -> Tensor:
    """Return ``(columns + w).amax(-1)``, for some outputs at a time.

    The sums reuse one small buffer. New memory for each would cost more in page faults.
    """
    outputs, step = w.shape[-2], max(1, _SUMS_IN_CACHE // columns.numel())
    dtype, (*positions, _, fan) = torch.result_type(columns, w), columns.shape
    columns = columns.contiguous()
    sums = columns.new_empty((*positions, min(step, outputs), fan), dtype=dtype)
    best = []
    for block in w.split(step, -2):
        best.append(torch.add(block, columns, out=sums[..., : block.shape[-2], :]).amax(-1))
    return torch.cat(best, -1)


def _transpose_rows(matrix: Tensor, outer: int) -> Tensor:
    """Read each row as a matrix of ``outer`` rows, and transpose that."""
    rows, width = matrix.shape
    if outer in (1, width):
        return matrix
    if matrix.is_cpu and matrix.dtype == torch.float32:  # four times as fast as a strided copy
        image = matrix.reshape(1, rows, 1, width).permute(0, 3, 1, 2)
        return torch.native_channel_shuffle(image, outer).permute(0, 2, 3, 1).reshape(rows, width)
    return matrix.reshape(rows, outer, -1).mT.reshape(rows, width)


def _apply_in_scratch(w: Tensor, dtype: torch.dtype, function: Callable[..., Tensor]) -> Tensor:
    """Return ``function(w)`` in ``dtype``. The next call overwrites the result."""
    into = _scratch(w, dtype)
    return function(w if w.dtype == dtype else into.copy_(w), out=into)


def _scratch(like: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a view of this thread's 16 MiB buffer. New memory would cost more in page faults."""
    shape = like.shape
    if not like.is_cpu or like.numel() > 2 * _BLOCK:
        return torch.empty(shape, dtype=dtype, device=like.device)
    if not hasattr(_THREAD, "memory"):
        with torch.inference_mode(False):
            memory = torch.empty(2 * _BLOCK, dtype=torch.float64, device=like.device)
            _THREAD.memory = {kind: memory.view(kind) for kind in (torch.float32, torch.float64)}
    # A transposed weight, as ONNX and ``x @ W`` give, is copied in its own order.
    inner = (1, shape[-2]) if like.stride(-2) == 1 else (shape[-1], 1)
    return _THREAD.memory[dtype].as_strided(shape, (shape[-2] * shape[-1], *inner)[-len(shape) :])


def _allocate(shape: Shape, like: Tensor) -> Tensor:
    """Return an empty tensor of the dtype and device of another.

    A large one comes from NumPy, which asks Linux for huge pages. Its first write is far cheaper.
    """
    if not like.is_cpu or math.prod(shape) < _BLOCK:
        return like.new_empty(shape)
    return torch.from_numpy(np.empty(shape, f"f{like.element_size()}"))
