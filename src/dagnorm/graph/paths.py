"""Single paths: all those of a small graph, or the heaviest of any graph."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from numbers import Integral
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dagnorm.arrays import Floats
from dagnorm.errors import DagnormError
from dagnorm.graph.compiled import kernel
from dagnorm.graph.csr import Indices
from dagnorm.graph.edges import RELU, NodeName
from dagnorm.graph.symbol import factors, masses, start_masses
from dagnorm.magnitude import Magnitude

if TYPE_CHECKING:
    from dagnorm.graph.core import Graph

Slots = NDArray[np.int64]

MAX_STEPS = 20_000_000  # edges, summed over the paths of one list
_BATCH = 1000  # this many mantissas can be multiplied without underflow


@dataclass(frozen=True)
class Path:
    """A way from an input, or the constant, to an output: one term of Definition 2."""

    nodes: tuple[NodeName, ...]
    edges: tuple[int, ...]
    """Positions in the graph's edge arrays, which tell parallel edges apart."""
    relus: int
    mass: Magnitude
    """``base**relus`` times the product of the absolute weights."""


def all_paths(graph: Graph, *, base: float, limit: int) -> list[Path]:
    """Return every path, those of mass 0 too, unless there are more than ``limit``."""
    edges, layout, factor = graph._edges, graph._forward, factors(graph, base)
    arriving = masses(graph._reweighted(np.ones(len(factor))), base=1, at=graph.nodes)
    total = arriving[edges.outputs].sum()
    if total > limit:
        raise DagnormError(
            f"This graph has {total} paths, past the limit of {limit:,}. Raise `limit`, or ask for "
            "the heaviest_paths; the norms need no list."
        )
    _check_steps(float(total) * (graph.nilpotency_index - 1))
    reached, found = arriving.mantissas > 0, []
    trail: list[int] = []
    stack = [(int(node), 0, -1) for node in edges.outputs[::-1] if reached[node]]
    while stack:
        node, length, edge = stack.pop()
        trail[length:] = [edge]
        row = layout.row[node]
        entering = layout.edge[layout.starts[row] : layout.starts[row + 1]][::-1].tolist()
        if not entering:
            found.append(_path(graph, node, trail[:0:-1], factor, 1.0))
        stack += [(edges.source[e], length + 1, e) for e in entering if reached[edges.source[e]]]
    return found


def heaviest_paths(
    graph: Graph, k: int, *, base: float, inputs: ArrayLike | None = None, constant: float = 1.0
) -> list[Path]:
    """Return the ``k`` paths of largest mass, heaviest first, and none of mass 0.

    One sweep finds the heaviest way into every node. Each further path follows an earlier one
    back from its output, leaves it by one edge, and goes on by the heaviest way (Lawler's method).
    """
    if not isinstance(k, Integral) or k < 0:
        raise DagnormError(f"The number of paths must be a whole number, at least 0, not {k!r}.")
    edges, layout, factor = graph._edges, graph._forward, factors(graph, base)
    nodes, mass = start_masses(graph, inputs, constant)
    initial = np.zeros(len(layout.row))
    initial[layout.row[nodes]] = mass
    with np.errstate(divide="ignore"):
        length = np.log2(factor)[layout.edge]
        best = layout.longest(np.log2(initial), length)
    through = best[layout.tail] + length

    # A candidate: minus its log mass, a tie-break, its slots from the output, and where they end.
    order, none = count(), np.empty(0, np.int64)
    heap = [(-best[r], next(order), none, none, r) for r in layout.row[edges.outputs]]
    heapq.heapify(heap)
    found: list[Path] = []
    steps = 0
    while heap and len(found) < k and heap[0][0] < np.inf:
        cost, _, shared, turn, row = heapq.heappop(heap)
        rest, exits, places, losses = _descend(layout.starts, layout.tail, through, row)
        slots = np.concatenate([shared, turn, rest])
        _check_steps(steps := steps + len(slots))
        route = layout.edge[slots[::-1]]
        first = layout.tail[slots[-1]] if len(slots) else row
        node = edges.source[route[0]] if len(route) else np.flatnonzero(layout.row == row)[0]
        found.append(_path(graph, node, route.tolist(), factor, initial[first]))
        for i in np.argsort(losses, kind="stable")[: k - len(found)]:
            kept = slots[: len(slots) - len(rest) + places[i]]
            turned = exits[i : i + 1].copy(), layout.tail[exits[i]]
            heapq.heappush(heap, (cost + losses[i], next(order), kept, *turned))
    return sorted(found, key=lambda path: path.mass, reverse=True)


def steps_to_end(graph: Graph) -> NDArray[np.int64]:
    """Return for each node the most edges on a chain that starts at it."""
    layout = graph._backward
    steps = layout.longest(np.zeros(len(layout.row)), np.ones(len(layout.tail)))
    return steps[layout.row].astype(np.int64)


def _check_steps(steps: float) -> None:
    if steps > MAX_STEPS:
        raise DagnormError(
            f"These paths are too long to list: the limit is {MAX_STEPS:,} edges in all. "
            "Ask for a few of the heaviest_paths."
        )


def _path(graph: Graph, first: int, route: Sequence[int], factor: Floats, start: float) -> Path:
    chosen, names = np.array(route, np.int64), graph.nodes
    mantissas, exponents = np.frexp(factor[chosen])
    mass = Magnitude(start, exponents.sum(dtype=np.int64))
    for i in range(0, len(chosen), _BATCH):
        mass *= float(mantissas[i : i + _BATCH].prod())
    nodes = tuple(names[node] for node in [first, *graph.target[chosen].tolist()])
    return Path(nodes, tuple(route), int((graph.kind[chosen] == RELU).sum()), mass)


@kernel
def _descend(
    starts: Indices, tail: Indices, through: Floats, row: int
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
