"""Batches of regions of inputs, over which a linear function can be maximised exactly."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np

from dagnorm._common.arrays import Floats
from dagnorm.network.flat.maps import Indices, Map, dot


@dataclass
class Boxes:
    """Boxes whose ends are shaped (regions, coordinates).

    Here a point's coordinates are the program's inputs. A subclass may encode them first.
    """

    low: Floats
    high: Floats

    fills_ends: ClassVar[bool] = True  # whether the inputs reach every corner of `input_ends`

    @cached_property
    def centre(self) -> Floats:
        return (self.low / 2 + self.high / 2).clip(self.low, self.high)

    @cached_property
    def radius(self) -> Floats:
        return np.maximum(self.high - self.centre, self.centre - self.low)

    @property
    def cuts(self) -> Floats:
        """Where each coordinate would be cut in two."""
        return self.centre

    def input_ends(self) -> tuple[Floats, Floats]:
        """Return bounds on each of the program's inputs."""
        return self.low, self.high

    def inputs(self, points: Floats) -> Floats:
        """Return the program's inputs at some points."""
        return points

    def maximum(self, c: Floats) -> Floats:
        """Bound ``c · inputs`` from above, for rows c shaped (regions, k, inputs)."""
        return dot(c, self.centre) + dot(np.abs(c), self.radius)

    def maximiser(self, c: Floats) -> Floats:
        """Return points where ``c · inputs`` is largest."""
        return np.where(c > 0, self.high[:, None], self.low[:, None])

    def image(self, map: Map) -> Floats:
        """Enclose ``map · inputs`` by a *form*, which is linear in the coordinates.

        A form is shaped (regions, coordinates + 2, size). Its rows are the value at the centre, the
        change from there to the end of each coordinate, and the most that those leave out.
        """
        changes = self.radius[:, :, None] * np.eye(self.low.shape[1])
        centre = self.centre[:, None]
        return map.forward(np.concatenate([centre, changes, 0 * centre], 1))

    def by_coordinate(self, looseness: Floats, c: Floats) -> Floats:
        """Charge the coordinates with the looseness that each input causes in the bound c."""
        return looseness

    def halves(self, axes: Indices) -> Self:
        """Cut each box along its own axis. All the lower halves come first."""
        low, high, at = self.low.copy(), self.high.copy(), (np.arange(len(axes)), axes)
        low[at] = high[at] = self.cuts[at]
        return replace(self, low=np.vstack([self.low, low]), high=np.vstack([high, self.high]))


@dataclass
class Balls(Boxes):
    """The Euclidean balls that fit in some cubes."""

    fills_ends = False

    def maximum(self, c: Floats) -> Floats:
        return dot(c, self.centre) + self.radius.max(1)[:, None] * np.linalg.norm(c, axis=2)

    def maximiser(self, c: Floats) -> Floats:
        length = np.linalg.norm(c, axis=2, keepdims=True)
        return self.centre[:, None] + self.radius[:, None] * c / np.where(length, length, 1)
