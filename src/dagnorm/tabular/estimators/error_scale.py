"""Learning where and in which direction a regressor errs, so that its intervals can follow."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from dagnorm._common.arrays import Floats
from dagnorm.tabular.estimators.model import LOG_SCALE_UNIT, ErrorScale
from dagnorm.tabular.estimators.scope import is_time, rising_columns
from dagnorm.tabular.losses import SquaredError
from dagnorm.tabular.targets import NumberTarget
from dagnorm.tabular.training.descent import RunOptions
from dagnorm.tabular.training.model import Model
from dagnorm.tabular.training.problem import lambda_grid
from dagnorm.tabular.training.spec import NetworkSpec
from dagnorm.tabular.training.surgery import convert_inputs, weighted_sum
from dagnorm.tabular.training.training_set import SEARCH_ROWS, TrainingSet
from dagnorm.tabular.training.validation import Stage, best_along_path
from dagnorm.tabular.training.weights import Weights

_FEWEST_ROWS = 50
_CAP_QUANTILE, _CAP_FACTOR = 0.98, 100  # errors are capped at this multiple of this quantile
_FLOOR = 0.5  # of the median error: added before the logarithm, so that tiny errors count alike
_MOST_COLUMNS, _WIDTH, _STAGES = 16, 32, 7  # of the network that predicts the error
_OPTIONS = RunOptions(dropout=0.1)
_TAIL = 0.05  # of the labels on each side, as in an interval that holds 9 in 10
_LEAST_SIDE = 0.1  # of an interval's width lies on each side of the prediction
_QUANTILE_NOISE = 2.6  # over √n, two standard errors in the logarithm of a normal 95% quantile
_ROWS_FOR_A_KNOT, _MOST_KNOTS = 400, 10


def fit_error_scale(
    data: TrainingSet,
    model: Model,
    left_out: Floats | None,
    importances: Floats,
    order: NDArray[np.intp] | None,
) -> ErrorScale | None:
    """Learn from the errors of the cross-validated outputs ``left_out``, or else of the model's.

    For rows in an ``order``, past errors show neither how far nor which way the future will drift.
    So the columns that tell the time are left out, and the intervals are symmetric.
    """
    target = model.target
    if not isinstance(target, NumberTarget):
        return None
    if len(data) < _FEWEST_ROWS:
        return ErrorScale.symmetric(None)
    if left_out is None:
        data = data.subset(slice(SEARCH_ROWS))
        outputs = model.outputs(data.training_values())
    else:
        validated = np.flatnonzero(~np.isnan(left_out[:, 0]))
        data, outputs = data.subset(validated), left_out[validated]

    y = data.y[data.rows, None]
    exposure = model.encoding.exposures(data.values)[data.rows, None]
    predictions = target.predictions(outputs, exposure)
    errors = (y - predictions) / target.noise(predictions)
    # Cap the largest errors, so that one outlier does not widen every interval.
    cap = _CAP_FACTOR * float(np.quantile(np.abs(errors), _CAP_QUANTILE, method="lower"))
    if cap > 0:
        errors = errors.clip(-cap, cap)

    network = None
    if columns := _choose_columns(data, model, importances, order):
        sizes = np.abs(errors) / (target.high - target.low)
        network, log_scales = _fit_log_errors(data, model, sizes, columns)
        errors = errors / np.exp(LOG_SCALE_UNIT * log_scales.clip(-0.5, 0.5))
    knots, factors, open_ends = _fit_skew(target, predictions[:, 0], errors[:, 0], y[:, 0])
    if order is not None:
        return replace(ErrorScale.symmetric(network), open_ends=open_ends)
    return ErrorScale(network, knots, factors, open_ends)


def _choose_columns(
    data: TrainingSet, model: Model, importances: Floats, order: NDArray[np.intp] | None
) -> list[int]:
    """Take the most important columns. Even one of no importance may drive the noise."""
    times = []
    if order is not None:
        times = rising_columns(data.base_encoding, data.values, order)
        times += [j for j, column in enumerate(data.base_encoding.columns) if is_time(column)]
    ranked = np.argsort(-importances, kind="stable").tolist()
    usable = [j for j in ranked if model.encoding.columns[j].size and j not in times]
    return usable[:_MOST_COLUMNS]


def _fit_log_errors(
    data: TrainingSet, model: Model, sizes: Floats, columns: list[int]
) -> tuple[Weights, Floats]:
    """Fit a small network to the errors' sizes. Return it, and its cross-validated outputs."""
    no_new_ramps = [0 if j in columns else None for j in range(len(data.values))]
    encoding = model.encoding.refine(data.values, no_new_ramps)
    logs = np.log(sizes + _FLOOR * np.median(sizes) + 1e-3 * sizes.mean() + 1e-12)
    targets = ((logs - logs.mean()) / LOG_SCALE_UNIT).clip(-0.5, 0.5)
    problem = replace(
        data.problem(encoding),
        targets=targets,
        weights=np.ones(len(targets)),
        loss=SquaredError(),
        directions=None,
        folds=data.folds % 2,
    )
    spec = NetworkSpec("two_layer", encoding.size, (_WIDTH,))
    grid = lambda_grid(problem, top=1)[:_STAGES]
    with data.fit_context("Fitting the intervals") as context:
        steps = context.steps // 2 + 1
        stages = (Stage(lam, steps, [_OPTIONS] * 2, spec.widths) for lam in grid)
        result = best_along_path(context, problem, [problem.constant(spec)] * 2, stages)
    mean = weighted_sum(result.members, [0.5, 0.5])
    return convert_inputs(mean, partial(encoding.convert, finer=model.encoding)), result.outputs


def _fit_skew(
    target: NumberTarget, predictions: Floats, errors: Floats, y: Floats
) -> tuple[Floats, Floats, Floats]:
    """Return an `ErrorScale`'s knots, factors and open ends, from bins of similar predictions."""
    count = min(max(len(y) // _ROWS_FOR_A_KNOT, 1), _MOST_KNOTS)
    edges = np.quantile(predictions, np.arange(1, count) / count, method="lower")
    bins = np.searchsorted(edges, predictions)
    least = 1e-3 * np.abs(errors).mean() + 1e-12 * (target.high - target.low)  # never 0
    common = np.quantile(np.abs(errors), 1 - 2 * _TAIL)

    knots, factors = [], []
    open_below, open_above = [], []  # for each bin, whether many labels sit at that limit
    for index in np.unique(bins):
        rows = bins == index
        open_below.append(np.mean(y[rows] == target.lowest) > _TAIL)
        open_above.append(np.mean(y[rows] == target.highest) > _TAIL)
        # No label is missed at an end that is open, so twice as many may be at the other.
        low_tail = 2 * _TAIL if open_above[-1] else _TAIL
        high_tail = 2 * _TAIL if open_below[-1] else _TAIL
        low, high = np.quantile(errors[rows], [low_tail, 1 - high_tail])
        measured = np.maximum([-low, high], _LEAST_SIDE * (high - low) + least)
        # Move the factors towards the common one, as far as sampling noise could explain.
        noise = np.exp(_QUANTILE_NOISE / np.sqrt(rows.sum()))
        factors.append(np.clip(common, measured / noise, measured * noise))
        knots.append(np.median(predictions[rows]))

    # Bin k covers the predictions from borders[k] to borders[k + 1].
    borders = np.concatenate([[-np.inf], np.add(knots[1:], knots[:-1]) / 2, [np.inf]])
    last_open_below = np.flatnonzero(open_below).max(initial=-1)
    first_open_above = np.flatnonzero(open_above).min(initial=len(knots))
    return np.array(knots), np.array(factors), borders[[last_open_below + 1, first_open_above]]
