"""Linear maps between flat vectors. They act on the last axis of an array of any shape."""

import math
from abc import ABC, abstractmethod
from functools import cached_property
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dagnorm._common.arrays import Floats

if TYPE_CHECKING:
    from scipy.sparse import sparray

Indices = NDArray[np.intp]
DenseOrSparse: TypeAlias = "Floats | sparray"

DENSE_ENTRIES = 2**17  # a matrix up to this size is faster written out, however sparse it is
_DECOMPOSED_ENTRIES = 2**21  # a larger matrix gets no singular value decomposition
_NORM_MARGIN = 1 + 1e-6  # covers the rounding of a computed norm
_SPARSE_COST = 16  # one stored entry takes as long as this many dense ones


class Map(ABC):
    """A matrix M with ``size`` rows. One product with it takes about ``cost`` multiplications."""

    size: int
    cost: int

    @abstractmethod
    def forward(self, x: Floats) -> Floats:
        """Return ``M x``."""

    @abstractmethod
    def backward(self, c: Floats) -> Floats:
        """Return ``c M``."""

    @property
    @abstractmethod
    def absolute(self) -> "Map":
        """The map whose entries are the absolute values of M's."""

    def rows(self, picks: Indices) -> Floats:
        """Return ``M[picks]``."""
        return self.backward(one_hot(picks, self.size))

    @cached_property
    def norm(self) -> float:
        """A bound on the spectral norm."""
        return self.norm_by_sums

    @cached_property
    def norm_by_sums(self) -> float:
        """A bound on the spectral norms of M and of `absolute`, by Schur's test."""
        columns = self.absolute.backward(np.ones((1, self.size)))
        return math.sqrt(columns.max() * self.absolute.forward(np.ones_like(columns)).max())


class Scale(Map):
    """A diagonal matrix."""

    def __init__(self, factor: Floats | float, size: int) -> None:
        self.factor, self.size, self.cost = factor, size, size

    def forward(self, x: Floats) -> Floats:
        return x * self.factor

    def backward(self, c: Floats) -> Floats:
        return c * self.factor

    @cached_property
    def absolute(self) -> Map:
        return Scale(np.abs(self.factor), self.size)


class Matrix(Map):
    """A dense or sparse matrix, applied to each of ``repeats`` equal parts of the vector."""

    def __init__(self, matrix: DenseOrSparse, repeats: int = 1) -> None:
        self.matrix, self.repeats, self.size = matrix, repeats, repeats * matrix.shape[0]
        self.dense = isinstance(matrix, np.ndarray)
        self.cost = repeats * matrix.size * (1 if self.dense else _SPARSE_COST)

    @classmethod
    def of_entries(
        cls,
        weights: ArrayLike,
        rows: Indices,
        columns: Indices,
        shape: tuple[int, int],
        dense: float = math.inf,
    ) -> "Matrix":
        """Build from entries, which add up where they coincide. A column of −1 is left out.

        ``dense`` lowers the size up to which a sparse matrix is written out.
        """
        from scipy.sparse import csr_array

        values, rows, columns = np.broadcast_arrays(weights, rows, columns)
        values, rows, columns = (part[columns >= 0] for part in (values, rows, columns))
        if math.prod(shape) > max(min(dense, DENSE_ENTRIES), _SPARSE_COST * len(values)):
            return cls(csr_array((values, (rows, columns)), shape))
        flat = np.bincount(rows * shape[1] + columns, values, math.prod(shape))
        return cls(flat.reshape(shape).astype(float, copy=False))

    @classmethod
    def of_weights(cls, weights: Floats, repeats: int) -> "Matrix":
        """Store a layer sparsely if it is large and nearly all zeros, as after pruning."""
        if weights.size <= max(DENSE_ENTRIES, 2 * _SPARSE_COST * int(np.count_nonzero(weights))):
            return cls(weights, repeats)
        from scipy.sparse import csr_array

        return cls(csr_array(weights), repeats)

    def forward(self, x: Floats) -> Floats:
        return _product(x, self.matrix.T)

    def backward(self, c: Floats) -> Floats:
        return _product(c, self.matrix)

    @cached_property
    def absolute(self) -> Map:
        return Matrix(abs(self.matrix), self.repeats)

    def rows(self, picks: Indices) -> Floats:
        return self.matrix[picks] if self.dense and self.repeats == 1 else super().rows(picks)

    @cached_property
    def norm(self) -> float:
        if self.dense and 0 < self.matrix.size <= _DECOMPOSED_ENTRIES:
            return float(np.linalg.norm(self.matrix, 2)) * _NORM_MARGIN
        return min(self.norm_by_sums, math.sqrt((self.matrix**2).sum()) * _NORM_MARGIN)


class Take(Map):
    """Copies the entries at ``positions`` from a vector of ``width``. Position −1 gives 0."""

    def __init__(self, positions: Indices, width: int) -> None:
        self.positions, self.width, self.size = positions, width, len(positions)
        self.cost, self._real = _SPARSE_COST * self.size, positions >= 0
        self._padded = not self._real.all()
        is_permutation = (
            self.size == width and not self._padded and np.bincount(positions).max() == 1
        )
        self._inverse = np.argsort(positions) if is_permutation else None

    def forward(self, x: Floats) -> Floats:
        taken = x.take(self.positions, axis=-1)
        return np.where(self._real, taken, 0) if self._padded else taken

    def backward(self, c: Floats) -> Floats:
        if self._inverse is not None:
            return c.take(self._inverse, axis=-1)
        return self._matrix.backward(c)

    @property
    def absolute(self) -> Map:
        return self

    @cached_property
    def _matrix(self) -> Matrix:
        return Matrix.of_entries(1.0, np.arange(self.size), self.positions, (self.size, self.width))


def one_hot(picks: Indices, size: int) -> Floats:
    """Return a row for each pick, with a 1 at that position."""
    rows = np.zeros((picks.size, size))
    rows[np.arange(picks.size), picks.ravel()] = 1
    return rows.reshape(*picks.shape, size)


def dot(rows: Floats, vectors: Floats) -> Floats:
    """Multiply rows shaped (regions, k, n) by each region's vector, shaped (regions, n)."""
    return (rows @ vectors[:, :, None])[:, :, 0]


def _product(x: Floats, matrix: DenseOrSparse) -> Floats:
    return (x.reshape(-1, matrix.shape[0]) @ matrix).reshape(*x.shape[:-1], -1)
