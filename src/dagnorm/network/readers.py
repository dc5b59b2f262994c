"""Reading a stored tensor through windows, as a matrix with one row for each position.

Rows are copied whole, which is many times faster than picking entries. So that they are
contiguous, the sweep's tensors keep their channels last in memory.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dagnorm.network.position_classes import Reading, Shape
from dagnorm.network.windows import ENTRIES_AT_ONCE, blocks

_ALL = slice(None)
_WORTH_ONEDNN = 2**21  # multiplications


def channels_last(rank: int) -> list[int]:
    """Return the order of axes that moves axis 1 to the end."""
    return [0, *range(2, rank), 1] if rank > 1 else list(range(rank))


def extremes(values: Tensor) -> tuple[float, float]:
    """Return the least and the largest entry."""
    if not values.ndim:
        value = values.item()
        return value, value
    if not values.is_contiguous():  # aminmax would copy it
        values = values.permute(channels_last(values.ndim))
    least, most = torch.aminmax(values)
    return least.item(), most.item()


class RowView:
    """A shape as a matrix whose rows run over some of its axes, and columns over the others."""

    def __init__(self, shape: Shape, axes: Sequence[int]) -> None:
        order = [*axes, *(axis for axis in channels_last(len(shape)) if axis not in axes)]
        self.order = None if order == sorted(order) else order
        self.inverse = sorted(range(len(order)), key=order.__getitem__)
        self.shape = tuple([shape[axis] for axis in order])
        self.matrix = math.prod(self.shape[: len(axes)]), math.prod(self.shape[len(axes) :])

    def rows(self, x: Tensor) -> Tensor:
        """Return a tensor as the matrix."""
        x = x.permute(self.order) if self.order else x
        return x if self.shape == self.matrix else x.reshape(self.matrix)

    def tensor(self, parts: Sequence[Tensor]) -> Tensor:
        """Undo `rows`, for a matrix that is given in consecutive parts."""
        x = parts[0] if len(parts) == 1 else torch.cat(list(parts))
        x = x if self.shape == self.matrix else x.reshape(self.shape)
        return x.permute(self.inverse) if self.order else x


class RowReader:
    """Gives each output the rows that its taps read, side by side. This one reads its own row."""

    taps = 1
    padded = False

    def read(self, rows: Tensor, fill: float = 0.0) -> Iterator[tuple[slice, Tensor]]:
        """Yield runs of outputs, each with a matrix of shape (outputs, taps · columns)."""
        yield _ALL, rows

    def spread(self, columns: int, gains: Callable[[slice], Tensor]) -> Tensor:
        """Apply the transpose of `read` to the matrices that ``gains`` gives for its runs."""
        return gains(_ALL)


class TableReader(RowReader):
    """Reads through a table for each axis. A large index is made run by run, and never kept."""

    def __init__(self, sizes: Shape, readings: Sequence[Reading], device: torch.device) -> None:
        self.sizes, self.readings, self.device = sizes, readings, device
        self.positions = [len(reading.chosen) for reading in readings]
        self.inputs, self.outputs = math.prod(sizes), math.prod(self.positions)
        self.taps = math.prod(reading.table.shape[1] for reading in readings)
        self.padded = any(reading.padded for reading in readings)
        small = self.outputs * self.taps <= ENTRIES_AT_ONCE
        self._index = self._make_index(slice(0, self.outputs)) if small else None

    def read(self, rows: Tensor, fill: float = 0.0) -> Iterator[tuple[slice, Tensor]]:
        columns = rows.shape[1]
        if self.padded:
            rows = torch.constant_pad_nd(rows, (0, 0, 0, 1), fill)
        rows = rows.contiguous() if columns > 1 else rows[:, 0]
        for part, index in self._runs(columns):
            yield part, rows.index_select(0, index).view(-1, self.taps * columns)

    def spread(self, columns: int, gains: Callable[[slice], Tensor]) -> Tensor:
        total = None
        for part, index in self._runs(columns):
            rows = gains(part).reshape(-1, columns).squeeze(1)
            if total is None:  # its last row collects the padding
                total = rows.new_zeros(self.inputs + 1, *rows.shape[1:])
            total.index_add_(0, index, rows)
        assert total is not None
        return total[:-1].view(-1, columns)

    def multiply_and_sum(self, rows: Tensor, matrix: Tensor) -> Tensor:
        """Multiply the rows by a matrix with rows for each tap, and sum what the taps read."""
        products = times_transposed(torch.constant_pad_nd(rows, (0, 0, 0, 1)), matrix)
        pieces = products.view(-1, len(matrix) // self.taps).index_select(0, self._tap_index)
        return pieces.view(self.outputs, self.taps, -1).sum(1)

    @cached_property
    def _tap_index(self) -> Tensor:
        """For each output and tap, which product of an input row with a tap it needs."""
        assert self._index is not None
        taps = torch.arange(self.taps, device=self.device)
        return (self._index.view(-1, self.taps) * self.taps + taps).view(-1)

    def _runs(self, columns: int) -> Iterator[tuple[slice, Tensor]]:
        """Yield slices of the outputs that are small enough to read at once, with their index."""
        if self._index is not None and len(self._index) * columns <= ENTRIES_AT_ONCE:
            yield _ALL, self._index
            return
        for part in blocks(self.outputs, self.taps * columns):
            if self._index is None:
                yield part, self._make_index(part)
            else:
                yield part, self._index[part.start * self.taps : part.stop * self.taps]

    def _make_index(self, part: slice) -> Tensor:
        """Return the row for each tap of some outputs. Padding reads one row past the last."""
        places = np.unravel_index(np.arange(part.start, part.stop), self.positions)
        index, stride = None, self.inputs
        for (table, chosen, padded), at, size in zip(
            self.readings, places, self.sizes, strict=True
        ):
            stride //= size
            along = table[chosen[at]]
            along = np.where(along < 0, self.inputs, along * stride) if padded else along * stride
            index = along if index is None else index.reshape(len(at), -1, 1) + along[:, None]
        assert index is not None
        return torch.as_tensor(
            np.minimum(index, self.inputs, out=index).ravel(), device=self.device
        )


class MeanReader(RowReader):
    """Gives each class of outputs the mean of what its members read. See `class_means`."""

    def __init__(self, means: Sequence[NDArray[np.float64]], device: torch.device) -> None:
        joint: NDArray[np.floating] = np.ones((1, 1, 1))  # (outputs, taps, inputs) of all axes
        for along in means:
            joint = np.kron(joint, along)
        self.taps = joint.shape[1]
        matrix = torch.as_tensor(joint.reshape(-1, joint.shape[2]), device=device)
        self.matrix = {torch.float64: matrix, torch.float32: matrix.float()}

    def read(self, rows: Tensor, fill: float = 0.0) -> Iterator[tuple[slice, Tensor]]:
        yield _ALL, (self.matrix[rows.dtype] @ rows).view(-1, self.taps * rows.shape[1])

    def spread(self, columns: int, gains: Callable[[slice], Tensor]) -> Tensor:
        rows = gains(_ALL).reshape(-1, columns)
        return self.matrix[rows.dtype].T @ rows


def times_transposed(rows: Tensor, weights: Tensor) -> Tensor:
    """Return ``rows @ weights.mT``. On AMD's processors oneDNN is twice as fast as the BLAS."""
    if (
        rows.dtype is torch.float32
        and rows.is_cpu
        and weights.ndim == 2
        and len(rows) * weights.numel() >= _WORTH_ONEDNN
        and weights.is_contiguous()
        and (linear := _onednn_linear())
    ):
        return linear(rows, weights, None, "none", [], "")
    return rows @ weights.mT


@cache
def _onednn_linear() -> Callable[..., Tensor] | None:
    """Return oneDNN's operator, unless it is missing or the environment lets it drop bits."""
    try:
        linear = torch.ops.mkldnn._linear_pointwise.default
        probe = torch.eye(128, dtype=torch.float32, device="cpu")
        weights = probe * (1 + 2**-23)
        return linear if linear(probe, weights, None, "none", [], "").equal(weights) else None
    except (AttributeError, RuntimeError):
        return None
