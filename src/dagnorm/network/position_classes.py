"""Which positions of a tensor are sure to hold the same mass, or the same gain.

The symbol is fed ones, so a feature map is constant away from its borders. Along each axis the
positions fall into *classes* of equal mass, and the sweep stores one entry for each class. After a
padded 3 × 3 convolution, a row has three: the first position, the last, and all the others.

The classes follow from shapes alone, never from weights. Gains have classes in the same way,
counted back from the outputs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate
from operator import mul
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from dagnorm.network.windows import Indices, Windows

Shape = tuple[int, ...]

_SMALL_TABLE = 2**16  # entries; a larger table of windows is not written out to compare its rows


@dataclass(frozen=True, eq=False)
class Axis:
    """``size`` positions in ``count`` classes, numbered in order of first appearance.

    The constructors below give one object for equal axes, so that a plan can look them up.
    """

    size: int
    count: int
    index: Indices | None = None  # each position's class; None if all are equal or all differ

    @staticmethod
    def uniform(size: int) -> "Axis":
        """All positions hold the same mass."""
        return _simple_axis(size, 1)

    @staticmethod
    def distinct(size: int) -> "Axis":
        """Each position is its own class."""
        return _simple_axis(size, size)

    @staticmethod
    def of_index(index: Indices, count: int) -> "Axis":
        """Return the axis whose positions have these classes."""
        if count in (1, len(index)):
            return _simple_axis(len(index), count)
        return _AXES.setdefault(index.tobytes(), Axis(len(index), count, index))

    @staticmethod
    def of_rows(rows: NDArray[np.generic]) -> "Axis":
        """Put two positions in one class when their rows are equal."""
        rows = np.ascontiguousarray(rows).reshape(len(rows), -1)
        keys = rows.view(f"V{rows[0].nbytes}").ravel().tolist()  # the bytes of each row
        numbers = {key: number for number, key in enumerate(dict.fromkeys(keys))}
        return Axis.of_index(np.fromiter(map(numbers.get, keys), np.int64), len(numbers))

    @property
    def classes(self) -> Indices:
        """The class of each position."""
        if self.index is not None:
            return self.index
        return np.zeros(self.size, np.int64) if self.count == 1 else np.arange(self.size)

    @property
    def representatives(self) -> Indices:
        """The first position of each class."""
        return np.arange(self.count) if self.index is None else self._firsts

    @cached_property
    def _firsts(self) -> Indices:
        return np.unique(self.classes, return_index=True)[1]


PositionClasses = tuple[Axis, ...]

_simple_axis = cache(Axis)
_AXES: WeakValueDictionary[bytes, Axis] = WeakValueDictionary()


class Reading(NamedTuple):
    """The i-th stored output reads the stored inputs ``table[chosen[i]]``. −1 reads nothing."""

    table: Indices
    chosen: Indices
    padded: bool = False

    @classmethod
    def picking(cls, entries: Indices) -> "Reading":
        """Return the reading in which each output copies one stored input."""
        return cls(entries[:, None], np.arange(len(entries)))


def stored_shape(axes: PositionClasses) -> Shape:
    """Return the shape of a tensor with one entry for each class."""
    return tuple([axis.count for axis in axes])


def common_classes(axes: Sequence[Axis], size: int) -> Axis:
    """Return the coarsest classes that respect every given axis. Uniform ones broadcast."""
    if len(axes) == 1 and axes[0].size == size:
        return axes[0]
    varied = list(dict.fromkeys(axis for axis in axes if axis.count > 1))
    if not varied:
        return Axis.uniform(size)
    finest = max(varied, key=lambda axis: axis.count)
    if finest.count == size or len(varied) == 1:
        return finest
    return Axis.of_rows(np.stack([axis.classes for axis in varied], axis=1))


def reshape_classes(axes: PositionClasses, shape: Shape) -> tuple[PositionClasses, PositionClasses]:
    """Return the classes before and after a reshape. Merged or split axes lose theirs."""
    before, after = _places([axis.size for axis in axes]), _places(shape)
    kept = {place: axis for place, axis in zip(before, axes, strict=True) if place in after}
    return (
        tuple(kept.get(place) or Axis.distinct(place[1]) for place in before),
        tuple(kept.get(place) or Axis.distinct(place[1]) for place in after),
    )


def read_through(
    axis: Axis, windows: Windows, weights: NDArray[np.float64] | None = None
) -> tuple[Axis, Reading]:
    """Return the classes of the outputs of some windows, and the input classes that they read."""
    if axis.count == axis.size > 1:  # nothing is shared, so do not search
        output = Axis.distinct(windows.outputs)
        return output, Reading(windows.table, output.representatives, windows.padded)
    line = np.where(windows.line < 0, -1, axis.classes[windows.line])
    table = windows.over(line)
    is_small = table.size <= max(_SMALL_TABLE, len(line))
    rows = table if is_small else _window_labels(line, windows)
    output = Axis.of_rows(rows if weights is None else np.hstack([rows, weights]))
    return output, Reading(table, output.representatives, windows.padded)


def read_back(gains: Axis, windows: Windows, size: int, *, alike: bool = False) -> Axis:
    """Return the classes of equal gain of the ``size`` inputs of some windows.

    Each tap has a weight of its own, unless all are ``alike``.
    """
    columns = gains.count if alike else windows.width
    if gains.count == gains.size > 1 or max(size * columns, windows.table.size) > _SMALL_TABLE:
        return Axis.distinct(size)
    # Describe each input by the outputs that read it. The last row collects the padding.
    rows, classes = np.zeros((size + 1, columns)), gains.classes[:, None]
    if alike:
        np.add.at(rows, (windows.table, classes), 1)
    else:
        rows[windows.table, np.arange(columns)] = classes + 1
    return Axis.of_rows(rows[:size])


def class_means(inputs: Axis, windows: Windows, outputs: Axis) -> NDArray[np.float64] | None:
    """Return the share of each output class that reads each input class with each tap.

    It is shaped (output classes, taps, input classes), and None for a large table.
    """
    if max(windows.outputs, outputs.count * inputs.count) * windows.width > _SMALL_TABLE:
        return None
    read = np.where(windows.table < 0, -1, inputs.classes[windows.table])
    counts = np.zeros((outputs.count, windows.width, inputs.count + 1))
    np.add.at(counts, (outputs.classes[:, None], np.arange(windows.width), read), 1)
    return counts[..., :-1] / np.bincount(outputs.classes)[:, None, None]


def stored_positions(axes: PositionClasses, positions: Indices) -> Indices:
    """Map flat positions of the full tensor to flat positions of the stored one."""
    stored, stride = np.zeros_like(positions), 1
    for axis in reversed(axes):
        positions, along = np.divmod(positions, axis.size)
        stored += stride * (along if axis.count == axis.size else axis.classes[along])
        stride *= axis.count
    return stored


def _window_labels(line: Indices, windows: Windows) -> Indices:
    """Return a column that is equal where windows are, by labelling runs of doubling length."""
    labels, length = line + 1, 1
    while length < windows.width:
        more = min(length, windows.width - length)
        shift = more * abs(windows.dilation)
        pairs = labels[:-shift] * (labels.max() + 1) + labels[shift:]
        labels, length = np.unique(pairs, return_inverse=True)[1], length + more
    return labels[:: windows.stride][: windows.outputs, None]


def _places(shape: Sequence[int]) -> list[tuple[int, int]]:
    """Name each axis by the number of blocks before it and its size, which a reshape keeps."""
    return list(zip(accumulate(shape, mul, initial=1), shape, strict=False))
