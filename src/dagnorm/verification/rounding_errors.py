"""How far rounding can move a model's outputs, by a Euclidean sweep that suits any size."""

import math

import numpy as np

from dagnorm._common.arrays import Floats
from dagnorm.network.flat.program import Program
from dagnorm.network.flat.steps import Nonlinear, Pool, Step, Sum


def rounding_errors(program: Program, X: Floats, distance: Floats) -> Floats:
    """Bound the Euclidean length of the outputs' error, within a Euclidean distance of each row.

    Each step has two lengths. ``error`` is between the model and exact arithmetic at one input.
    ``drift`` is between the model at any of those inputs and exact arithmetic at the row. A
    step multiplies those of its sources by its ``gains``, and adds a ``fresh`` error of its own.
    """
    precision, own = program.precision, program.own_rounding
    error: dict[Step, Floats] = {}
    drift: dict[Step, Floats] = {}
    for step, known in program.values(X):
        size, root = _length(known[step]), math.sqrt(step.size)
        if isinstance(step, Sum):
            gains = [linear_map.norm for _, linear_map in step.parts]
            terms = sum(
                (linear_map.absolute.forward(abs(known[s])) for s, linear_map in step.parts),
                step.shift_terms,
            )
            moved = sum(
                linear_map.norm_by_sums * drift[source] for source, linear_map in step.parts
            )
            fresh = (precision.of_sum(step.terms) + own) * (_length(terms) + moved)
            fresh += root * step.terms * precision.underflow
            fresh[terms.max(1) + moved > precision.largest] = np.nan
        elif isinstance(step, Nonlinear):
            (source,) = step.sources
            gains = [step.take.norm if isinstance(step, Pool) else step.lipschitz]
            fresh = np.zeros_like(size)
            if step.rounds:
                reads = _length(known[source]) + drift[source]
                gives = size + gains[0] * drift[source]
                fresh = root * step.error(reads / root, gives / root, precision)
        else:
            error[step] = (precision.unit + own) * (size + distance) + root * precision.underflow
            drift[step] = distance + error[step]
            continue
        for lengths in error, drift:
            lengths[step] = fresh + np.array(gains) @ [lengths[source] for source in step.sources]
    return error[program.output]


def _length(rows: Floats) -> Floats:
    return np.linalg.norm(rows, axis=1)
