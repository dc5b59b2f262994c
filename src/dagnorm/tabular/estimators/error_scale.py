"""Learning where and in which direction a regressor errs, so that its intervals can follow."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from dagnorm._common.arrays import Floats
from dagnorm.tabular.estimators.model import LOG_SCALE_UNIT, ErrorScale, Model, exposures
from dagnorm.tabular.losses import NumberTask, SquaredError
from dagnorm.tabular.training.context import Trainer
from dagnorm.tabular.training.descent import RunOptions
from dagnorm.tabular.training.problem import lambda_grid
from dagnorm.tabular.training.spec import NetworkSpec
from dagnorm.tabular.training.surgery import on_other_inputs, weighted_sum
from dagnorm.tabular.training.training_set import SEARCH_ROWS, TrainingSet
from dagnorm.tabular.training.validation import CrossValidation, Stage, best
from dagnorm.tabular.training.weights import Weights

_FEWEST_ROWS = 50
_FLOOR = 0.5  # of the median error: how small a tiny error was says nothing
_CAP = 100  # times an error that few rows exceed
_COLUMNS, _WIDTH = 16, 32
_TAIL = 0.05  # of the labels on each side, as in an interval that holds 9 in 10
_QUANTILE_NOISE = 2.6  # over √n, two standard errors in the logarithm of a normal 95% quantile
_ROWS_FOR_A_KNOT, _MOST_KNOTS = 400, 10


def fit_error_scale(
    data: TrainingSet,
    trainer: Trainer,
    model: Model,
    y: Floats,
    left_out: Floats | None,
    importances: Floats,
    times: Sequence[int] | None,
) -> ErrorScale | None:
    """Learn from the errors of the outputs that were ``left_out``, if the search validated.

    For rows in an order, ``times`` lists the columns that tell the time. Errors in the past show
    neither how far nor which way the future will drift, so those columns and the skew are left out.
    """
    task = model.task
    if not isinstance(task, NumberTask):
        return None
    if len(data) < _FEWEST_ROWS:
        return ErrorScale.symmetric(None)
    rows: Any = (
        slice(SEARCH_ROWS) if left_out is None else np.flatnonzero(~np.isnan(left_out[:, 0]))
    )
    data, y = data[rows], y[rows, None]
    outputs = model.outputs(data.values) if left_out is None else left_out[rows]
    predictions = task.predictions(outputs, exposures(model.encoding, data.values)[:, None])
    errors = (y - predictions) / task.noise(predictions)
    # Cap the largest errors, so that one outlier does not widen every interval.
    cap = _CAP * float(np.quantile(np.abs(errors), 0.98, method="lower")) or np.inf
    errors = errors.clip(-cap, cap)
    sizes = np.abs(errors) / (task.high - task.low)
    # A column that does not move the prediction may still drive the noise.
    columns = [j for j in np.argsort(-importances, kind="stable") if j not in (times or ())]
    columns = [j for j in columns if model.encoding.columns[j].size][:_COLUMNS]
    network, log_scales = None, np.zeros(1)
    if columns:
        network, log_scales = _fit_log_errors(data, trainer, model, sizes, columns)
    errors = errors / np.exp(LOG_SCALE_UNIT * log_scales.clip(-0.5, 0.5))
    knots, factors, open_ends = _fit_skew(task, predictions[:, 0], errors[:, 0], y[:, 0])
    if times is not None:
        return replace(ErrorScale.symmetric(network), open_ends=open_ends)
    return ErrorScale(network, knots, factors, open_ends)


def _fit_log_errors(
    data: TrainingSet, trainer: Trainer, model: Model, sizes: Floats, columns: list[int]
) -> tuple[Weights, Floats]:
    """Fit a small network on some columns. Return it, and its outputs on rows that it left out."""
    kept = [0 if j in columns else None for j in range(len(data.values))]
    encoding = model.encoding.refined(data.values, kept)
    logs = np.log(sizes + _FLOOR * np.median(sizes) + 1e-3 * sizes.mean() + 1e-12)
    targets = ((logs - logs.mean()) / LOG_SCALE_UNIT).clip(-0.5, 0.5)
    problem = replace(
        data.problem(encoding, SEARCH_ROWS),
        targets=targets,
        weights=np.ones(len(targets)),
        loss=SquaredError(),
        directions=None,
    )
    spec, options = (
        NetworkSpec("two_layer", encoding.size, (_WIDTH,)),
        [RunOptions(dropout=0.1)] * 2,
    )
    steps, grid = trainer.steps // 2 + 1, lambda_grid(problem, top=1)[:7]
    validation = CrossValidation(problem, data.folds[:SEARCH_ROWS] % 2, trainer)
    stages = (Stage(lam, steps, options, spec.widths) for lam in grid)
    result = best(validation.path([problem.constant(spec)] * 2, stages))
    both = weighted_sum(result.members, [0.5, 0.5])
    network = on_other_inputs(both, partial(encoding.convert, finer=model.encoding))
    return network, result.outputs


def _fit_skew(
    task: NumberTask, predictions: Floats, errors: Floats, y: Floats
) -> tuple[Floats, Floats, Floats]:
    """Return the knots, factors and open ends, from bins of rows with similar predictions."""
    count = min(max(len(y) // _ROWS_FOR_A_KNOT, 1), _MOST_KNOTS)
    edges = np.quantile(predictions, np.arange(1, count) / count, method="lower")
    bins = np.searchsorted(edges, predictions)
    least = 1e-3 * np.abs(errors).mean() + 1e-12 * (task.high - task.low)
    common = np.quantile(np.abs(errors), 1 - 2 * _TAIL)
    knots, factors, piles = [], [], []
    for rows in (bins == index for index in np.unique(bins)):
        at_low, at_high = (np.mean(y[rows] == end) > _TAIL for end in (task.lowest, task.highest))
        # No label is missed at an end that is open, so twice as many may be at the other.
        low, high = np.quantile(errors[rows], [_TAIL * (1 + at_high), 1 - _TAIL * (1 + at_low)])
        knots.append(np.median(predictions[rows]))
        own = np.maximum([-low, high], 0.1 * (high - low) + least)
        # Keep of each factor's difference from the common one only what chance does not explain.
        chance = np.exp(_QUANTILE_NOISE / np.sqrt(rows.sum()))
        factors.append(np.clip(common, own / chance, own * chance))
        piles.append([at_low, at_high])
    between = np.concatenate([[-np.inf], np.add(knots[1:], knots[:-1]) / 2, [np.inf]])
    lows, highs = (np.flatnonzero(side) for side in np.transpose(piles))
    open_ends = between[[lows.max(initial=-1) + 1, highs.min(initial=len(knots))]]
    return np.array(knots), np.array(factors), open_ends
