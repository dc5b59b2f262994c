"""Listing paths: all those of a small graph, or the heaviest of any graph."""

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

_MOST_LISTED_EDGES = 20_000_000  # edges, summed over the paths of one list
_MANTISSAS_AT_ONCE = 1000  # this many mantissas can be multiplied without underflow


@dataclass(frozen=True)
class GraphPath:
    """A path from an input, or the constant, to an output: one term of Definition 2."""

    nodes: tuple[NodeName, ...]
    """The names of the nodes, from the first to the output."""
    edges: tuple[int, ...]
    """Positions in the graph's edge arrays, which tell parallel edges apart."""
    relus: int
    """The number of ReLU edges on the path."""
    mass: Magnitude
    """``base**relus`` times the product of the absolute weights."""


def all_paths(arrays: SortedEdges, *, base: float, limit: int) -> list[GraphPath]:
    """Return every path, those of mass 0 too, unless there are more than ``limit``."""
    edges, csr, factor = arrays.edges, arrays.forward, factors(arrays.edges, base)
    # With all weights 1 and base 1, a node's mass is the number of paths that reach it.
    ones = replace(arrays, edges=replace(edges, weight=np.ones(len(factor))))
    arriving = masses(ones, base=1, at=slice(None))
    total = arriving[edges.outputs].sum()
    if total > limit:
        raise DagnormError(
            f"This graph has {total} paths, past the limit of {limit:,}. Raise `limit`, or ask for "
            "the heaviest_paths; the norms need no list."
        )
    _check_total_edges(float(total) * int(steps_to_end(arrays).max()))
    reached, found = arriving.mantissas > 0, []

    # Search depth first from the outputs. A stack entry holds a node, its distance from the
    # output and the edge that led to it. `trail` holds the edges so far, after a placeholder.
    trail: list[int] = []
    stack = [(int(node), 0, -1) for node in edges.outputs[::-1] if reached[node]]
    while stack:
        node, length, edge = stack.pop()
        trail[length:] = [edge]
        row = csr.row[node]
        entering = csr.edge[csr.starts[row] : csr.starts[row + 1]][::-1].tolist()
        if not entering:
            found.append(_make_path(edges, node, trail[:0:-1], factor, 1.0))
        stack += [(edges.source[e], length + 1, e) for e in entering if reached[edges.source[e]]]
    return found


def heaviest_paths(
    arrays: SortedEdges, k: int, *, base: float, inputs: Floats | float = 1.0
) -> list[GraphPath]:
    """Return the ``k`` paths of largest mass, heaviest first, and none of mass 0.

    One sweep finds the heaviest path into every node. Each further path follows an earlier one
    back from its output, leaves it by one edge, and then takes the heaviest path from there
    (Lawler's method).
    """
    edges, csr, factor = arrays.edges, arrays.forward, factors(arrays.edges, base)
    start_mass = np.zeros(len(csr.row))
    start_mass[csr.row[edges.starts]] = start_masses(edges, inputs)
    with np.errstate(divide="ignore"):
        log_factor = np.log2(factor)[csr.edge]
        best_into_row = csr.longest(np.log2(start_mass), log_factor)
    best_through_slot = best_into_row[csr.tail] + log_factor

    # A candidate holds minus its log mass, a tie-break, the slots that it shares with an earlier
    # path, the slot by which it leaves that path, and the row at which that slot begins.
    tie_break, no_slots = count(), np.empty(0, np.int64)
    heap = [
        (-best_into_row[row], next(tie_break), no_slots, no_slots, row)
        for row in csr.row[edges.outputs]
    ]
    heapq.heapify(heap)
    found: list[GraphPath] = []
    total_edges = 0
    while heap and len(found) < k and heap[0][0] < np.inf:
        cost, _, shared, turn, row = heapq.heappop(heap)
        rest, branches, depths, losses = _follow_heaviest(
            csr.starts, csr.tail, best_through_slot, row
        )
        slots = np.concatenate([shared, turn, rest])
        total_edges += len(slots)
        _check_total_edges(total_edges)
        route = csr.edge[slots[::-1]]
        if len(slots):
            first_row, first_node = csr.tail[slots[-1]], edges.source[route[0]]
        else:  # the output is itself an input
            first_row, first_node = row, np.flatnonzero(csr.row == row)[0]
        found.append(_make_path(edges, first_node, route.tolist(), factor, start_mass[first_row]))
        for i in np.argsort(losses, kind="stable")[: k - len(found)]:
            prefix = slots[: len(slots) - len(rest) + depths[i]]
            branch, branch_row = branches[i : i + 1].copy(), csr.tail[branches[i]]
            heapq.heappush(heap, (cost + losses[i], next(tie_break), prefix, branch, branch_row))
    return sorted(found, key=lambda path: path.mass, reverse=True)


def steps_to_end(arrays: SortedEdges) -> NDArray[np.int64]:
    """Return for each node the most edges on a chain that starts at it."""
    csr = arrays.backward
    steps = csr.longest(np.zeros(len(csr.row)), np.ones(len(csr.tail)))
    return steps[csr.row].astype(np.int64)


def _check_total_edges(steps: float) -> None:
    if steps > _MOST_LISTED_EDGES:
        raise DagnormError(
            f"These paths are too long to list: the limit is {_MOST_LISTED_EDGES:,} edges in all. "
            "Ask for a few of the heaviest_paths."
        )


def _make_path(
    edges: EdgeTable, first: int, route: Sequence[int], factor: Floats, start: float
) -> GraphPath:
    chosen = np.array(route, np.int64)
    mantissas, exponents = np.frexp(factor[chosen])
    mass = Magnitude(start, exponents.sum(dtype=np.int64))
    for i in range(0, len(chosen), _MANTISSAS_AT_ONCE):
        mass *= float(mantissas[i : i + _MANTISSAS_AT_ONCE].prod())
    nodes = edges.names(np.append(first, edges.target[chosen]))
    return GraphPath(nodes, tuple(route), int((edges.kind[chosen] == RELU).sum()), mass)


@Kernel
def _follow_heaviest(
    starts: CsrIndices, tail: CsrIndices, through: Floats, row: int
) -> tuple[Slots, Slots, Slots, Floats]:
    """Follow the heaviest slots back from a row.

    Return them, and for every other slot on the way, after how many steps it branches off and
    how much log mass it loses.
    """
    # Slicing a list of one entry tells Numba the type of the empty list.
    taken, branches, depths, losses = [0][:0], [0][:0], [0][:0], [0.0][:0]
    while starts[row] < starts[row + 1]:
        heaviest = starts[row] + through[starts[row] : starts[row + 1]].argmax()
        for slot in range(np.int64(starts[row]), np.int64(starts[row + 1])):
            if slot != heaviest and through[slot] > -np.inf:
                branches.append(slot)
                depths.append(len(taken))
                losses.append(through[heaviest] - through[slot])
        taken.append(heaviest)
        row = tail[heaviest]
    return np.array(taken), np.array(branches), np.array(depths), np.array(losses)
