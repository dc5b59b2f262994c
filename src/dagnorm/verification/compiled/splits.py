"""Where to split a part whose bound is not yet good enough."""

import numpy as np

from dagnorm._common.arrays import Floats
from dagnorm.verification.compiled.bounds import Lines
from dagnorm.verification.compiled.inputs import encode
from dagnorm.verification.compiled.relu_dag import Part, layer_matrix, subroutine
from dagnorm.verification.compiled.tuning import Tuned

# Where each part gets new hidden bounds, a split also narrows the ReLUs after it. So a layer counts
# for less than the one before, and a ReLU whose lower line was used counts for something.
_LAYER_DISCOUNT, _LOWER_LINE_WEIGHT = 0.3, 0.3
_TIE_BREAK = 1e-3


@subroutine
def looseness(part: Part, lines: Lines, c: Floats, tightens: bool) -> Floats:
    """Estimate what each ReLU's lines cost the bound (Bunel et al., 2020).

    It is 0 exactly for the ReLUs whose sign is known.
    """
    dag, costs = part.dag, np.zeros(len(part.sign))
    lower_line_weight = _LOWER_LINE_WEIGHT if tightens else _TIE_BREAK
    for layer in range(len(dag.starts) - 1):
        discount = _LAYER_DISCOUNT**layer if tightens else 1.0
        for j in range(dag.starts[layer], dag.starts[layer + 1]):
            if lines.intercept[j] > 0:
                coefficient = c[dag.inputs + j]
                weight = -coefficient if coefficient < 0 else lower_line_weight * coefficient
                costs[j] = max(discount * weight * lines.intercept[j], 1e-200)
    return costs


@subroutine
def loosest_axis(part: Part, lines: Lines, costs: Floats) -> int:
    """Return the coordinate whose width loosens the bound most, or 0 if none can be halved.

    Each ReLU's cost is charged to the coordinates by how far each moves what it reads.
    """
    dag, axes = part.dag, len(part.low)
    moves = np.zeros((dag.rows.shape[1], axes))  # of each variable, by each coordinate
    at_low = encode(dag, part.low)
    for axis in range(axes):
        point = part.low.copy()
        point[axis] = part.high[axis]
        at_high = encode(dag, point)
        for variable in range(dag.inputs):
            moves[variable, axis] = at_high[variable] - at_low[variable]
    charges = np.zeros(axes)
    for layer in range(len(dag.starts) - 1):
        start = dag.starts[layer]
        reads = np.dot(layer_matrix(dag, layer), moves[: dag.inputs + start])
        for i in range(len(reads)):
            j, width = start + i, 1e-300
            for axis in range(axes):
                width += abs(reads[i, axis])
                moves[dag.inputs + j, axis] = reads[i, axis] * lines.chord[j]
            for axis in range(axes):
                charges[axis] += costs[j] * abs(reads[i, axis]) / width
    loosest, most = 0, -1.0
    for axis in range(1, axes):
        low, high = part.low[axis], part.high[axis]
        charge = charges[axis] + 1e-250 * (high - low)  # if nothing is charged, the widest
        if charge > most and low < low / 2 + high / 2 < high:
            loosest, most = axis, charge
    return loosest


@subroutine
def split(part: Part, tuned: Tuned, axis: int, relu: int) -> tuple[Part, Part]:
    """Halve a coordinate or, if ``axis`` is 0, split a ReLU. The worse half comes second."""
    below = part
    above = Part(
        part.dag,
        part.low.copy(),
        part.high.copy(),
        part.lower.copy(),
        part.upper.copy(),
        part.sign.copy(),
        part.alpha.copy(),
        part.beta.copy(),
        part.mix.copy(),
    )
    if axis == 0:
        below.upper[relu] = above.lower[relu] = 0.0
        below.sign[relu], above.sign[relu] = -1.0, 1.0
        return (below, above) if tuned.reads[relu] > 0 else (above, below)
    middle, whole_from = part.low[axis] / 2 + part.high[axis] / 2, part.dag.whole_from[axis]
    if part.high[axis] > whole_from:  # cut between two whole values
        below.high[axis] = max(np.floor(middle), whole_from)
        above.low[axis] = below.high[axis] + 1
    else:
        below.high[axis] = above.low[axis] = middle
    return (below, above) if tuned.point[axis] > below.high[axis] else (above, below)
