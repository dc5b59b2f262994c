"""The sweep of the symbol: sums over all paths, in one pass over the edges (equation 17).

A path's mass is the product of its factors: ``|w|`` for a trainable or fixed edge and the base
for a ReLU edge, each to the power ``q``. No function here takes the q-th root.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from numbers import Real
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dagnorm.arrays import Floats
from dagnorm.errors import DagnormError
from dagnorm.graph.compiled import kernel
from dagnorm.graph.csr import Csr, Indices
from dagnorm.graph.edges import RELU, NodeName, Positions, real_array
from dagnorm.magnitude import Magnitudes

if TYPE_CHECKING:
    from dagnorm.graph.core import Graph


MIN_Q = 1e-6  # the q-th root multiplies the sweep's rounding error by 1/q
MAX_Q = 1e6  # keeps the exponent of the longest possible path within 64 bits

# A mass is a value within 2^±256, times 2 to a multiple of 512. Neighbours then mostly share
# their exponent, and their sum is a plain one whose underflowing terms are negligible.
_STEP = 512
_LOW, _HIGH = 2.0**-257, 2.0**257


def masses(
    graph: Graph,
    *,
    base: float,
    q: float = 1,
    inputs: ArrayLike | None = None,
    constant: float = 1.0,
    at: Iterable[NodeName] | None = None,
) -> Magnitudes:
    """Return the mass that reaches each node of ``at``, by default each output.

    A path starts with the q-th power of its entry in ``inputs`` (by default 1), or of
    ``constant``: 0 drops the bias edges.
    """
    where = graph._edges.outputs if at is None else graph.positions(at)
    return _forward(graph, base, q, inputs, constant, where)


def gains(
    graph: Graph, *, base: float, q: float = 1, at: Iterable[NodeName] | None = None
) -> Magnitudes:
    """Return the mass carried to the summed outputs from each node of ``at``, or each input."""
    return _backward(graph, base, q, graph._edges.inputs if at is None else graph.positions(at))


def edge_slopes(
    graph: Graph,
    *,
    base: float,
    q: float = 1,
    inputs: ArrayLike | None = None,
    remaining: ArrayLike | None = None,
) -> Magnitudes:
    """Return each edge's mass at the tail times its gain at the head.

    That is the derivative of the summed mass by the edge's factor, also where the weight is 0.
    """
    edges = graph._edges
    upstream = graph if remaining is None else graph._reweighted(remaining)
    arriving = _forward(upstream, base, q, inputs, 1.0, edges.source)
    return arriving * _backward(graph, base, q, edges.target)


def edge_masses(
    graph: Graph,
    *,
    base: float,
    q: float = 1,
    inputs: ArrayLike | None = None,
    remaining: ArrayLike | None = None,
) -> Magnitudes:
    """Return the mass of the paths through each edge.

    ``remaining`` is the graph's weights with some set to 0. A path then counts only at the first
    zeroed edge on it, so the sum over those edges is the mass that pruning them takes away.
    """
    slopes = edge_slopes(graph, base=base, q=q, inputs=inputs, remaining=remaining)
    return slopes * Magnitudes(factors(graph, base)) ** q


def factors(graph: Graph, base: float) -> Floats:
    """Return each edge's entry in the absolute symbol."""
    check_base_and_q(base, 1)
    return np.where(graph.kind == RELU, float(base), np.abs(graph.weight))


def start_masses(
    graph: Graph, inputs: ArrayLike | None, constant: float
) -> tuple[Positions, Floats]:
    """Return the nodes at which paths start, and the mass of each."""
    edges = graph._edges
    given = real_array("The inputs' masses", 1.0 if inputs is None else inputs).ravel()
    if len(given) not in (1, len(edges.inputs)):
        raise DagnormError(
            f"Give one mass for each of {len(edges.inputs)} inputs, not {len(given)}."
        )
    mass = np.append(np.broadcast_to(given, edges.inputs.shape), [constant] * len(edges.constant))
    if not ((mass >= 0) & (mass < np.inf)).all():
        raise DagnormError("The mass of an input must be finite and at least 0.")
    return edges.starts, mass


def check_base_and_q(base: float, q: float) -> None:
    """Refuse a base or a power for which no path norm is defined."""
    if not (isinstance(base, Real) and 0 <= base < math.inf):
        raise DagnormError(f"The base must be a finite number, at least 0, not {base!r}.")
    if not (isinstance(q, Real) and MIN_Q <= q <= MAX_Q):
        raise DagnormError(f"q must be from {MIN_Q:f} to {MAX_Q:,.0f}, not {q!r}.")


def _forward(
    graph: Graph, base: float, q: float, inputs: ArrayLike | None, constant: float, at: Positions
) -> Magnitudes:
    check_base_and_q(base, q)
    nodes, mass = start_masses(graph, inputs, constant)
    return _run(graph._forward, graph._forward_weight, base, q, nodes, Magnitudes(mass) ** q, at)


def _backward(graph: Graph, base: float, q: float, at: Positions) -> Magnitudes:
    check_base_and_q(base, q)
    nodes, uses = np.unique(graph._edges.outputs, return_counts=True)
    return _run(graph._backward, graph._backward_weight, base, q, nodes, Magnitudes(uses), at)


def _run(
    layout: Csr,
    weight: Floats,
    base: float,
    q: float,
    nodes: Positions,
    seeds: Magnitudes,
    at: Positions,
) -> Magnitudes:
    value, exponent = np.zeros(len(layout.row)), np.zeros(len(layout.row), np.int64)
    seeded, wanted = layout.row[nodes], layout.row[at]
    value[seeded], exponent[seeded] = seeds.mantissas, seeds.exponents
    scale = np.array([1.0, 1.0, base], np.float64)  # by kind; a ReLU edge's weight is 1
    _sweep(layout.starts, layout.tail, layout.kind, weight, scale, float(q), value, exponent)
    return Magnitudes(value[wanted], exponent[wanted])


@kernel
def _power(factor: float, q: float) -> float:
    if q == 1:
        return factor
    return factor * factor if q == 2 else factor**q


@kernel
def _shifted(value: float, shift: int) -> float:
    return math.ldexp(value, max(shift, -2200))  # ldexp takes 32 bits


@kernel
def _wide_power(factor: float, q: float) -> tuple[float, int]:
    """Return ``factor**q`` as a value within the safe range and an exponent."""
    plain = _power(factor, q)
    if _LOW < plain < _HIGH:
        return plain, 0
    mantissa, exponent = math.frexp(factor)
    if q == 1:
        return mantissa, exponent
    whole = math.floor(q * exponent)
    rest = (q * exponent - whole) + q * math.log2(mantissa)
    return 2.0 ** (rest - math.floor(rest)), whole + math.floor(rest)


@kernel
def _sweep(
    starts: Indices,
    tail: Indices,
    kind: NDArray[np.uint8],
    weight: Floats,
    scale: Floats,
    q: float,
    value: Floats,
    exponent: NDArray[np.int64],
) -> None:
    """Add to each row's mass that of its tails, times their factors."""
    wide = False  # until an exponent is needed, none is read
    for row in range(len(value)):
        slots = range(np.uint64(starts[row]), np.uint64(starts[row + 1]))
        if value[row] == 0:
            if slots.start == slots.stop:
                continue
            total, top, mixed = 0.0, 0, 0
            if wide:
                top = exponent[tail[slots.start]]
            for slot in slots:
                total += _power(abs(weight[slot]) * scale[kind[slot]], q) * value[tail[slot]]
                if wide:
                    mixed |= exponent[tail[slot]] ^ top
            if not mixed and _LOW < total < _HIGH:
                value[row] = total
                if wide:
                    exponent[row] = top
                continue

        total, top = value[row], exponent[row]
        for slot in slots:
            factor, arriving = abs(weight[slot]) * scale[kind[slot]], value[tail[slot]]
            if factor == 0 or arriving == 0:
                continue
            power, level = _wide_power(factor, q)
            term, level = power * arriving, level + exponent[tail[slot]]
            if level == top:
                total += term
            elif total == 0 or level > top:
                total, top = term + (_shifted(total, top - level) if total else 0.0), level
            else:
                total += _shifted(term, level - top)
        if total != 0:
            mantissa, shift = math.frexp(total)
            level = (top + shift + _STEP // 2) // _STEP * _STEP
            value[row], exponent[row] = math.ldexp(mantissa, top + shift - level), level
            wide = wide or level != 0
