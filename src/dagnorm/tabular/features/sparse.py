"""A matrix of features, stored as the few numbers that determine each row."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from dagnorm._common.arrays import Floats, Mask

RowIndex = slice | NDArray[np.intp] | Mask
ALL_ROWS = slice(None)
KnotCache = dict[tuple[object, ...], tuple[Floats, Floats]]
"""Weight matrices with their values at the knots, by the matrix's address and layout."""

_DENSE_ADVANTAGE = 12  # how many times faster a dense product handles an entry


@dataclass(frozen=True, eq=False)
class SparseFeatures:
    """A matrix of features. Row r has ``value[r, e]`` at feature ``index[r, e]``, and else zeros.

    The exception is a *span*, which holds the features of a number: first one that is linear in
    it, and then ramps, which rise from −1 to 1 one after another. Any weighted sum of those is
    piecewise linear, with as many knots as the span has features. So a row stores only the two
    coefficients that interpolate between the knots on either side of its number. Past the last
    knot they extrapolate, and one of them is negative.

    Attributes:
        spans: Where each span starts and stops, shaped (spans, 2).
        line: The value of its span's linear feature at each knot, and 0 outside the spans.
        knot_cache: Lets several batches share the work of `_at_knots`. The weights must not change
            while it is in use.
    """

    index: NDArray[np.uint16]
    value: NDArray[np.floating]
    spans: NDArray[np.int64]
    line: Floats
    knot_cache: KnotCache | None = None

    @property
    def d(self) -> int:
        """The number of features."""
        return len(self.line)

    @cached_property
    def ramp_counts(self) -> NDArray[np.int64]:
        """For each ramp, how many ramps its span has. Any other feature gets 0."""
        counts = np.zeros(self.d, np.int64)
        for start, stop in self.spans:
            counts[start + 1 : stop] = stop - start - 1
        return counts

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, rows: RowIndex) -> SparseFeatures:
        return replace(self, index=self.index[rows], value=self.value[rows])

    def dense(self) -> Floats:
        """Return the matrix shaped (rows, features), in the precision of ``value``."""
        features = self._scattered()
        for start, stop in self.spans:
            shares = features[:, start:stop]
            first = shares @ self.line[start:stop]
            shares[:, 1:] = 1 - 2 * shares[:, :-1].cumsum(axis=1)
            shares[:, 0] = first
        return features

    def __matmul__(self, weights: Floats) -> Floats:
        """Multiply the dense matrix by ``weights``, without forming it."""
        from scipy.sparse import csr_array

        at_knots = self._at_knots(weights)
        rows, entries = self.index.shape
        if self.d <= _DENSE_ADVANTAGE * entries:
            return self._scattered() @ at_knots
        starts = np.arange(rows + 1) * entries
        stored = self.value.ravel(), self.index.ravel().astype(np.int64), starts
        return csr_array(stored, shape=(rows, self.d)) @ at_knots

    def _at_knots(self, weights: Floats) -> Floats:
        """Turn the weights on each span's line and ramps into the values at its knots."""
        key = weights.ctypes.data, weights.shape, weights.strides
        if self.knot_cache is not None and key in self.knot_cache:
            return self.knot_cache[key][1]
        at_knots = np.array(weights, order="C")
        for start, stop in self.spans:
            ramps = weights[start + 1 : stop]
            at_knots[start:stop] = np.outer(self.line[start:stop], weights[start]) - ramps.sum(0)
            at_knots[start + 1 : stop] += 2 * ramps.cumsum(axis=0)
        if self.knot_cache is not None:
            # Keeping the weights alive stops another array from taking their address.
            self.knot_cache[key] = weights, at_knots
        return at_knots

    def _scattered(self) -> Floats:
        """Put each stored value at its index. A span still holds its two coefficients."""
        matrix = np.zeros((len(self), self.d), self.value.dtype)
        np.put_along_axis(matrix, self.index, self.value, axis=1)
        return matrix
