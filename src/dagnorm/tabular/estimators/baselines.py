"""The simple predictors that a fit is shown beside: a constant, and a penalised linear model.

Both minimise the target's own loss, under its own link.
"""

from __future__ import annotations

from typing import TypeAlias

import numpy as np
from scipy import sparse
from scipy.optimize import minimize

from dagnorm._common.arrays import Floats
from dagnorm.tabular.estimators.continuation import unclipped
from dagnorm.tabular.features.encoding import ColumnValues, Encoding, take_rows
from dagnorm.tabular.losses.base import Float32s, Loss
from dagnorm.tabular.targets import Target
from dagnorm.tabular.training.problem import loss_gradient
from dagnorm.tabular.training.training_set import TrainingSet

FeatureMatrix: TypeAlias = Float32s | sparse.csr_array

_MOST_CELLS, _MOST_ROWS = 10**7, 100_000
_SEARCH_STEPS, _FINAL_STEPS = 100, 300  # of L-BFGS
_PENALTIES = np.logspace(4, -2, 7)
_WORSE = 1.02  # the search stops at a penalty whose loss is this many times the best
_SPARSE_SHARE = 0.2  # a matrix with fewer entries that are not zero is held as sparse
_SPREAD, _LEAST_SPREAD = 0.5, 0.05  # numbers are scaled to the first, by a factor of 10 at most


def baseline_outputs(data: TrainingSet, target: Target, new: ColumnValues) -> dict[str, Floats]:
    """Fit on the training rows, and return each predictor's outputs on the ``new`` rows.

    The outputs are for the link of ``target``, which training may have rescaled.

    The linear model has a ridge penalty, which is validated on a fifth of the rows. It takes a
    bounded number of steps on a bounded sample, so its time is linear in the table's size.
    """
    encoding = unclipped(data.base_encoding)
    # Shuffle by a fixed seed, so that the baselines do not change with the estimator's.
    data = data.subset(np.random.default_rng(0).permutation(np.argsort(data.rows)))
    targets = target.loss_targets(data.y[data.rows], encoding.exposures(data.values)[data.rows])
    constant = target.loss.constant(targets, data.weights)

    limit = min(_MOST_CELLS // max(len(data.values), target.outputs), _MOST_ROWS)
    x = _feature_matrix(encoding, take_rows(data.values, data.rows[:limit]))
    # Scale up a number that fills little of its range. Categories keep their 0 and 1.
    spread = np.sqrt(np.maximum((x * x).mean(axis=0) - x.mean(axis=0) ** 2, 0))
    is_number = np.array([encoding.columns[j].kind != "category" for j in encoding.owners])
    scale = np.where(is_number, _SPREAD / np.maximum(spread, _LEAST_SPREAD), 1).astype(np.float32)
    slopes, offsets = _fit_linear(
        target.loss, x * scale, targets[:limit], data.weights[:limit], constant
    )
    return {
        "linear": (_feature_matrix(encoding, new) * scale) @ slopes + offsets,
        "constant": np.tile(constant, (len(new[0]), 1)),
    }


def _feature_matrix(encoding: Encoding, values: ColumnValues) -> FeatureMatrix:
    batches = (batch.dense().astype(np.float32) for batch in encoding.batches(values))
    if len(values) > _SPARSE_SHARE * encoding.size:
        return np.concatenate(list(batches))
    return sparse.vstack(list(map(sparse.csr_array, batches)), "csr")


def _fit_linear(
    loss: Loss, features: FeatureMatrix, targets: Floats, weights: Floats, constant: Floats
) -> tuple[Floats, Floats]:
    """Return the slopes, as (features, outputs), and the offsets."""
    x = features if isinstance(features, np.ndarray) else features.tocsr()
    centre = np.asarray(x.mean(axis=0), np.float64)
    weights = weights / (weights.mean() or 1)
    # In these units the outputs and the loss are both of size 1, whatever the loss.
    unit = loss.output_scale(targets, weights) or 1.0
    at_constant = loss.losses(np.broadcast_to(constant, targets.shape), targets)
    loss_unit = float(at_constant @ weights) / len(weights) or 1.0

    def linear_map(flat: Floats) -> tuple[Floats, Floats]:
        """Turn the vector that L-BFGS works on into slopes and offsets."""
        slopes, shift = np.split(unit * flat.reshape(-1, len(constant)), [x.shape[1]])
        return slopes, constant + shift[0] - centre @ slopes

    def fit(start: Floats, penalty: float, rows: slice, steps: int) -> Floats:
        own_x, own_targets, own_weights = x[rows], targets[rows], weights[rows] / loss_unit

        def objective(flat: Floats) -> tuple[float, Floats]:
            slopes, offsets = linear_map(flat)
            outputs = own_x @ slopes.astype(np.float32) + offsets
            by_output = loss_gradient(loss, outputs, own_targets) * own_weights[:, None]
            by_offset = by_output.sum(axis=0)
            by_slope = own_x.T @ by_output.astype(np.float32) - np.outer(centre, by_offset)
            gradient = unit * np.vstack([by_slope + penalty * slopes / unit**2, by_offset])
            value = loss.losses(outputs, own_targets) @ own_weights
            return value + penalty / 2 * ((slopes / unit) ** 2).sum(), gradient.ravel()

        options = {"maxiter": steps, "ftol": 1e-7}
        return minimize(objective, start, jac=True, method="L-BFGS-B", options=options).x

    flat = np.zeros((x.shape[1] + 1) * len(constant))
    best_error, best_penalty, best_flat = np.inf, _PENALTIES[0], flat
    fifth = len(targets) // 5
    if fifth > 0:
        for penalty in _PENALTIES:
            flat = fit(flat, penalty, slice(fifth, None), _SEARCH_STEPS)
            slopes, offsets = linear_map(flat)
            error = loss.losses(x[:fifth] @ slopes + offsets, targets[:fifth]) @ weights[:fifth]
            if error < best_error:
                best_error, best_penalty, best_flat = float(error), penalty, flat
            elif error > _WORSE * best_error:
                break
    return linear_map(fit(best_flat, best_penalty, slice(None), _FINAL_STEPS))
