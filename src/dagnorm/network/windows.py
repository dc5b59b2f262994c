"""Which positions of an axis each output reads, in memory that does not grow with the kernel."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided
from numpy.typing import NDArray
from torch import Tensor

Indices = NDArray[np.int64]

ENTRIES_AT_ONCE = 2**21  # of a table, or of what is read through one


@dataclass(frozen=True, eq=False)
class Windows:
    """Output ``o`` reads ``line[o · stride + k · dilation]`` with its k-th tap. −1 reads nothing.

    A *tap* is one entry of a kernel, and ``width`` is their number. ``line`` lists the positions of
    the input, with −1 for padding. With a negative dilation the taps run backward.
    """

    line: Indices
    outputs: int
    width: int
    stride: int
    dilation: int = 1

    @classmethod
    def of_table(cls, table: Indices) -> "Windows":
        """Read through any table of shape (outputs, taps)."""
        outputs, width = table.shape
        return cls(table.ravel(), outputs, width, width)

    @cached_property
    def table(self) -> Indices:
        """The position for each output and tap. It is a view: index it, and never copy it whole."""
        return self.over(self.line)

    @cached_property
    def padded(self) -> bool:
        return bool((self.line < 0).any())

    def over(self, line: NDArray[Any]) -> NDArray[Any]:
        """View an array with one entry for each of `line` as (outputs, taps)."""
        strides = self.stride * line.strides[0], abs(self.dilation) * line.strides[0]
        view = as_strided(line, (self.outputs, self.width), strides, writeable=False)
        return view if self.dilation > 0 else view[:, ::-1]

    def real_taps(self) -> Indices:
        """Return how many positions each output reads."""
        if not self.padded:
            return np.full(self.outputs, self.width)
        return self.over(self.line >= 0).sum(axis=1)

    def most_read(self, weights: NDArray[np.float64]) -> float:
        """Return the largest sum of ``weights``, which broadcast to the table, on one position."""
        weights = np.broadcast_to(weights, self.table.shape)
        sums = np.zeros(self.line.max() + 2)  # entry 0 collects the padding
        for part in blocks(self.outputs, self.width):
            sums += np.bincount(self.table[part].ravel() + 1, weights[part].ravel(), len(sums))
        return float(sums[1:].max(initial=0))

    def unfold(self, x: Tensor, axis: int, fill: float) -> Tensor:
        """View a tensor with the outputs along ``axis``, and their taps along a new last axis."""
        x = self._read_line(x, axis, fill)
        shape, strides = list(x.shape), list(x.stride())
        tap_stride = strides[axis] * self.dilation
        shape[axis] = self.outputs
        strides[axis] *= self.stride
        return x.as_strided((*shape, self.width), (*strides, tap_stride))

    def _read_line(self, x: Tensor, axis: int, fill: float) -> Tensor:
        """Return the entries of ``x`` at `line` along an axis, with ``fill`` for the padding."""
        real = np.flatnonzero(self.line >= 0)
        is_slice = (
            len(real) and (np.diff(real) == 1).all() and (np.diff(self.line[real]) == 1).all()
        )
        if is_slice:
            x = x.narrow(axis, int(self.line[real[0]]), len(real))
            if not self.padded:
                return x
            later_axes = [0, 0] * (x.ndim - 1 - axis)
            margins = int(real[0]), len(self.line) - 1 - int(real[-1])
            return torch.nn.functional.pad(x, [*later_axes, *margins], value=fill)
        if self.padded:  # −1 then picks this last entry
            x = torch.cat([x, torch.full_like(x.narrow(axis, 0, 1), fill)], axis)
        return x.index_select(axis, torch.as_tensor(self.line % x.shape[axis], device=x.device))


@lru_cache(maxsize=128)
def sliding(size: int, outputs: int, width: int, stride: int, before: int, gap: int) -> Windows:
    """Return the windows of a convolution or pool, padded by ``before`` and dilated by ``gap``."""
    line = np.arange((outputs - 1) * stride + (width - 1) * gap + 1) - before
    return Windows(np.where((line >= 0) & (line < size), line, -1), outputs, width, stride, gap)


def identity_windows(size: int) -> Windows:
    """Return the windows in which each output reads its own position."""
    return sliding(size, size, 1, 1, 0, 1)


@lru_cache(maxsize=128)
def spreading(size: int, outputs: int, width: int, stride: int, before: int, gap: int) -> Windows:
    """Return the windows of a transposed convolution."""
    line, between = np.divmod(np.arange(-(width - 1) * gap, outputs) + before, stride)
    inside = (between == 0) & (line >= 0) & (line < size)
    return Windows(np.where(inside, line, -1), outputs, width, 1, -gap)


def blocks(rows: int, width: int) -> Iterator[slice]:
    """Cut the rows of a table into runs that are small enough to hold."""
    step = max(1, ENTRIES_AT_ONCE // width)
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))
