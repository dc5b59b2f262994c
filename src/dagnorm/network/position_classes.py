"""Which positions of a tensor are sure to hold the same mass.

The symbol is fed ones, so a feature map stays flat away from its borders. Along each axis the
positions fall into *classes* of equal mass, and the sweep stores one entry for each class. The
classes follow from shapes alone, never from weights.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Shape = tuple[int, ...]
Indices = NDArray[np.int64]


@dataclass(frozen=True, eq=False, slots=True)
class Axis:
    """``size`` positions in ``count`` classes, numbered in order of first appearance."""

    size: int
    count: int
    index: Indices | None = None  # left out where the count settles it

    @classmethod
    def flat(cls, size: int) -> "Axis":
        """All positions hold the same mass."""
        return cls(size, 1)

    @classmethod
    def whole(cls, size: int) -> "Axis":
        """Each position is its own class."""
        return cls(size, size)

    @classmethod
    def of_rows(cls, rows: NDArray[np.generic]) -> "Axis":
        """Put two positions in one class when their rows are equal."""
        data = np.ascontiguousarray(rows).tobytes()
        width = len(data) // len(rows)
        seen: dict[bytes, int] = {}
        index = [
            seen.setdefault(data[i : i + width], len(seen)) for i in range(0, len(data), width)
        ]
        return cls(len(rows), len(seen), np.array(index, dtype=np.int64))

    @property
    def classes(self) -> Indices:
        """The class of each position."""
        if self.index is not None:
            return self.index
        return np.zeros(self.size, np.int64) if self.count == 1 else np.arange(self.size)

    @property
    def representatives(self) -> Indices:
        """The first position of each class."""
        if self.index is None:
            return np.arange(self.count)
        return np.unique(self.index, return_index=True)[1]


PositionClasses = tuple[Axis, ...]


def stored_shape(axes: PositionClasses) -> Shape:
    return tuple(axis.count for axis in axes)


def common(axes: Sequence[Axis], size: int) -> Axis:
    """Return the coarsest classes that respect every given axis. Flat ones broadcast."""
    varied = [axis for axis in axes if axis.count > 1]
    if not varied:
        return Axis.flat(size)
    finest = max(varied, key=lambda axis: axis.count)
    if finest.count == size or all(axis is finest for axis in varied):
        return finest
    return Axis.of_rows(np.stack([axis.classes for axis in varied], axis=1))


def read_through(
    axis: Axis, taps: Indices, weights: NDArray[np.float64] | None = None
) -> tuple[Axis, Indices]:
    """Return the classes of an output whose position ``o`` reads the positions ``taps[o]``.

    With them comes the table of the input classes that each output class reads. A tap of −1
    reads nothing, and stays −1.
    """
    if axis.count == axis.size > 1:  # nothing is shared, so do not search
        return Axis.whole(len(taps)), taps
    table = np.where(taps < 0, -1, axis.classes[taps])
    output = Axis.of_rows(table if weights is None else np.hstack([table, weights]))
    return output, table[output.representatives]


def stored_positions(axes: PositionClasses, positions: Indices) -> Indices:
    """Map flat positions of the full tensor to flat positions of the stored one."""
    stored, stride = np.zeros_like(positions), 1
    for axis in reversed(axes):
        positions, along = np.divmod(positions, axis.size)
        stored += stride * (along if axis.count == axis.size else axis.classes[along])
        stride *= axis.count
    return stored
