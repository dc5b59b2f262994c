"""Laying out a small graph: the position of each node, and the route of each edge.

Nodes stand in columns. An edge that passes a column gets a point of its own there, called a
*lane*, so that it never runs through a node. Edges of one kind from one node share their lanes.
"""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import isotonic_regression

from dagnorm.graph import FIXED, Graph
from dagnorm.report.subjects import node_columns

_LANE_HEIGHT = 0.45  # a node's height is 1
_BAND_GAP = 0.5
_ALIGNMENT_PASSES = 12
_SHORTCUTS, _MIDDLE, _BIASES = range(3)  # the bands of a column, from the top


@dataclass(frozen=True)
class Placement:
    """The nodes' points, and each edge's points from tail to head. A point is (column, y)."""

    nodes: NDArray[np.float64]
    routes: list[NDArray[np.float64]]
    width: int
    height: float


def place(graph: Graph) -> Placement:
    """Lay out a graph. Points are numbered with the nodes first, and then the lanes."""
    count, first = len(graph.nodes), graph.arrays.edges.starts.tolist()
    constant = None if graph.constant is None else first[-1]
    column = node_columns(graph).tolist()
    band = [_BIASES if node == constant else _MIDDLE for node in range(count)]
    lanes: dict[Hashable, int] = {}

    def lane(tail: int, kind: int, at: int) -> int:
        if (tail, kind, at) not in lanes:
            lanes[tail, kind, at] = len(column)
            column.append(at)
            if tail == constant:
                band.append(_BIASES)
            else:
                band.append(_SHORTCUTS if kind == FIXED else _MIDDLE)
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
    """Return each point's y. Order each column by its neighbours, then move it toward them."""
    before, after = defaultdict(list), defaultdict(list)
    for tail, head in dict.fromkeys(step for route in routes for step in pairwise(route)):
        # The constant feeds nearly every node, so it says nothing about where one belongs.
        if band[tail] != _BIASES or band[head] == _BIASES:
            before[head].append(tail)
            after[tail].append(head)
    y = np.zeros(len(heights))

    def stack(points: list[int]) -> NDArray[np.float64]:
        """Return the points' y when they are packed in this order, centred on 0."""
        gaps = _BAND_GAP * np.diff([band[point] for point in points], prepend=0).astype(bool)
        middles = np.cumsum(heights[points] + gaps) - heights[points] / 2
        return middles - middles.mean()

    def neighbour_mean(point: int, *sides: dict[int, list[int]]) -> float:
        neighbours = [other for side in sides for other in side[point]]
        return round(float(y[neighbours or [point]].mean()), 6)

    for points in filter(None, members):
        y[points] = stack(points)
    # Sort the columns going right, then left, then right again (the barycentre heuristic).
    rightward, leftward = (before, members[1:]), (after, members[-2:0:-1])
    for side, order in (rightward, leftward, rightward):
        for points in filter(None, order):
            points.sort(key=lambda point: (band[point], neighbour_mean(point, side)))
            y[points] = stack(points)
    for _ in range(_ALIGNMENT_PASSES):
        for points in filter(None, members):
            packed = stack(points)
            goals = np.array([neighbour_mean(point, before, after) for point in points])
            # This gives the positions nearest the goals that keep the order and the spacing.
            y[points] = packed + isotonic_regression(goals - packed).x
    biases = np.array(band) == _BIASES
    y[biases] = y.max()
    return y
