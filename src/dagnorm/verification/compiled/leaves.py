"""A part without open ReLUs, where the least value is that of a linear program."""

import numpy as np
from scipy.optimize import linprog

from dagnorm._common.arrays import Floats
from dagnorm.verification.compiled.relu_dag import Part

_PENALTY = 1e6  # on breaking a split's constraint. With it, the program always has a solution.


def solve_leaf(part: Part) -> tuple[float, Floats]:
    """Return a lower bound on the part's greatest row, and the input where that is least.

    The solver is not trusted. Its dual solution only proposes a mix of the rows and the splits'
    constraints, and the bound on that mix is worked out here.
    """
    functions, errors = _linear_functions(part)
    is_row = np.arange(len(functions)) < len(part.dag.rows)
    # The solver's tolerances are absolute, so it gets the unit cube and values of about 1.
    widths = part.high - part.low
    on_cube, at_low = functions * widths, functions @ part.low
    scale = np.abs(on_cube).max() or 1.0
    # Two more unknowns follow the inputs: the greatest row, and the worst breach of a constraint.
    solution = linprog(
        np.append(np.zeros(len(widths)), [1, _PENALTY]),
        A_ub=np.column_stack([on_cube / scale, np.where(is_row, -1, 0), np.where(is_row, 0, -1)]),
        b_ub=-at_low / scale,
        bounds=[(0, 1)] * len(widths) + [(None, None), (0, None)],
    )
    if not solution.success:
        return -np.inf, part.low
    mix = np.maximum(-solution.ineqlin.marginals, 0)
    mix /= mix[is_row].sum()
    c = mix @ functions
    bound = np.minimum(c * part.low, c * part.high).sum() - mix @ errors
    return bound, np.clip(part.low + widths * solution.x[:-2], part.low, part.high)


def _linear_functions(part: Part) -> tuple[Floats, Floats]:
    """Return the rows, and then what each split keeps at or below 0, as functions of the inputs."""
    dag = part.dag
    functions = np.vstack([dag.rows, np.zeros((len(part.sign), dag.rows.shape[1]))])
    errors = np.append(dag.row_errors, np.zeros(len(part.sign)))
    for layer in reversed(range(len(dag.starts) - 1)):
        relus = np.arange(dag.starts[layer], dag.starts[layer + 1])
        matrix = dag.weights[dag.offsets[layer] : dag.offsets[layer + 1]].reshape(len(relus), -1)
        passed = functions[:, dag.inputs + relus] * (part.lower[relus] >= 0)
        passed[len(dag.rows) + relus, np.arange(len(relus))] = -part.sign[relus]
        errors += np.abs(passed) @ dag.errors[relus]
        functions[:, : matrix.shape[1]] += passed @ matrix
    is_used = np.append(np.ones(len(dag.rows), bool), part.sign != 0)
    return functions[is_used, : dag.inputs], errors[is_used]
