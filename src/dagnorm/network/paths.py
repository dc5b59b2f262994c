"""Single paths through a network: the deepest and the heaviest, from the max-plus sweep."""

import heapq
from collections.abc import Iterator
from functools import reduce
from itertools import count
from operator import mul
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dagnorm._common.magnitude import Magnitude
from dagnorm.network import scaled_sum
from dagnorm.network.devices import in_float64
from dagnorm.network.ops import Input, Node
from dagnorm.network.position_classes import Indices, stored_positions
from dagnorm.network.query import MassQuery
from dagnorm.network.symbol import NonlinearFactor, Symbol, Term, factor_value


class PathStop(NamedTuple):
    """A neuron on a path, and the factor of the edge by which the path enters it."""

    node: Node | None  # None is the constant input
    position: int
    factor: float = 1.0


class _Way(NamedTuple):
    """An edge into a neuron, with log2 of the mass of the heaviest path that ends with it."""

    score: float
    factor: float
    tail: PathStop


def depth(query: MassQuery, *, maxima: bool) -> int:
    """Return the most activations on one path, with or without the gates of its maxima."""

    def cost(term: Term) -> Tensor | None:
        if not isinstance(term.factor, NonlinearFactor):
            return None
        gates = term.factor.depth if maxima or term.factor.activation else 0
        return torch.full(term.factor.shape, float(gates), device=query.device)

    with query.sweep_context():
        starts = {site: torch.zeros_like(mass[0].values) for site, mass in query.sources.items()}
        return int(max(0.0, query.sweep.heaviest(starts, cost)[query.plan.end].item()))


def heaviest(query: MassQuery, k: int) -> Iterator[tuple[Magnitude, list[PathStop]]]:
    """Yield up to ``k`` paths of non-zero mass, heaviest first, each from its start.

    One sweep finds the heaviest way into every neuron. A further path follows an earlier one back
    from its output, leaves it by one edge, and goes on by the heaviest way (Lawler's method).
    """
    ways, tie_breaker = _HeaviestWays(query), count()
    # Each entry is the end of a path, output first, under −log2 of its heaviest completion.
    heap: list[tuple[float, int, list[PathStop]]] = []
    for output in query.dag.outputs:
        scores = ways.best(output, np.arange(output.size))
        for i in _top(scores, k):
            heap.append((-scores[i], next(tie_breaker), [PathStop(output, int(i))]))
    heapq.heapify(heap)
    for remaining in range(k, 0, -1):
        if not heap:
            return
        cost, _, stops = heapq.heappop(heap)
        while (node := stops[-1].node) and not isinstance(node.op, Input):
            best, *others = ways.into(node, stops[-1].position, remaining)
            for way in others:
                entry = cost + best.score - way.score, next(tie_breaker), _extend(stops, way)
                heapq.heappush(heap, entry)
            stops = _extend(stops, best)
        start = 2.0 ** ways.best(node, np.array([stops[-1].position]))[0]
        yield reduce(mul, (stop.factor for stop in stops), Magnitude(start)), stops[::-1]


def _extend(stops: list[PathStop], way: _Way) -> list[PathStop]:
    """Return a path, listed from its output back, with one more edge."""
    return [*stops[:-1], stops[-1]._replace(factor=way.factor), way.tail]


class _HeaviestWays:
    """log2 of the heaviest way into each neuron, and the edges that achieve it."""

    def __init__(self, query: MassQuery) -> None:
        self.query = query

        def cost(term: Term) -> Tensor | None:
            if term.factor is None:
                return None
            return in_float64(query.factors[term]).to(query.device).abs().log2_()

        query.total()  # raises if a weight is not finite
        with query.sweep_context():
            entries = {site: scaled_sum.entries(mass) for site, mass in query.sources.items()}
            starts = {site: m.log2() + e * (m > 0) for site, (m, e) in entries.items()}
            self.scores = query.sweep.heaviest(starts, cost)

    def best(self, node: Node | None, positions: Indices) -> NDArray[np.float64]:
        """Return log2 of the mass of the heaviest path into each of some neurons."""
        plan = self.query.plan
        site = Symbol.CONSTANT if node is None else plan.sites[node]
        stored = stored_positions(plan.symbol.axes(site), positions)
        return _take(self.scores[site], stored)

    def into(self, node: Node, position: int, k: int) -> list[_Way]:
        """Return the ``k`` heaviest ways into a neuron, heaviest first."""
        ways = []
        for edges in node.op.edges(node, np.array([position])):
            source = None if edges.port is None else node.inputs[edges.port]
            exists = edges.sources >= 0
            factor = factor_value(edges.factor, self.query.rule, self.query.values)
            tails = edges.sources[exists]
            if isinstance(factor, Tensor) and edges.entries is not None:
                factors = np.abs(_take(factor, edges.entries[exists]))
            else:
                factors = np.full(len(tails), abs(float(factor)))
            with np.errstate(divide="ignore"):
                scores = self.best(source, tails) + np.log2(factors)
            ways += [
                _Way(scores[i], factors[i], PathStop(source, int(tails[i])))
                for i in _top(scores, k)
            ]
        return sorted(ways, key=lambda way: -way.score)[:k]


def _take(tensor: Tensor, positions: Indices) -> NDArray[np.float64]:
    index = torch.as_tensor(positions, device=tensor.device)
    return tensor.detach().take(index).cpu().double().numpy()


def _top(scores: NDArray[np.float64], k: int) -> list[int]:
    """Return the indices of the ``k`` largest scores that are finite, largest first."""
    return [i for i in np.argsort(-scores, kind="stable")[:k] if scores[i] > -np.inf]
