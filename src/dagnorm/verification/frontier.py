"""The parts of the box that wait to be split, in bounded memory."""

import heapq
import itertools
from collections import Counter
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from dagnorm._common.arrays import Floats
from dagnorm.network.flat.maps import Indices
from dagnorm.verification.compiled.reduction import Root
from dagnorm.verification.compiled.relu_dag import Part
from dagnorm.verification.goals import Goals

_MOST_BYTES = 2**28
_ARRAY_BYTES = 200  # what an array takes apart from its numbers


class BoxPart(NamedTuple):
    """A box for the general sweep, which will cut it along ``axis``, or first bound it if −1."""

    low: Floats
    high: Floats
    axis: int = -1


class DagPart(NamedTuple):
    """A part for the compiled search."""

    root: Root
    part: Part


AnyPart = TypeVar("AnyPart", BoxPart, DagPart)


class Entry(NamedTuple, Generic[AnyPart]):
    priority: float
    serial: int  # falls, so that of equal priorities the newest part comes first
    goal: int
    bound: float
    part: AnyPart


class Frontier:
    """Hands out the part of least priority.

    Once memory is full, a decision turns to depth-first search, which stores few more parts. A
    range gives up on closing the smaller half of the gaps.
    """

    def __init__(self, goals: Goals) -> None:
        self.goals = goals
        self._heap: list[Entry] = []
        self._serials = itertools.count()
        self._bytes, self._dag_users = 0, Counter[int]()
        self._parts_of = Counter[int]()

    def __len__(self) -> int:
        return len(self._heap)

    def goals_waiting(self) -> Indices:
        return np.array(sorted(+self._parts_of), np.intp)

    def push(self, goal: int, bound: float, part: AnyPart) -> None:
        if bound > self.goals.target[goal]:
            return
        serial, priority = -next(self._serials), self.goals.priority(goal, bound)
        if self._bytes > _MOST_BYTES and self.goals.is_decision:
            priority = -np.inf  # so that the newest part comes first
        entry = Entry(priority, serial, goal, bound, part)
        heapq.heappush(self._heap, entry)
        self._count(entry, 1)

    def peek(self) -> Entry | None:
        """Return the next entry, after dropping any that a lower target has closed."""
        while self._heap and self._heap[0].bound > self.goals.target[self._heap[0].goal]:
            self._count(heapq.heappop(self._heap), -1)
        return self._heap[0] if self._heap else None

    def pop(self, kind: type[AnyPart]) -> Entry[AnyPart] | None:
        """Remove and return the next entry, if its part is of this kind."""
        entry = self.peek()
        if entry is None or not isinstance(entry.part, kind):
            return None
        self._count(entry, -1)
        return heapq.heappop(self._heap)

    def make_room(self) -> None:
        if self._bytes > _MOST_BYTES and not self.goals.is_decision:
            self._heap.sort()
            while self._heap and self._bytes > _MOST_BYTES / 2:
                entry = self._heap.pop()
                self.goals.give_up(entry.goal, entry.bound)
                self._count(entry, -1)

    def lower_bounds(self) -> Floats:
        """Return what is proved of each goal whose whole box was pushed."""
        bounds = self.goals.target.copy()
        for entry in self._heap:
            bounds[entry.goal] = min(bounds[entry.goal], entry.bound)
        return bounds

    def _count(self, entry: Entry, change: int) -> None:
        """Add or subtract a part's memory. Parts share their DAGs, so each DAG counts once."""
        self._parts_of[entry.goal] += change
        if isinstance(part := entry.part, BoxPart):
            self._bytes += change * 2 * (part.low.nbytes + _ARRAY_BYTES)
            return
        own = part.part
        self._bytes += change * (2 * own.low.nbytes + 5 * own.sign.nbytes + 14 * _ARRAY_BYTES)
        address = own.dag.weights.ctypes.data
        self._dag_users[address] += change
        if self._dag_users[address] == max(change, 0):  # the first user came, or the last one left
            self._bytes += change * own.dag.weights.nbytes
        if not self._dag_users[address]:
            del self._dag_users[address]
