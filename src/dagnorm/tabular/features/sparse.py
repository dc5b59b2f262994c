"""A matrix of features, stored as the few numbers that determine each row."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from dagnorm._common.arrays import Floats, Mask

RowIndex = slice | NDArray[np.intp] | Mask
ALL_ROWS = slice(None)

_DENSE_ADVANTAGE = 5  # how many times faster a dense product handles an entry
_FEW_ROWS = 4  # up to which building a SciPy matrix costs more than the product
_CELLS_IN_CACHE = 2**16


class TypicalRow(NamedTuple):
    """A row with which most others share many entries, which a product can then skip.

    Attributes:
        stored: Marks one knot of each span, and one level of each category.
        groups: Features whose weights are taken relative to a marked one, with that one. They are
            all of a span's knots, and a category's other levels. The marked level keeps its own
            weights, so that an unseen category can depart from it by −1.
    """

    stored: Mask
    groups: list[tuple[slice, int]]


class Lookup(NamedTuple):
    """Weights in the form that a product reads.

    Attributes:
        typical: The sums of the `TypicalRow`.
        changes: For each knot or other feature, what it adds to those sums.
    """

    typical: Floats
    changes: Floats


KnotCache = dict[tuple[object, ...], tuple[Floats, Lookup]]
"""Weight matrices with their lookups, by the matrix's address and layout."""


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
        typical: A product handles only the entries in which a row departs from this one.
        knot_cache: Lets several batches share the work of `_tabulate`. The weights must not change
            while it is in use.
    """

    index: NDArray[np.uint16]
    value: NDArray[np.floating]
    spans: NDArray[np.int64]
    line: Floats
    typical: TypicalRow | None = None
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

    @property
    def is_nearly_dense(self) -> bool:
        """Whether a dense product is the faster one."""
        return self.d * len(self) <= _DENSE_ADVANTAGE * self._departure_count

    def dense(self) -> Floats:
        """Return the matrix shaped (rows, features), in the precision of ``value``."""
        return self._expand_spans(self._scattered(self.value))

    def typical_features(self) -> Floats:
        """Return the features of the `TypicalRow`, shaped (1, features)."""
        return self._expand_spans(self._typical.stored[None].astype(float))

    def __matmul__(self, weights: Floats) -> Floats:
        """Multiply the dense matrix by ``weights``, without forming it."""
        typical, changes = self._lookup(weights)
        if len(self) <= _FEW_ROWS:
            sums = (self._departures[:, None] @ changes.take(self.index, axis=0))[:, 0]
        elif self.is_nearly_dense:
            sums = self._scattered(self._departures) @ changes
        else:
            sums = self._sparse_departures @ changes
        sums += typical
        return sums

    def split_product(
        self, weights: Floats, factors: Floats, owners: NDArray[np.intp], columns: int
    ) -> Floats:
        """Split each row's ``(features − typical features) @ weights @ factors[row]`` by column.

        ``owners`` has the column of each feature. The result is shaped (rows, columns).
        """
        changes, departures = self._lookup(weights).changes, self._sparse_departures
        rows = np.repeat(np.arange(len(self)), np.diff(departures.indptr))
        products = np.empty(len(rows))
        step = max(_CELLS_IN_CACHE // changes.shape[1], 1)
        for start in range(0, len(rows), step):
            some = slice(start, start + step)
            own_changes = changes.take(departures.indices[some], axis=0)
            products[some] = np.vecdot(own_changes, factors.take(rows[some], axis=0))
        cells = rows * columns + owners[departures.indices]
        totals = np.bincount(cells, products * departures.data, len(self) * columns)
        return np.asarray(totals, float).reshape(len(self), columns)

    @property
    def _typical(self) -> TypicalRow:
        return self.typical or TypicalRow(np.zeros(self.d, bool), [])

    @cached_property
    def _departures(self) -> Floats:
        """Each entry's value, less the typical row's at that feature. Many are 0."""
        return self.value - self._typical.stored.take(self.index)

    @cached_property
    def _departure_count(self) -> int:
        return int(np.count_nonzero(self._departures))

    @cached_property
    def _sparse_departures(self) -> csr_array:
        rows, entries = self.index.shape
        starts = np.arange(rows + 1) * entries
        stored = self._departures.flatten(), self.index.ravel().astype(np.int64), starts
        matrix = csr_array(stored, shape=(rows, self.d))
        matrix.eliminate_zeros()
        return matrix

    def _lookup(self, weights: Floats) -> Lookup:
        # A network's weights are views. An array with its own data is a temporary one.
        if self.knot_cache is None or weights.base is None:
            return self._tabulate(weights)
        key = weights.ctypes.data, weights.shape, weights.strides
        if key not in self.knot_cache:
            # Keeping the weights alive stops another array from taking their address.
            self.knot_cache[key] = weights, self._tabulate(weights)
        return self.knot_cache[key][1]

    def _tabulate(self, weights: Floats) -> Lookup:
        """Turn the weights of each span into sums at its knots, and take off the typical row's."""
        changes = np.array(weights, order="C")
        for start, stop in self.spans:
            span = changes[start:stop]
            rises = span[1:].cumsum(axis=0)
            span[:] = np.outer(self.line[start:stop], span[0]) - rises[-1]
            span[1:] += 2 * rises
        typical = changes[self._typical.stored].sum(axis=0)
        for features, marked in self._typical.groups:
            changes[features] -= changes[marked].copy()
        return Lookup(typical, changes)

    def _scattered(self, values: NDArray[np.floating]) -> Floats:
        """Put the value of each entry at its index."""
        matrix = np.zeros((len(self), self.d), values.dtype)
        np.put_along_axis(matrix, self.index, values, axis=1)
        return matrix

    def _expand_spans(self, features: Floats) -> Floats:
        """Replace the shares of each span's knots by its line and ramps, in place."""
        for start, stop in self.spans:
            shares = features[:, start:stop]
            first = shares @ self.line[start:stop]
            shares[:, 1:] = 1 - 2 * shares[:, :-1].cumsum(axis=1)
            shares[:, 0] = first
        return features
