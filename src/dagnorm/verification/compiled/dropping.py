"""Dropping the ReLUs whose sign has become known on a part of the box, and the unused knots."""

import numpy as np

from dagnorm._common.arrays import Floats
from dagnorm.network.flat.maps import Indices
from dagnorm.verification.compiled.inputs import used_inputs
from dagnorm.verification.compiled.relu_dag import (
    Part,
    ReluDag,
    copy_into,
    is_needed,
    layer_matrix,
    own_rounding,
    subroutine,
)


@subroutine
def drop_known(part: Part) -> Part:
    """Return the part with a smaller DAG: an active ReLU gives way to what it reads."""
    dag, layers = part.dag, len(part.dag.starts) - 1
    used, input_sizes, origins = used_inputs(part)
    # For each new variable, which old one it is, and a bound on its absolute value.
    old, sizes = np.empty(dag.rows.shape[1], np.intp), np.empty(dag.rows.shape[1])
    inputs = width = len(used)
    for k in range(inputs):
        old[k], sizes[k] = used[k], input_sizes[k]
    starts, offsets = np.zeros(layers + 1, np.intp), np.zeros(layers + 1, np.intp)
    for layer in range(layers):
        for j in range(dag.starts[layer], dag.starts[layer + 1]):
            if is_needed(part.lower[j], part.upper[j], part.sign[j]):
                old[width], sizes[width] = dag.inputs + j, max(-part.lower[j], part.upper[j])
                width += 1
        starts[layer + 1] = width - inputs
        reach = inputs + starts[layer]
        offsets[layer + 1] = offsets[layer] + reach * (starts[layer + 1] - starts[layer])
    kept = np.empty(width - inputs, np.intp)
    for k in range(len(kept)):
        kept[k] = old[inputs + k] - dag.inputs

    # The first layer reads no ReLU. Every other function is rewritten, with the rows last.
    unchanged = starts[min(1, layers)]
    functions = np.zeros((len(kept) - unchanged + len(dag.rows), dag.rows.shape[1]))
    errors = np.empty(len(kept) + len(dag.rows))
    for layer in range(layers):
        matrix = layer_matrix(dag, layer)
        for k in range(starts[layer], starts[layer + 1]):
            errors[k] = dag.errors[kept[k]]
            if layer > 0:
                copy_into(functions[k - unchanged], matrix[kept[k] - dag.starts[layer]])
    for r in range(len(dag.rows)):
        errors[len(kept) + r] = dag.row_errors[r]
        copy_into(functions[len(kept) - unchanged + r], dag.rows[r])
    for layer in range(layers - 1, -1, -1):
        later = starts[layer + 1]
        _substitute(part, layer, functions[later - unchanged :], errors[later:])

    weights, rows = np.empty(offsets[-1]), np.empty((len(dag.rows), width))
    share, filled = own_rounding(dag), 0
    for layer in range(layers):
        matrix, reach = layer_matrix(dag, layer), inputs + starts[layer]
        for k in range(starts[layer], starts[layer + 1]):
            source = functions[k - unchanged] if layer > 0 else matrix[kept[k]]
            errors[k] += share * _gather(source, old, sizes, weights[filled : filled + reach])
            filled += reach
    for r in range(len(rows)):
        source = functions[len(kept) - unchanged + r]
        errors[len(kept) + r] += share * _gather(source, old, sizes, rows[r])

    count = 0  # of the layers that are not empty
    for layer in range(layers):
        if starts[layer + 1] > starts[count]:
            count += 1
            starts[count], offsets[count] = starts[layer + 1], offsets[layer + 1]
    smaller = ReluDag(
        inputs,
        origins,
        dag.whole_from,
        starts[: count + 1],
        weights,
        offsets[: count + 1],
        errors[: len(kept)],
        rows,
        errors[len(kept) :],
    )
    lower, upper = _select(part.lower, kept), _select(part.upper, kept)
    sign, alpha, beta = (
        _select(part.sign, kept),
        _select(part.alpha, kept),
        _select(part.beta, kept),
    )
    return Part(smaller, part.low, part.high, lower, upper, sign, alpha, beta, part.mix)


@subroutine
def _substitute(part: Part, layer: int, functions: Floats, errors: Floats) -> None:
    """Replace a layer's active ReLUs by what they read, in some functions of the variables."""
    dag, start = part.dag, part.dag.starts[layer]
    matrix = layer_matrix(dag, layer)
    active, count = np.empty(len(matrix), np.intp), 0
    for j in range(start, start + len(matrix)):
        if part.lower[j] >= 0 and part.sign[j] == 0:
            active[count] = j
            count += 1
    if count == 0:
        return
    reads, through = np.empty((count, matrix.shape[1])), np.empty((len(functions), count))
    for k in range(count):
        copy_into(reads[k], matrix[active[k] - start])
    for f in range(len(functions)):
        for k in range(count):
            through[f, k] = functions[f, dag.inputs + active[k]]
            errors[f] += abs(through[f, k]) * dag.errors[active[k]]
    added = np.dot(through, reads)
    for f in range(len(functions)):
        for variable in range(added.shape[1]):
            functions[f, variable] += added[f, variable]


@subroutine
def _gather(function: Floats, old: Indices, sizes: Floats, destination: Floats) -> float:
    """Write a function in the new variables, and return a bound on its terms' absolute sum."""
    terms = 0.0
    for k in range(len(destination)):
        destination[k] = function[old[k]]
        terms += abs(destination[k]) * sizes[k]
    return terms


@subroutine
def _select(values: Floats, picks: Indices) -> Floats:
    selected = np.empty(len(picks))
    for k in range(len(picks)):
        selected[k] = values[picks[k]]
    return selected
