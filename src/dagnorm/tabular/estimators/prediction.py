"""One pass over new rows: predictions, intervals or sets, and explanations.

`answer` does the work on one batch. The export runs the same function on ONNX tensors.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from dagnorm._common.arrays import Floats
from dagnorm._common.document import format_count
from dagnorm._common.errors import DagnormError, notify
from dagnorm._common.wording import argument, quote_list
from dagnorm.tabular.estimators.model import Fitted, exposure_column
from dagnorm.tabular.estimators.scope import is_time
from dagnorm.tabular.features.encoding import ColumnValues
from dagnorm.tabular.losses.base import Matrix
from dagnorm.tabular.training.effects import layer_sums, parts_by_column

_BATCH_CELLS, _FEWEST_BATCH_ROWS = 2**19, 512


class Request(NamedTuple):
    """What is wanted beside the predictions. ``label`` is the class to explain on every row."""

    coverage: float | None = None
    explain: bool = False
    label: Any = None


class Answer(NamedTuple):
    """The predictions, and what else was requested. ``explanation`` starts with the baseline."""

    predictions: Matrix
    covered: Matrix = None
    explanation: Matrix = None


def predict_rows(fitted: Fitted, values: ColumnValues, request: Request) -> Answer:
    """Answer a request on any number of rows, in memory for the result and one batch."""
    model, rows = fitted.model, len(values[0])
    thresholds = calibrated_thresholds(fitted, request.coverage)
    model.encoding.note_clipping(values)
    if thresholds is not None:
        _note_out_of_scope(fitted, values)
    step = max(_BATCH_CELLS // model.network.spec.neurons, _FEWEST_BATCH_ROWS)
    results: list[Any] = []
    tables: dict[Any, Any] = {}
    for start in range(0, rows, step):
        batch = [np.asarray(cells[start : start + step], float) for cells in values]
        x = replace(model.encoding.lookup(batch), tables=tables)
        parts = answer(fitted, x, _as_columns(batch), request, thresholds)
        results = results or [
            None if part is None else np.empty((rows, part.shape[1]), part.dtype) for part in parts
        ]
        for result, part in zip(results, parts, strict=True):
            if result is not None:
                result[start : start + step] = part
    return Answer(*results)


def _as_columns(batch: ColumnValues) -> Callable[[int], Floats]:
    return lambda j: batch[j][:, None]


def answer(
    fitted: Fitted,
    x: Any,
    column: Callable[[int], Matrix],
    request: Request,
    thresholds: Floats | None,
) -> Answer:
    """Answer on the features x, which are like a `Lookup`. ``column`` gives a column's values."""
    model, task, covered, explanation = fitted.model, fitted.model.task, None, None
    exposure = 1.0 if (j := exposure_column(model.encoding)) is None else column(j)
    sums = layer_sums(model.network, x)
    predictions = task.predictions(sums[-1], exposure)
    if thresholds is not None:
        out_of_scope: Matrix = np.zeros((1, 1), bool)
        if len(limited := fitted.scope.limited):
            outside = fitted.scope.outside(np.hstack([column(j) for j in limited]))
            out_of_scope = np.where(outside, 1.0, 0.0).sum(axis=1, keepdims=True) > 0.0
        reach = fitted.error_scale and fitted.error_scale.reach(task, x, predictions)
        covered = task.cover(predictions, reach, thresholds, out_of_scope)
    if request.explain:
        explained = task.explained(predictions, request.label)
        start = layer_sums(model.network, fitted.centre[None])[-1]
        baseline = _row_sums((task.predictions(start, exposure) + 0.0 * predictions) * explained)
        # Correct the link's gradient along the outputs' move, so that the parts add up exactly.
        moves, gradient = sums[-1] - start, task.link_gradient(start, sums[-1], explained)
        missed = _row_sums(predictions * explained) - baseline - _row_sums(gradient * moves)
        length = _row_sums(moves * moves)
        gradient = gradient + moves * (missed / np.where(length > 0.0, length, 1.0))
        parts = parts_by_column(
            model.encoding, model.network, fitted.centre, x.dense(), sums, gradient
        )
        explanation = np.hstack([baseline, parts])
    return Answer(predictions, covered, explanation)


def _row_sums(matrix: Matrix) -> Matrix:
    return matrix.sum(axis=1, keepdims=True)


def calibrated_thresholds(fitted: Fitted, coverage: float | None) -> Floats | None:
    """Return the thresholds for a coverage, if one is wanted, or say how to get them."""
    if coverage is None:
        return None
    certificate = fitted.certificate
    if fitted.calibration is None and certificate.sample == "holdout":
        raise DagnormError(f"This model has no intervals or sets. {certificate.doubt}")
    if fitted.calibration is None:
        raise DagnormError(
            "This model has no calibration rows, which intervals and sets need. Fit it with "
            f"{argument('holdout', 0.2)}, or in Python call calibrate(X, y) on rows not used for "
            "training or tuning."
        )
    if certificate.doubt:
        notify(f"The coverage is not guaranteed. {certificate.doubt}")
    thresholds = fitted.calibration.thresholds(coverage)
    if fitted.error_scale is not None and np.isinf(thresholds[0]):
        notify(
            f"At a coverage of {coverage} every interval is unbounded, since some calibration "
            "labels lay beyond a limit that no training label passed, such as 0. Lower the "
            "coverage, or fit on rows like those."
        )
    return thresholds


def _note_out_of_scope(fitted: Fitted, values: ColumnValues) -> None:
    outside, columns = fitted.scope.outside_rows(values)
    if not (rows := int(outside.sum())):
        return
    blamed = [fitted.model.encoding.columns[j] for j in columns]
    remedy = "Fit on rows like these to cover them."
    if any(map(is_time, blamed)):
        remedy = (
            f"To reach further ahead, raise {argument('holdout')}, or fit on newer rows."
            if fitted.ordered
            else f"For later dates, fit with {argument('order')} set to the date."
        )
    notify(
        f"The calibration says nothing about {format_count(rows, 'row')} of {len(values[0]):,}, for "
        f"their values of {quote_list([column.name for column in blamed])}. They get an unbounded "
        f"interval, or the set of all classes. {remedy}"
    )
