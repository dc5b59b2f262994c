"""All that depends on how a part's coordinates become the DAG's input variables.

For a network, each coordinate is one variable. For a table model, the features are piecewise linear
in each column, so a column has a variable for each of its *knots*. Its coordinate counts knots: at
2.25, knot 2 has the weight 0.75 and knot 3 has 0.25. A linear function of such variables is least
at a knot or at an end.
"""

import numpy as np

from dagnorm._common.arrays import Floats
from dagnorm.network.flat.maps import Indices
from dagnorm.verification.compiled.relu_dag import Part, ReluDag, subroutine


@subroutine
def encode(dag: ReluDag, point: Floats) -> Floats:
    """Return the DAG's variables at a point, with zeros for the ReLUs."""
    values = np.zeros(dag.rows.shape[1])
    for axis in range(len(point)):
        if len(dag.origins) == 0:
            values[axis] = point[axis]
        else:
            knot, share = dag.origins[axis] + int(point[axis]), point[axis] % 1
            values[knot] = 1 - share
            values[knot + (share > 0)] += share
    return values


@subroutine
def minimum(part: Part, c: Floats) -> Floats:
    """Return the least value on a part of each function of the input variables."""
    count, origins = c.shape[1], part.dag.origins
    total, least = np.zeros(count), np.empty(count)
    for axis in range(len(part.low)):
        low, high = part.low[axis], part.high[axis]
        if len(origins) == 0:
            for f in range(count):
                total[f] += min(c[axis, f] * low, c[axis, f] * high)
            continue
        first, last = origins[axis] + int(low), origins[axis] + int(high)
        low_share, high_share = low % 1, high % 1
        second, past = first + (low_share > 0), last + (high_share > 0)
        for f in range(count):
            at_low = c[first, f] + low_share * (c[second, f] - c[first, f])
            least[f] = min(at_low, c[last, f] + high_share * (c[past, f] - c[last, f]))
        for knot in range(first + 1, last + 1):
            for f in range(count):
                least[f] = min(least[f], c[knot, f])
        for f in range(count):
            total[f] += least[f]
    return total


@subroutine
def extremes(part: Part, matrix: Floats, picks: Indices) -> Floats:
    """Return the least values of some rows of a matrix, and then those of their negatives."""
    low, high, origins = part.low, part.high, part.dag.origins
    found = np.zeros(2 * len(picks))
    for f in range(len(picks)):
        c = matrix[picks[f]]
        least = most = 0.0
        if len(origins) == 0:
            for axis in range(len(low)):
                least += min(c[axis] * low[axis], c[axis] * high[axis])
                most += max(c[axis] * low[axis], c[axis] * high[axis])
        for axis in range(len(origins)):
            at_low = _value_at(c, origins[axis], low[axis])
            at_high = _value_at(c, origins[axis], high[axis])
            own_least, own_most = min(at_low, at_high), max(at_low, at_high)
            for value in c[
                origins[axis] + int(low[axis]) + 1 : origins[axis] + int(high[axis]) + 1
            ]:
                own_least, own_most = min(own_least, value), max(own_most, value)
            least, most = least + own_least, most + own_most
        found[f], found[len(picks) + f] = least, -most
    return found


@subroutine
def minimiser(part: Part, c: Floats) -> Floats:
    """Return a point of the part at which one function of the input variables is least."""
    point, origins = np.empty(len(part.low)), part.dag.origins
    for axis in range(len(point)):
        low, high = part.low[axis], part.high[axis]
        if len(origins) == 0:
            point[axis] = low if c[axis] >= 0 else high
            continue
        point[axis], least = high, _value_at(c, origins[axis], high)
        if _value_at(c, origins[axis], low) < least:
            point[axis], least = low, _value_at(c, origins[axis], low)
        for knot in range(int(low) + 1, int(high) + 1):
            if c[origins[axis] + knot] < least:
                point[axis], least = knot, c[origins[axis] + knot]
    return point


@subroutine
def clip(part: Part, c: Floats, room: float) -> None:
    """Shrink the part to where a linear function may be within ``room`` of its least value."""
    low, high, room = part.low, part.high, room * (1 + 1e-12)
    if len(part.dag.origins):
        _clip_to_knots(part, c, room)
        return
    for axis in range(1, len(low)):
        if room < abs(c[axis]) * (high[axis] - low[axis]):
            reach = room / abs(c[axis])
            if c[axis] > 0:
                high[axis] = min(high[axis], np.nextafter(low[axis] + reach, np.inf))
            else:
                low[axis] = max(low[axis], np.nextafter(high[axis] - reach, -np.inf))


@subroutine
def _clip_to_knots(part: Part, c: Floats, room: float) -> None:
    """Move each end inward, a knot at a time, while all that it passes is too high."""
    best = minimiser(part, c)
    for axis in range(1, len(best)):
        origin, whole_from = part.dag.origins[axis], part.dag.whole_from[axis]
        limit = _value_at(c, origin, best[axis]) + room
        low, high = part.low[axis], part.high[axis]
        while np.floor(low) + 1 <= best[axis] and _value_at(c, origin, low) > limit:
            if low < whole_from and c[origin + int(low) + 1] <= limit:
                break
            low = np.floor(low) + 1
        while np.ceil(high) - 1 >= best[axis] and _value_at(c, origin, high) > limit:
            if high <= whole_from and c[origin + int(np.ceil(high)) - 1] <= limit:
                break
            high = np.ceil(high) - 1
        part.low[axis], part.high[axis] = low, high


@subroutine
def used_inputs(part: Part) -> tuple[Indices, Floats, Indices]:
    """Return the input variables that a part uses, bounds on their sizes, and its new origins."""
    dag = part.dag
    used, sizes = np.empty(dag.inputs, np.intp), np.ones(dag.inputs)
    origins, count = dag.origins.copy(), 0
    for axis in range(len(part.low)):
        if len(origins) == 0:
            used[count], sizes[count] = axis, max(-part.low[axis], part.high[axis])
            count += 1
            continue
        origins[axis] = count - int(part.low[axis])
        for knot in range(int(part.low[axis]), int(np.ceil(part.high[axis])) + 1):
            used[count] = dag.origins[axis] + knot
            count += 1
    return used[:count], sizes[:count], origins


@subroutine
def _value_at(c: Floats, origin: int, coordinate: float) -> float:
    knot, share = origin + int(coordinate), coordinate - int(coordinate)
    return c[knot] + share * (c[knot + (share > 0)] - c[knot])
