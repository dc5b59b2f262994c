"""Running a mean of deep networks on many rows, without multiplying by its zeros.

Each member's ReLUs read only their own member's, so the weights between two hidden layers are
block diagonal. With five members, at least four fifths of them are zero.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from dagnorm._common.arrays import Floats
from dagnorm.tabular.training.spec import INPUTS
from dagnorm.tabular.training.weights import Array, Weights


class BlockWeights(Weights):
    """The same network, on NumPy arrays alone. Its weights must not change while it is in use."""

    def __init__(self, network: Weights) -> None:
        super().__init__(network.spec, network.flat)
        self._matrices = {}
        for index, sources in enumerate(self.spec.sources):
            for source in sources.keys() - {INPUTS}:
                matrix = network.between(source, index)
                if len(blocks := _find_blocks(matrix)) > 1:
                    self._matrices[source, index] = _BlockDiagonal(matrix, blocks)

    def between(self, source: int, index: int) -> Array:
        return self._matrices.get((source, index)) or super().between(source, index)


@dataclass(frozen=True, eq=False)
class _BlockDiagonal:
    """A matrix that is zero outside its ``blocks``, which share no row or column."""

    matrix: Floats
    blocks: list[tuple[slice, slice]]

    __array_ufunc__ = None  # so that NumPy leaves `x @ self` to `__rmatmul__`

    @property
    def T(self) -> _BlockDiagonal:
        return _BlockDiagonal(self.matrix.T, [(columns, rows) for rows, columns in self.blocks])

    def __rmatmul__(self, x: Floats) -> Floats:
        product = np.zeros((len(x), self.matrix.shape[1]))
        for rows, columns in self.blocks:
            np.matmul(x[:, rows], self.matrix[rows, columns], out=product[:, columns])
        return product


def _find_blocks(matrix: Floats) -> list[tuple[slice, slice]]:
    """Return the rows and the columns of each block on the diagonal."""
    used, width = matrix != 0, matrix.shape[1]
    starts = np.where(used.any(axis=1), used.argmax(axis=1), width)
    stops = np.where(used.any(axis=1), width - used[:, ::-1].argmax(axis=1), 0)
    # A block ends where the rows so far stop before any later row starts.
    stop_so_far = np.maximum.accumulate(stops)
    start_from_here = np.minimum.accumulate(starts[::-1])[::-1]
    cuts = 1 + np.flatnonzero(stop_so_far[:-1] <= start_from_here[1:])
    return [
        (slice(first, end), slice(start_from_here[first], stop_so_far[end - 1]))
        for first, end in pairwise([0, *cuts, len(matrix)])
        if used[first:end].any()
    ]
