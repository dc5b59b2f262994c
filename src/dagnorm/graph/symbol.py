"""Path norms of a graph: sums over all paths, in one pass over the edges (equation 17).

The *symbol* is the linear network in which each edge is replaced by its *factor*: ``|w|`` for a
trainable or fixed edge, and the base for a ReLU edge. A path's *mass* is the product of its
factors, each to the power ``q``. A node's mass is the sum over the paths that reach it, and its
*gain* is the sum over the paths from it to the outputs. No function here takes the q-th root.
"""

import math
from numbers import Real

import numpy as np
from numpy.typing import NDArray

from dagnorm._common.arrays import Floats
from dagnorm._common.compiled import Kernel
from dagnorm._common.errors import DagnormError
from dagnorm._common.magnitude import Magnitudes
from dagnorm.graph.csr import Csr, CsrIndices, SortedEdges
from dagnorm.graph.edges import RELU, EdgeTable, Positions

MIN_Q = 1e-6  # the q-th root multiplies the sweep's rounding error by 1/q
MAX_Q = 1e6  # keeps the exponent of the longest possible path within 64 bits

# A mass is stored as a value within 2^±256, times 2 to a multiple of 512. A node's tails then
# mostly share their exponent, so their values can be added as ordinary floats.
_EXPONENT_STEP = 512
_LOW, _HIGH = 2.0**-257, 2.0**257
_SHIFT_TO_ZERO = -2200  # any float times 2 to this power is 0


def masses(
    arrays: SortedEdges,
    *,
    base: float,
    q: float = 1,
    inputs: Floats | float = 1.0,
    constant: float = 1.0,
    at: Positions | slice | None = None,
) -> Magnitudes:
    """Return the mass that reaches the nodes ``at``, by default each output.

    A path starts with the q-th power of its entry in ``inputs``, or of ``constant``: 0 drops the
    bias edges.
    """
    edges = arrays.edges
    check_base_and_q(base, q)
    seeds = Magnitudes(start_masses(edges, inputs, constant)) ** q
    at = edges.outputs if at is None else at
    return _sweep_from(arrays.forward, arrays.forward_weight, base, q, edges.starts, seeds, at)


def gains(
    arrays: SortedEdges, *, base: float, q: float = 1, at: Positions | None = None
) -> Magnitudes:
    """Return the mass carried to the summed outputs from the nodes ``at``, or from each input."""
    nodes, uses = np.unique(arrays.edges.outputs, return_counts=True)
    at = arrays.edges.inputs if at is None else at
    return _sweep_from(
        arrays.backward, arrays.backward_weight, base, q, nodes, Magnitudes(uses), at
    )


def edge_masses(
    arrays: SortedEdges,
    *,
    base: float,
    q: float = 1,
    inputs: Floats | float = 1.0,
    pruned: SortedEdges | None = None,
) -> Magnitudes:
    """Return the mass of the paths through each edge.

    ``pruned`` is the graph with some weights set to 0. A path then counts only at the first
    zeroed edge on it, so the sum over those edges is the mass that pruning them takes away.
    """
    edges = arrays.edges
    arriving = masses(pruned or arrays, base=base, q=q, inputs=inputs, at=edges.source)
    leaving = gains(arrays, base=base, q=q, at=edges.target)
    return arriving * leaving * Magnitudes(factors(edges, base)) ** q


def factors(edges: EdgeTable, base: float) -> Floats:
    """Return each edge's entry in the absolute symbol."""
    check_base_and_q(base, 1)
    return np.where(edges.kind == RELU, float(base), np.abs(edges.weight))


def start_masses(edges: EdgeTable, inputs: Floats | float, constant: float = 1.0) -> Floats:
    """Return the mass of each of ``edges.starts``."""
    return np.append(np.broadcast_to(inputs, edges.inputs.shape), [constant] * len(edges.constant))


def check_base_and_q(base: float, q: float) -> None:
    """Refuse a base or a power for which no path norm is defined."""
    if not (isinstance(base, Real) and 0 <= base < math.inf):
        raise DagnormError(f"The base must be a finite number, at least 0, not {base!r}.")
    if not (isinstance(q, Real) and MIN_Q <= q <= MAX_Q):
        raise DagnormError(f"q must be from {MIN_Q:f} to {MAX_Q:,.0f}, not {q!r}.")


def _sweep_from(
    csr: Csr,
    weight: Floats,
    base: float,
    q: float,
    nodes: Positions,
    seeds: Magnitudes,
    at: Positions | slice,
) -> Magnitudes:
    """Start the ``nodes`` at the masses ``seeds``, sweep, and return the masses ``at``."""
    value, exponent = np.zeros(len(csr.row)), np.zeros(len(csr.row), np.int64)
    seeded, wanted = csr.row[nodes], csr.row[at]
    value[seeded], exponent[seeded] = seeds.mantissas, seeds.exponents
    scale = np.array([1.0, 1.0, base], np.float64)  # by kind; a ReLU edge's weight is 1
    _sweep(csr.starts, csr.tail, csr.kind, weight, scale, float(q), value, exponent)
    return Magnitudes(value[wanted], exponent[wanted])


@Kernel
def _power(factor: float, q: float) -> float:
    if q == 1:
        return factor
    return factor * factor if q == 2 else factor**q


@Kernel
def _scale_by_power_of_2(value: float, shift: int) -> float:
    return math.ldexp(value, max(shift, _SHIFT_TO_ZERO))  # ldexp's exponent has only 32 bits


@Kernel
def _wide_power(factor: float, q: float) -> tuple[float, int]:
    """Return ``factor**q`` as a value within the safe range and an exponent."""
    direct = _power(factor, q)
    if _LOW < direct < _HIGH:
        return direct, 0
    mantissa, exponent = math.frexp(factor)
    if q == 1:
        return mantissa, exponent
    whole = math.floor(q * exponent)
    rest = (q * exponent - whole) + q * math.log2(mantissa)
    return 2.0 ** (rest - math.floor(rest)), whole + math.floor(rest)


@Kernel
def _sweep(
    starts: CsrIndices,
    tail: CsrIndices,
    kind: NDArray[np.uint8],
    weight: Floats,
    scale: Floats,
    q: float,
    value: Floats,
    exponent: NDArray[np.int64],
) -> None:
    """Add to each row's mass that of its tails, times their factors."""
    uses_exponents = False  # stays False while all sums fit a float without one
    for row in range(len(value)):
        slots = range(np.uint64(starts[row]), np.uint64(starts[row + 1]))
        if value[row] == 0:
            # Try an ordinary sum. It is right if the tails share an exponent and it is in range.
            if slots.start == slots.stop:
                continue
            total, top, mixed = 0.0, 0, 0
            if uses_exponents:
                top = exponent[tail[slots.start]]
            for slot in slots:
                total += _power(abs(weight[slot]) * scale[kind[slot]], q) * value[tail[slot]]
                if uses_exponents:
                    mixed |= exponent[tail[slot]] ^ top
            if not mixed and _LOW < total < _HIGH:
                value[row] = total
                if uses_exponents:
                    exponent[row] = top
                continue

        # Otherwise add term by term, at the largest exponent `top` seen so far.
        total, top = value[row], exponent[row]
        for slot in slots:
            factor, arriving = abs(weight[slot]) * scale[kind[slot]], value[tail[slot]]
            if factor == 0 or arriving == 0:
                continue
            power, level = _wide_power(factor, q)
            term, level = power * arriving, level + exponent[tail[slot]]
            if level == top:
                total += term
            elif total == 0:
                total, top = term, level
            elif level > top:
                total, top = term + _scale_by_power_of_2(total, top - level), level
            else:
                total += _scale_by_power_of_2(term, level - top)
        if total != 0:
            mantissa, shift = math.frexp(total)
            level = (top + shift + _EXPONENT_STEP // 2) // _EXPONENT_STEP * _EXPONENT_STEP
            value[row], exponent[row] = math.ldexp(mantissa, top + shift - level), level
            uses_exponents = uses_exponents or level != 0
