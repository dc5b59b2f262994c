"""The edge order that every sweep uses: grouped by head, with the heads in topological order."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dagnorm._common.arrays import Floats
from dagnorm._common.compiled import Kernel
from dagnorm._common.errors import DagnormError
from dagnorm.graph.edges import EdgeTable, Positions, real_array

# Unsigned, so that Numba emits no test for a negative index.
CsrIndices = NDArray[np.uint32]

_MOST_CYCLE_NODES_SHOWN = 20


@dataclass(frozen=True, eq=False)
class Csr:
    """Edges as compressed sparse rows, with one *row* for each node, in topological order.

    A *slot* is an edge's position in this layout. The edges into row ``r`` have the slots
    ``starts[r]:starts[r + 1]``.
    """

    row: CsrIndices  # each node's row
    starts: CsrIndices
    tail: CsrIndices  # the row at which each slot's edge begins, always an earlier one
    edge: CsrIndices  # each slot's position in the user's order
    kind: NDArray[np.uint8]

    @classmethod
    def forward(cls, edges: EdgeTable) -> Csr:
        """Sort a graph's nodes topologically. A cycle raises `DagnormError`."""
        row = np.arange(len(edges.nodes), dtype=np.uint32)
        if (edges.source >= edges.target).any():  # otherwise the nodes are in order already
            unsorted = cls._from_edges(row, edges.source, edges.target, edges.kind)
            row, cycle = _topological_sort(unsorted.starts, unsorted.tail)
            del unsorted
            if len(cycle):
                raise _cycle_error(edges, cycle)
        return cls._from_edges(row, edges.source, edges.target, edges.kind)

    def reversed(self, edges: EdgeTable) -> Csr:
        """Return the layout of the reversed edges, for a sweep from the outputs to the inputs."""
        return self._from_edges(
            np.uint32(len(self.row) - 1) - self.row, edges.target, edges.source, edges.kind
        )

    @classmethod
    def _from_edges(
        cls, row: CsrIndices, tails: Positions, heads: Positions, kind: NDArray[np.int8]
    ) -> Csr:
        starts = np.zeros(len(row) + 2, np.uint32)
        edge = np.empty(len(heads), np.uint32)
        _group_by_head(row[heads], starts, edge)
        return cls(row, starts[:-1], row[tails[edge]], edge, kind[edge].view(np.uint8))

    def longest(self, start: Floats, length: Floats) -> Floats:
        """Return the length of the longest path into each row.

        A path's length is ``start`` at its first row plus ``length`` at each of its slots.
        """
        best = start.copy()
        _longest(self.starts, self.tail, length, best)
        return best


@dataclass(frozen=True, eq=False)
class SortedEdges:
    """All the arrays of a graph: its edges as given, and sorted for a sweep in each direction."""

    edges: EdgeTable
    forward: Csr
    # Holds the backward layout once it is needed. Copies by `with_weights` share this list.
    _backward: list[Csr] = field(default_factory=list)

    @property
    def backward(self) -> Csr:
        if not self._backward:
            self._backward.append(self.forward.reversed(self.edges))
        return self._backward[0]

    @cached_property
    def forward_weight(self) -> Floats:
        return self.edges.weight[self.forward.edge]

    @cached_property
    def backward_weight(self) -> Floats:
        return self.edges.weight[self.backward.edge]

    def with_weights(self, theta: ArrayLike) -> SortedEdges:
        """Replace the trainable weights, without sorting again."""
        weight, trainable = self.edges.weight.copy(), self.edges.trainable
        given, count = real_array("The weights", theta), np.count_nonzero(trainable)
        if given.shape != (count,):
            raise DagnormError(
                f"Give one weight for each of the {count:,} trainable edges, not an array of "
                f"shape {given.shape}."
            )
        weight[trainable] = given
        edges = replace(self.edges, weight=weight)
        edges.check_weights()
        return replace(self, edges=edges)


def _cycle_error(edges: EdgeTable, cycle: CsrIndices) -> DagnormError:
    cycle = np.roll(cycle, -int(cycle.argmin()))
    names = [repr(edges.nodes[node]) for node in cycle[:_MOST_CYCLE_NODES_SHOWN]]
    if len(cycle) > _MOST_CYCLE_NODES_SHOWN:
        names.append(f"... ({len(cycle) - _MOST_CYCLE_NODES_SHOWN:,} more)")
    return DagnormError(
        f"The graph has a cycle: {' -> '.join([*names, names[0]])}. A feed-forward network has "
        "none; remove or reverse one of these edges."
    )


@Kernel
def _group_by_head(heads: CsrIndices, starts: CsrIndices, edge: CsrIndices) -> None:
    """Counting sort. Filling row r moves ``starts[r + 1]`` from its beginning to its end."""
    for head in heads:
        starts[head + 2] += 1
    for r in range(2, len(starts)):
        starts[r] += starts[r - 1]
    for e, head in enumerate(heads):
        edge[starts[head + 1]] = e
        starts[head + 1] += 1


@Kernel
def _topological_sort(starts: CsrIndices, tail: CsrIndices) -> tuple[CsrIndices, CsrIndices]:
    """Return each node's row, and the nodes of a cycle if there is one.

    This is a depth-first search from heads to tails. ``cursor[i]`` is the next slot to visit of
    the node ``stack[i]``. Until a node has its row, ``row`` holds one of two markers.
    """
    count = len(starts) - 1
    unseen, on_stack = count, count + 1
    row = np.full(count, unseen, np.uint32)
    stack, cursor = np.empty(count, np.uint32), np.empty(count, np.uint32)
    done = 0
    for root in range(count):
        if row[root] != unseen:
            continue
        top = 0
        stack[0], cursor[0], row[root] = root, starts[root], on_stack
        while top >= 0:
            node = stack[top]
            if cursor[top] == starts[node + 1]:
                row[node] = done
                done += 1
                top -= 1
                continue
            before = tail[cursor[top]]
            cursor[top] += 1
            if row[before] == unseen:
                top += 1
                stack[top], cursor[top], row[before] = before, starts[before], on_stack
            elif row[before] == on_stack:
                # A cycle. Copy its nodes from the stack into `cursor`, which is no longer needed.
                size = 0
                while size == 0 or cursor[size - 1] != before:
                    cursor[size] = stack[top - size]
                    size += 1
                return row, cursor[:size]
    return row, cursor[:0]


@Kernel
def _longest(starts: CsrIndices, tail: CsrIndices, length: Floats, best: Floats) -> None:
    for r in range(len(best)):
        for slot in range(starts[r], starts[r + 1]):
            best[r] = max(best[r], best[tail[slot]] + length[slot])
