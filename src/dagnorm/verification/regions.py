"""Batches of regions of inputs, over which a linear function can be maximised exactly."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np

from dagnorm._common.arrays import Floats, Mask
from dagnorm.network.flat.maps import Indices, Map, dot

FEW_COORDINATES = 12  # up to here, halving the coordinates gains more than splitting ReLUs


class Knots(NamedTuple):
    """Inputs that are a sum of piecewise linear functions, one for each coordinate that varies."""

    fixed: Floats  # what the other coordinates add
    inputs: Floats  # what a coordinate adds at each of its knots, shaped (all knots, inputs)
    origins: Indices  # a coordinate's whole value v is the knot origin + v
    whole_from: Floats  # above this, a coordinate takes only whole values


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
    def varying(self) -> Mask:
        return self.low < self.high

    @property
    def can_compile(self) -> bool:
        """Whether the compiled search can take one such box."""
        return True

    @property
    def cuts(self) -> Floats:
        """Where each coordinate would be cut in two."""
        return self.centre

    def nearest(self, points: Floats) -> Floats:
        """Move points into the box, of which there must be one."""
        return points.clip(self.low, self.high)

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

    def knots(self) -> Knots | None:
        """Say how one box's coordinates are encoded, or return None if they are the inputs."""
        return None

    def ends_after(self, linear_map: Map) -> tuple[Floats, Floats] | None:
        """Return exact bounds on a map of the inputs, if there is a way quicker than `maximum`."""
        return None

    def by_coordinate(self, looseness: Floats, c: Floats) -> Floats:
        """Charge the coordinates with the looseness that each input causes in the bound c."""
        return looseness


@dataclass
class Balls(Boxes):
    """The Euclidean balls that fit in some cubes."""

    fills_ends = False

    def maximum(self, c: Floats) -> Floats:
        return dot(c, self.centre) + self.radius.max(1)[:, None] * np.linalg.norm(c, axis=2)

    def maximiser(self, c: Floats) -> Floats:
        length = np.linalg.norm(c, axis=2, keepdims=True)
        return self.centre[:, None] + self.radius[:, None] * c / np.where(length, length, 1)
