"""Linear lower bounds on a `ReluDag`: the method of ``sweep.py``, for one part at a time.

Coefficients are shaped (variables, functions), so that each layer takes one matrix product.
"""

from typing import NamedTuple

import numpy as np

from dagnorm._common.arrays import Floats
from dagnorm.verification.compiled.inputs import encode, extremes, minimum
from dagnorm.verification.compiled.relu_dag import (
    Part,
    ReluDag,
    is_needed,
    layer_matrix,
    own_rounding,
    subroutine,
)


class Lines(NamedTuple):
    """The line above each ReLU. For a ReLU of known sign it is the ReLU itself."""

    chord: Floats
    intercept: Floats


@subroutine
def draw_lines(part: Part, lines: Lines, start: int, stop: int) -> None:
    """Fill in the lines of some ReLUs from their bounds."""
    margin = own_rounding(part.dag)
    for j in range(start, stop):
        lower, upper = part.lower[j], part.upper[j]
        if lower < 0 < upper:
            lines.chord[j] = upper / (upper - lower)
            lines.intercept[j] = -lower * lines.chord[j] + margin * (upper - lower)
        else:
            lines.chord[j] = 1.0 if lower >= 0 else 0.0
            lines.intercept[j] = 0.0


@subroutine
def default_slopes(lines: Lines) -> Floats:
    """Give each ReLU the lower line of slope 0 or 1 that leaves the smaller gap."""
    alpha = np.empty(len(lines.chord))
    for j in range(len(alpha)):
        alpha[j] = 1.0 if lines.chord[j] > 0.5 else 0.0
    return alpha


@subroutine
def backward(
    dag: ReluDag, layers: int, c: Floats, lines: Lines, alpha: Floats, pull: Floats, error: Floats
) -> None:
    """Send coefficients back through the first layers, so as to bound their functions from below.

    Afterwards the inputs' coefficients in ``c`` give a linear lower bound, up to ``error``. Each
    ReLU keeps the coefficient with which it was reached. ``pull`` is each split's signed
    multiplier: where ``sign · z ≥ 0``, subtracting ``β · sign · z`` can only lower a function.
    """
    count = c.shape[1]
    for layer in range(layers - 1, -1, -1):
        start, stop = dag.starts[layer], dag.starts[layer + 1]
        before = np.empty((stop - start, count))
        for j in range(start, stop):
            chord, intercept, own_error = lines.chord[j], lines.intercept[j], dag.errors[j]
            low_slope, own_pull = alpha[j], pull[j]
            for f in range(count):
                value = c[dag.inputs + j, f]
                passed = value * (low_slope if value >= 0 else chord) - own_pull
                before[j - start, f] = passed
                c[0, f] += min(value, 0.0) * intercept
                error[f] += abs(passed) * own_error
        matrix = layer_matrix(dag, layer).T
        # BLAS is far quicker on one column if it is passed as a vector.
        added = np.dot(matrix, before.ravel()) if count == 1 else np.dot(matrix, before).ravel()
        total = c.ravel()
        for at in range(len(added)):
            total[at] += added[at]


@subroutine
def tighten(part: Part) -> bool:
    """Narrow the bounds on the open and the split ReLUs, layer by layer.

    Return False if the bounds cross, which shows that no input satisfies the part's splits.
    """
    dag, lines = part.dag, Lines(np.zeros(len(part.sign)), np.zeros(len(part.sign)))
    no_pull, picks = np.zeros(len(part.sign)), np.empty(len(part.sign), np.intp)
    for layer in range(len(dag.starts) - 1):
        start, stop, matrix = dag.starts[layer], dag.starts[layer + 1], layer_matrix(dag, layer)
        count = 0
        for j in range(start, stop):
            if is_needed(part.lower[j], part.upper[j], part.sign[j]):
                picks[count] = j
                count += 1
        error = np.zeros(2 * count)
        if layer == 0 or count == 0:
            least = extremes(part, matrix, picks[:count])
        else:
            c = np.empty((matrix.shape[1], 2 * count))
            for k in range(len(c)):
                for f in range(count):  # an upper bound is a lower bound on the negative
                    c[k, f] = matrix[picks[f] - start, k]
                    c[k, count + f] = -c[k, f]
            backward(dag, layer, c, lines, default_slopes(lines), no_pull, error)
            least = minimum(part, c)
        for f in range(count):
            j, negated = picks[f], count + f
            part.lower[j] = max(part.lower[j], least[f] - error[f] - dag.errors[j])
            part.upper[j] = min(part.upper[j], error[negated] - least[negated] + dag.errors[j])
            if part.lower[j] > part.upper[j]:
                return False
        draw_lines(part, lines, start, stop)
    return True


@subroutine
def greatest_row(dag: ReluDag, point: Floats) -> float:
    """Run the DAG at one point, and return the greatest of its rows."""
    values = encode(dag, point)
    for layer in range(len(dag.starts) - 1):
        first = dag.inputs + dag.starts[layer]
        z = np.dot(layer_matrix(dag, layer), values[:first])
        for j in range(len(z)):
            values[first + j] = max(z[j], 0.0)
    greatest = -np.inf
    for value in np.dot(dag.rows, values):
        greatest = max(greatest, value)
    return greatest
