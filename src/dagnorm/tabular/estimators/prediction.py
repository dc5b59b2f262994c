"""One pass over new rows: predictions, intervals or sets, and explanations.

`predict_batch` does the work on one batch. The export runs the same function on ONNX tensors.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from dagnorm._common.arrays import Floats, reuse_freed_memory
from dagnorm._common.document import format_count
from dagnorm._common.errors import DagnormError, notify
from dagnorm._common.wording import argument, quote_list
from dagnorm.tabular.estimators.model import Fitted
from dagnorm.tabular.estimators.scope import is_time
from dagnorm.tabular.features.encoding import ColumnValues, take_rows
from dagnorm.tabular.features.sparse import KnotCache
from dagnorm.tabular.targets.base import RowMatrix
from dagnorm.tabular.training.block_diagonal import BlockWeights
from dagnorm.tabular.training.effects import parts_by_column
from dagnorm.tabular.training.weights import Activations

_BATCH_CELLS, _FEWEST_BATCH_ROWS, _MOST_BATCH_ROWS = 2**20, 512, 2048
# A fit's weights are tabulated by its first prediction. The tables stay out of its pickles.
_KNOT_CACHES: WeakKeyDictionary[Fitted, KnotCache] = WeakKeyDictionary()


class PredictionRequest(NamedTuple):
    """What is wanted beside the predictions. ``label`` is the class to explain on every row."""

    coverage: float | None = None
    explain: bool = False
    label: object = None


class PredictionResult(NamedTuple):
    """The predictions, and what else was requested.

    Attributes:
        covered: The intervals as (rows, 2), or the sets as (rows, classes).
        explanation: The baseline, and then a part for each column.
    """

    predictions: RowMatrix
    covered: RowMatrix = None
    explanation: RowMatrix = None


def predict_rows(
    fitted: Fitted, values: ColumnValues, request: PredictionRequest
) -> PredictionResult:
    """Answer a request on any number of rows, in memory for the result and one batch."""
    model, rows = fitted.model, len(values[0])
    thresholds = calibrated_thresholds(fitted, request.coverage)
    model.encoding.note_clipping(values)
    if thresholds is not None:
        _note_out_of_scope(fitted, values)
    knot_cache = _KNOT_CACHES.setdefault(fitted, {})

    def answer(fitted: Fitted, some: ColumnValues) -> PredictionResult:
        batch = [np.asarray(cells, float) for cells in some]
        x = replace(model.encoding.features(batch), knot_cache=knot_cache)
        return predict_batch(fitted, x, [cells[:, None] for cells in batch], request, thresholds)

    step = min(
        max(_BATCH_CELLS // model.network.spec.neurons, _FEWEST_BATCH_ROWS), _MOST_BATCH_ROWS
    )
    if rows <= step:
        return answer(fitted, values)
    reuse_freed_memory()
    in_blocks = replace(fitted, model=replace(model, network=BlockWeights(model.network)))
    results: list[RowMatrix] = []
    for start in range(0, rows, step):
        parts = answer(in_blocks, take_rows(values, slice(start, start + step)))
        if start == 0:
            results = [_allocate_like(part, rows) for part in parts]
        for result, part in zip(results, parts, strict=True):
            if result is not None:
                result[start : start + step] = part
    return PredictionResult(*results)


def _allocate_like(part: RowMatrix, rows: int) -> RowMatrix:
    return None if part is None else np.empty((rows, part.shape[1]), part.dtype)


def predict_batch(
    fitted: Fitted,
    x: RowMatrix,
    columns: Sequence[RowMatrix],
    request: PredictionRequest,
    thresholds: Floats | None,
) -> PredictionResult:
    """Answer a request on one batch.

    Args:
        x: The features, as `SparseFeatures` or as the export's stand-in for them.
        columns: The values of each column, shaped (rows, 1).
        thresholds: From `calibrated_thresholds`.
    """
    model = fitted.model
    exposure_column = model.encoding.exposure_column
    exposure = 1.0 if exposure_column is None else columns[exposure_column]
    activations = model.network.forward(x)
    predictions = model.target.predictions(activations.outputs, exposure)
    covered = explanation = None
    if thresholds is not None and request.coverage is not None:
        covered = _cover(fitted, x, columns, predictions, thresholds, request.coverage)
    if request.explain:
        explanation = _explain(fitted, x, activations, predictions, exposure, request.label)
    return PredictionResult(predictions, covered, explanation)


def _cover(
    fitted: Fitted,
    x: RowMatrix,
    columns: Sequence[RowMatrix],
    predictions: RowMatrix,
    thresholds: Floats,
    coverage: float,
) -> RowMatrix:
    """Return the intervals or sets."""
    target, limited = fitted.model.target, fitted.scope.limited
    out_of_scope: RowMatrix = np.zeros((1, 1), bool)
    if len(limited):
        outside = fitted.scope.outside(np.hstack([columns[j] for j in limited]))
        out_of_scope = _row_sums(np.where(outside, 1.0, 0.0)) > 0.0  # ONNX tensors have no `any`
    reach = None
    if fitted.error_scale is not None:
        reach = fitted.error_scale.reach(target, x, predictions)
    return target.cover(predictions, reach, thresholds, out_of_scope, float(coverage))


def _explain(
    fitted: Fitted,
    x: RowMatrix,
    activations: Activations,
    predictions: RowMatrix,
    exposure: RowMatrix,
    label: object,
) -> RowMatrix:
    """Return the baseline and each column's part, which add up to the explained prediction."""
    model, target = fitted.model, fitted.model.target
    explained = target.explained_column(predictions, label)
    at_centre = model.network.forward(fitted.centre[None]).outputs
    baselines = target.predictions(at_centre, exposure) + 0.0 * predictions  # one for each row
    baseline = _row_sums(baselines * explained)

    # Correct the link's gradient along the outputs' move, so that the parts add up exactly.
    moves = activations.outputs - at_centre
    gradient = target.link_gradient(at_centre, activations.outputs, explained)
    missed = _row_sums(predictions * explained) - baseline - _row_sums(gradient * moves)
    squared_length = _row_sums(moves * moves)
    gradient = gradient + moves * (missed / np.where(squared_length > 0.0, squared_length, 1.0))
    parts = parts_by_column(
        model.encoding, model.network, fitted.centre, x, activations.sums, gradient
    )
    return np.hstack([baseline, parts])


def _row_sums(matrix: RowMatrix) -> RowMatrix:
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
            "labels lay beyond a limit that no training label passed, such as 0, or were "
            "fractions among whole counts. Lower the coverage, or fit on rows like those."
        )
    return thresholds


def _note_out_of_scope(fitted: Fitted, values: ColumnValues) -> None:
    outside, columns = fitted.scope.outside_rows(values)
    rows = int(outside.sum())
    if rows == 0:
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
        f"The calibration says nothing about {format_count(rows, 'row')} of {len(values[0]):,}, "
        f"because of {quote_list([column.name for column in blamed])}. Such a row gets an "
        f"unbounded interval, or the set of all classes. {remedy}"
    )
