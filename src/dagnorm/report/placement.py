"""Where a small graph's nodes go, and the way of each edge between them.

Nodes stand in columns. An edge that passes a column gets a place of its own there, so that it
never runs through a node. Edges of one kind from one node share those places, as a lane.
"""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import isotonic_regression

from dagnorm.graph import FIXED, Graph
from dagnorm.report.subjects import columns

_LANE_HEIGHT = 0.45  # where a node takes 1
_SWEEPS = 12
_SHORTCUTS, _MIDDLE, _BIASES = range(3)  # the bands of a column, from the top


@dataclass(frozen=True)
class Placement:
    """Points are (column, distance from the top). A route lists an edge's, from tail to head."""

    nodes: NDArray[np.float64]
    routes: list[NDArray[np.float64]]
    width: int
    height: float


def place(graph: Graph) -> Placement:
    count, first = len(graph.nodes), graph.arrays.edges.starts.tolist()
    constant = None if graph.constant is None else first[-1]
    column = columns(graph).tolist()
    band = [_BIASES if node == constant else _MIDDLE for node in range(count)]
    lanes: dict[Hashable, int] = {}

    def lane(tail: int, kind: int, at: int) -> int:
        if (tail, kind, at) not in lanes:
            lanes[tail, kind, at] = len(column)
            column.append(at)
            band.append(_BIASES if tail == constant else _SHORTCUTS if kind == FIXED else _MIDDLE)
        return lanes[tail, kind, at]

    edges = zip(graph.source.tolist(), graph.target.tolist(), graph.kind.tolist(), strict=True)
    routes = [
        [tail, *(lane(tail, kind, at) for at in range(column[tail] + 1, column[head])), head]
        for tail, head, kind in edges
    ]
    members: list[list[int]] = [[] for _ in range(max(column) + 1)]
    for point in dict.fromkeys([*first, *range(len(column))]):
        members[column[point]].append(point)
    heights = np.where(np.arange(len(column)) < count, 1, _LANE_HEIGHT)
    y = _arrange(members, routes, band, heights)
    points = np.column_stack([column, y - y.min()])
    return Placement(points[:count], [points[r] for r in routes], len(members) - 1, np.ptp(y))


def _arrange(
    members: list[list[int]], routes: list[list[int]], band: list[int], heights: NDArray[np.float64]
) -> NDArray[np.float64]:
    """Sort each column by where its neighbours are, and then move it as near them as it fits."""
    before, after = defaultdict(list), defaultdict(list)
    for tail, head in dict.fromkeys(step for route in routes for step in pairwise(route)):
        # The constant feeds nearly every node, so it says nothing about where one belongs.
        if band[tail] != _BIASES or band[head] == _BIASES:
            before[head].append(tail)
            after[tail].append(head)
    y = np.zeros(len(heights))

    def stacked(points: list[int]) -> NDArray[np.float64]:
        gaps = 0.5 * np.diff([band[point] for point in points], prepend=0).astype(bool)
        middles = np.cumsum(heights[points] + gaps) - heights[points] / 2
        return middles - middles.mean()

    def wanted(point: int, *sides: dict[int, list[int]]) -> float:
        neighbours = [other for side in sides for other in side[point]]
        return round(float(y[neighbours or [point]].mean()), 6)

    for points in filter(None, members):
        y[points] = stacked(points)
    for side, order in [(before, members[1:]), (after, members[-2:0:-1]), (before, members[1:])]:
        for points in filter(None, order):
            points.sort(key=lambda point: (band[point], wanted(point, side)))
            y[points] = stacked(points)
    for _ in range(_SWEEPS):
        for points in filter(None, members):
            least = stacked(points)
            goals = np.array([wanted(point, before, after) for point in points])
            y[points] = least + isotonic_regression(goals - least).x
    biases = np.array(band) == _BIASES
    y[biases] = y.max()
    return y
