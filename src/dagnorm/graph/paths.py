"""Single paths: all those of a small graph, or the heaviest of any graph."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import count

import numpy as np
from numpy.typing import NDArray

from dagnorm._common.arrays import Floats
from dagnorm._common.compiled import Kernel
from dagnorm._common.errors import DagnormError
from dagnorm._common.magnitude import Magnitude
from dagnorm.graph.csr import CsrIndices, SortedEdges
from dagnorm.graph.edges import RELU, EdgeTable, NodeName
from dagnorm.graph.symbol import factors, masses, start_masses

Slots = NDArray[np.int64]

MAX_STEPS = 20_000_000  # edges, summed over the paths of one list
_BATCH = 1000  # this many mantissas can be multiplied without underflow


@dataclass(frozen=True)
class GraphPath:
    """A way from an input, or the constant, to an output: one term of Definition 2."""

    nodes: tuple[NodeName, ...]
    edges: tuple[int, ...]
    """Positions in the graph's edge arrays, which tell parallel edges apart."""
    relus: int
    mass: Magnitude
    """``base**relus`` times the product of the absolute weights."""


def all_paths(arrays: SortedEdges, *, base: float, limit: int) -> list[GraphPath]:
    """Return every path, those of mass 0 too, unless there are more than ``limit``."""
    edges, csr, factor = arrays.edges, arrays.forward, factors(arrays.edges, base)
    ones = replace(arrays, edges=replace(edges, weight=np.ones(len(factor))))
    arriving = masses(ones, base=1, at=slice(None))
    total = arriving[edges.outputs].sum()
    if total > limit:
        raise DagnormError(
            f"This graph has {total} paths, past the limit of {limit:,}. Raise `limit`, or ask for "
            "the heaviest_paths; the norms need no list."
        )
    _check_steps(float(total) * int(steps_to_end(arrays).max()))
    reached, found = arriving.mantissas > 0, []
    trail: list[int] = []
    stack = [(int(node), 0, -1) for node in edges.outputs[::-1] if reached[node]]
    while stack:
        node, length, edge = stack.pop()
        trail[length:] = [edge]
        row = csr.row[node]
        entering = csr.edge[csr.starts[row] : csr.starts[row + 1]][::-1].tolist()
        if not entering:
            found.append(_path(edges, node, trail[:0:-1], factor, 1.0))
        stack += [(edges.source[e], length + 1, e) for e in entering if reached[edges.source[e]]]
    return found


def heaviest_paths(
    arrays: SortedEdges, k: int, *, base: float, inputs: Floats | float = 1.0
) -> list[GraphPath]:
    """Return the ``k`` paths of largest mass, heaviest first, and none of mass 0.

    One sweep finds the heaviest way into every node. Each further path follows an earlier one
    back from its output, leaves it by one edge, and goes on by the heaviest way (Lawler's method).
    """
    edges, csr, factor = arrays.edges, arrays.forward, factors(arrays.edges, base)
    initial = np.zeros(len(csr.row))
    initial[csr.row[edges.starts]] = start_masses(edges, inputs)
    with np.errstate(divide="ignore"):
        length = np.log2(factor)[csr.edge]
        best = csr.longest(np.log2(initial), length)
    through = best[csr.tail] + length

    # A candidate: minus its log mass, a tie-break, its slots from the output, and where they end.
    order, none = count(), np.empty(0, np.int64)
    heap = [(-best[r], next(order), none, none, r) for r in csr.row[edges.outputs]]
    heapq.heapify(heap)
    found: list[GraphPath] = []
    steps = 0
    while heap and len(found) < k and heap[0][0] < np.inf:
        cost, _, shared, turn, row = heapq.heappop(heap)
        rest, exits, places, losses = _descend(csr.starts, csr.tail, through, row)
        slots = np.concatenate([shared, turn, rest])
        _check_steps(steps := steps + len(slots))
        route = csr.edge[slots[::-1]]
        first = csr.tail[slots[-1]] if len(slots) else row
        node = edges.source[route[0]] if len(route) else np.flatnonzero(csr.row == row)[0]
        found.append(_path(edges, node, route.tolist(), factor, initial[first]))
        for i in np.argsort(losses, kind="stable")[: k - len(found)]:
            kept = slots[: len(slots) - len(rest) + places[i]]
            turned = exits[i : i + 1].copy(), csr.tail[exits[i]]
            heapq.heappush(heap, (cost + losses[i], next(order), kept, *turned))
    return sorted(found, key=lambda path: path.mass, reverse=True)


def steps_to_end(arrays: SortedEdges) -> NDArray[np.int64]:
    """Return for each node the most edges on a chain that starts at it."""
    csr = arrays.backward
    steps = csr.longest(np.zeros(len(csr.row)), np.ones(len(csr.tail)))
    return steps[csr.row].astype(np.int64)


def _check_steps(steps: float) -> None:
    if steps > MAX_STEPS:
        raise DagnormError(
            f"These paths are too long to list: the limit is {MAX_STEPS:,} edges in all. "
            "Ask for a few of the heaviest_paths."
        )


def _path(
    edges: EdgeTable, first: int, route: Sequence[int], factor: Floats, start: float
) -> GraphPath:
    chosen = np.array(route, np.int64)
    mantissas, exponents = np.frexp(factor[chosen])
    mass = Magnitude(start, exponents.sum(dtype=np.int64))
    for i in range(0, len(chosen), _BATCH):
        mass *= float(mantissas[i : i + _BATCH].prod())
    nodes = edges.names(np.append(first, edges.target[chosen]))
    return GraphPath(nodes, tuple(route), int((edges.kind[chosen] == RELU).sum()), mass)


@Kernel
def _descend(
    starts: CsrIndices, tail: CsrIndices, through: Floats, row: int
) -> tuple[Slots, Slots, Slots, Floats]:
    """Follow the heaviest slots back from a row.

    Return them, and for every other slot on the way, after how many steps it branches off and
    how much log mass it loses.
    """
    taken, exits, places, losses = [0][:0], [0][:0], [0][:0], [0.0][:0]
    while starts[row] < starts[row + 1]:
        heaviest = starts[row] + through[starts[row] : starts[row + 1]].argmax()
        for slot in range(np.int64(starts[row]), np.int64(starts[row + 1])):
            if slot != heaviest and through[slot] > -np.inf:
                exits.append(slot)
                places.append(len(taken))
                losses.append(through[heaviest] - through[slot])
        taken.append(heaviest)
        row = tail[heaviest]
    return np.array(taken), np.array(exits), np.array(places), np.array(losses)
