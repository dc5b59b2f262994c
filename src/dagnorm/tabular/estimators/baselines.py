"""The simple predictors that a fit is shown beside: a constant, and a penalised linear model.

Both minimise the task's own loss, under its own link.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import sparse
from scipy.optimize import minimize

from dagnorm._common.arrays import Floats
from dagnorm.tabular.estimators.model import exposures
from dagnorm.tabular.features.encoding import ColumnValues, Encoding
from dagnorm.tabular.losses import Task
from dagnorm.tabular.training.problem import loss_gradient

_MOST_CELLS, _MOST_ROWS, _MOST_STEPS = 10**7, 100_000, 100
_PENALTIES = np.logspace(4, -2, 7)
_SPARSE_SHARE = 0.2


def baselines(
    task: Task,
    encoding: Encoding,
    values: ColumnValues,
    y: Floats,
    weights: Floats,
    new: ColumnValues,
) -> dict[str, Floats]:
    """Fit on the rows with a weight, and return each predictor's outputs on the ``new`` rows.

    The linear model has a ridge penalty, which is validated on a fifth of the rows. It takes a
    bounded number of steps on a bounded sample, so its time is linear in the table's size.
    """
    most = min(_MOST_CELLS // max(len(values), task.outputs), _MOST_ROWS)
    rows = np.random.default_rng(0).permutation(np.flatnonzero(weights))
    exposure = exposures(encoding, values)[rows]
    targets = task.targets(y[rows], exposure)
    weights = task.row_weights(y[rows], weights[rows], exposure)
    constant = task.constant(targets, weights)

    x = _matrix(encoding, [cells[rows[:most]] for cells in values])
    # Scale up a number that fills little of its range. Categories keep their 0 and 1.
    spread = np.sqrt(np.maximum((x * x).mean(axis=0) - x.mean(axis=0) ** 2, 0))
    ordered = np.array([encoding.columns[j].kind != "category" for j in encoding.owners])
    scale = np.where(ordered, 0.5 / np.maximum(spread, 0.05), 1).astype(np.float32)
    slopes, offsets = _linear(task, x * scale, targets[:most], weights[:most], constant)
    return {
        "linear": (_matrix(encoding, new) * scale) @ slopes + offsets,
        "constant": np.tile(constant, (len(new[0]), 1)),
    }


def _matrix(encoding: Encoding, values: ColumnValues) -> Any:
    batches = (batch.dense().astype(np.float32) for batch in encoding.batches(values))
    if len(values) > _SPARSE_SHARE * encoding.size:
        return np.concatenate(list(batches))
    return sparse.vstack(list(map(sparse.csr_array, batches)), "csr")


def _linear(
    task: Task, x: Any, targets: Floats, weights: Floats, constant: Floats
) -> tuple[Floats, Floats]:
    """Return the slopes, as (features, outputs), and the offsets."""
    x = x.tocsr() if sparse.issparse(x) else x
    centre, weights = np.asarray(x.mean(axis=0), float), weights / (weights.mean() or 1)
    # In these units the outputs and the loss are both of size 1, whatever the task.
    unit = task.output_scale(targets, weights) or 1.0
    at_constant = task.losses(np.broadcast_to(constant, targets.shape), targets)
    loss_unit = float(at_constant @ weights) / len(weights) or 1.0

    def linear_map(flat: Floats) -> tuple[Floats, Floats]:
        slopes, shift = np.split(unit * flat.reshape(-1, task.outputs), [x.shape[1]])
        return slopes, constant + shift[0] - centre @ slopes

    def fit(flat: Floats, penalty: float, rows: slice, steps: int) -> Floats:
        own_x, own_targets, own_weights = x[rows], targets[rows], weights[rows] / loss_unit

        def objective(flat: Floats) -> tuple[float, Floats]:
            slopes, offsets = linear_map(flat)
            outputs = own_x @ slopes.astype(np.float32) + offsets
            pulls = loss_gradient(task, outputs, own_targets) * own_weights[:, None]
            by_slope = own_x.T @ pulls.astype(np.float32) - np.outer(centre, pulls.sum(axis=0))
            gradient = unit * np.vstack([by_slope + penalty * slopes / unit**2, pulls.sum(axis=0)])
            value = task.losses(outputs, own_targets) @ own_weights
            return value + penalty / 2 * ((slopes / unit) ** 2).sum(), gradient.ravel()

        options = {"maxiter": steps, "ftol": 1e-7}
        return minimize(objective, flat, jac=True, method="L-BFGS-B", options=options).x

    flat, fifth, tried = np.zeros((x.shape[1] + 1) * task.outputs), len(targets) // 5, []
    for penalty in _PENALTIES if fifth else ():
        slopes, offsets = linear_map(flat := fit(flat, penalty, slice(fifth, None), _MOST_STEPS))
        loss = task.losses(x[:fifth] @ slopes + offsets, targets[:fifth]) @ weights[:fifth]
        tried.append((loss, penalty, flat))
        if loss > 1.02 * min(it[0] for it in tried):
            break
    _, penalty, flat = min(tried, key=lambda it: it[0], default=(0, _PENALTIES[0], flat))
    return linear_map(fit(flat, penalty, slice(None), 3 * _MOST_STEPS))
