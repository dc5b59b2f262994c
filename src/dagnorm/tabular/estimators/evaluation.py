"""`evaluate`: fit an estimator, score it beside two baselines, and hand the figures to a report."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dagnorm._common.arrays import Floats, Mask
from dagnorm._common.errors import DagnormError, recording_notices
from dagnorm._common.magnitude import Magnitude
from dagnorm.bounds.formula import finite
from dagnorm.report.advice import loss_advice, threshold_advice
from dagnorm.report.fit_results import (
    BAND_COVERAGE,
    ColumnFacts,
    NetworkFacts,
    RarerClass,
    Timeline,
)
from dagnorm.report.summary import FitReport
from dagnorm.tabular.estimators.base import PathNormEstimator
from dagnorm.tabular.estimators.classifier import PathNormClassifier
from dagnorm.tabular.estimators.guarantees import error_reach
from dagnorm.tabular.estimators.inputs import TrainingTable
from dagnorm.tabular.estimators.model import Fitted
from dagnorm.tabular.estimators.outliers import outlier_notice
from dagnorm.tabular.estimators.regressor import PathNormRegressor
from dagnorm.tabular.estimators.scope import is_time, rising_columns
from dagnorm.tabular.features.encoding import ColumnValues, take_rows
from dagnorm.tabular.targets import ManyClasses, Mean, Quantile, Target, Tweedie, TwoClasses
from dagnorm.tabular.training.model import ROUNDING, Model
from dagnorm.tabular.training.training_set import TrainingSet

_STRETCHES = 10  # rows in an order are compared in this many stretches of time
_SECONDS_A_DAY = 86_400
_TYPES = {"number": "numeric", "category": "categorical", "date": "date"}


def evaluate(
    estimator: PathNormRegressor | PathNormClassifier,
    X: Any,
    y: Any,
    sample_weight: Any = None,
    groups: Any = None,
    *,
    order: Any = None,
) -> FitReport:
    """Fit an estimator in place, as ``dagnorm fit`` does, and report how good it is.

    It is scored on its ``holdout`` beside a linear model and a constant, or on the training rows
    if it has none. The other arguments are those of ``fit``.
    """
    if not isinstance(estimator, PathNormEstimator):
        raise DagnormError(
            f"evaluate takes a PathNormRegressor or PathNormClassifier, not a "
            f"{type(estimator).__name__}. For any other model, use dn.certify."
        )
    with recording_notices() as notices:
        table, model, data = estimator._fit(X, y, sample_weight, groups, order)
    from dagnorm.tabular.estimators.baselines import baseline_outputs  # loads Numba

    target = model.target
    scored = data.held if data.held.any() else ~data.held
    values, labels = take_rows(data.values, scored), data.y[scored]
    exposure = model.encoding.exposures(values)
    outputs = {"network": model.outputs(values), **baseline_outputs(data, target, values)}

    # All three predictors were fitted under the weights, so they are compared under them too.
    weights = target.row_weights(data.y, table.weights, table.exposure)[scored]
    targets, clusters = target.loss_targets(labels, exposure), _clusters(table, scored)
    predictions, losses, scores = {}, {}, {}
    for name, own_outputs in outputs.items():
        row_losses = target.loss.losses(own_outputs, targets) * weights
        losses[name] = pd.Series(row_losses).groupby(clusters).sum().to_numpy()
        predictions[name] = target.predictions(own_outputs, exposure[:, None])
    if isinstance(target, ManyClasses) and target.class_weight is not None:
        # The scores know no class weights, so their best constant is the true base rate.
        trained_on = target.loss_targets(data.y[data.rows], table.exposure[data.rows])
        constant = target.loss.constant(trained_on, table.weights[data.rows])
        predictions["constant"] = target.predictions(np.tile(constant, (len(labels), 1)))
    for name, own_predictions in predictions.items():
        scores[name] = SimpleNamespace(**target.scores(own_predictions, labels))

    predicted_classes = None
    if isinstance(target, ManyClasses):
        predicted_classes = target.predicted(predictions["network"])[:, 0]
    final = estimator._model
    return FitReport(
        estimator=estimator,
        loss=target.name,
        quantile=target.quantile if isinstance(target, Quantile) else None,
        power=target.power if isinstance(target, Tweedie) else None,
        classes=target.class_texts,
        rarer=_rarer_class(target),
        training_rows=len(data),
        holdout_rows=int(data.held.sum()),
        ordered=table.order is not None,
        timeline=_timeline(estimator._fitted, table, data, predictions["network"]),
        time_columns=[column.name for column in final.encoding.columns if is_time(column)],
        constraints=dict(zip(model.encoding.names, data.directions, strict=True)),
        X=table.frame[scored],
        y=labels,
        weights=table.weights[scored] if table.weights[scored].any() else np.ones(len(labels)),
        exposure=exposure,
        predictions=predictions,
        predicted_classes=predicted_classes,
        losses=losses,
        scores=scores,
        features=_column_facts(estimator),
        network=_network_facts(estimator, final),
        advice=_advice(target, data.y[data.rows]),
        outlier=outlier_notice(table, target, y),
        notices=notices,
    )


def _clusters(table: TrainingTable, scored: Mask) -> NDArray[np.intp]:
    """Number the scored rows so that those which tend to err together share a number."""
    count = int(scored.sum())
    if table.groups is not None:
        return table.groups.codes[scored]
    if table.order is not None:
        ranks = np.argsort(np.argsort(table.order[scored]))
        return ranks * _STRETCHES // count
    return np.arange(count)


def _timeline(
    fitted: Fitted, table: TrainingTable, data: TrainingSet, predictions: Floats
) -> Timeline | None:
    """Place the rows in time, by a date if one follows the order, and else by a number or rank."""
    if table.order is None or not data.held.any():
        return None
    band = _band(fitted, take_rows(data.values, data.held), predictions)
    columns = data.base_encoding.columns
    rising = rising_columns(data.base_encoding, data.values, table.order)
    if not rising:
        return Timeline(
            "place in the order", table.order.astype(float) + 1, data.y, data.held, band
        )
    j = max(rising, key=lambda j: (columns[j].kind == "date", is_time(columns[j])))
    times = data.values[j]
    if columns[j].kind == "date":
        times = (times * _SECONDS_A_DAY).round().astype("datetime64[s]")
    return Timeline(columns[j].name, times, data.y, data.held, band)


def _band(fitted: Fitted, values: ColumnValues, predictions: Floats) -> Floats | None:
    """Put the final model's intervals around ``predictions`` that were made without these rows."""
    if fitted.calibration is None or fitted.error_scale is None:
        return None
    try:
        thresholds = fitted.calibration.thresholds(BAND_COVERAGE)
    except DagnormError:  # The calibration has too few rows.
        return None
    reach = error_reach(fitted.model, fitted.error_scale, values, predictions)
    out_of_scope = np.zeros((1, 1), bool)
    band = fitted.model.target.cover(predictions, reach, thresholds, out_of_scope, BAND_COVERAGE)
    return band if np.isfinite(band).all() else None


def _rarer_class(target: Target) -> RarerClass | None:
    if not isinstance(target, TwoClasses):
        return None
    k = target.rarer
    return RarerClass(k, target.class_texts[k], float(target.shares[k]), target.threshold)


def _advice(target: Target, y: Floats) -> str:
    """Question a default that may not suit the labels. A user's own choice is left alone."""
    if isinstance(target, Mean):
        return loss_advice(y)
    if isinstance(target, TwoClasses) and target.threshold is None and target.class_weight is None:
        return threshold_advice(target.class_texts[target.rarer], target.shares[target.rarer])
    return ""


def _column_facts(estimator: PathNormEstimator) -> list[ColumnFacts]:
    importances = estimator.feature_importances_
    columns = [
        ColumnFacts(
            name=name,
            type=_TYPES[kind],
            importance=float(importances[j]),
            path_share=float(estimator.path_shares_[j]),
            lipschitz_bound=finite(float(estimator.lipschitz_bounds_[j])),
        )
        for j, (name, kind) in enumerate(estimator.column_kinds_.items())
    ]
    return sorted(columns, key=lambda column: -column["importance"])


def _network_facts(estimator: PathNormEstimator, model: Model) -> NetworkFacts:
    return NetworkFacts(
        architecture=model.network.spec.architecture,
        monotone={str(name): sign for name, sign in estimator.monotone_.items()},
        lam=estimator.lam_,
        base=estimator.base,
        relus=estimator.n_relus_,
        weights=int(np.count_nonzero(model.network.flat)),
        bits=None if model.code is None else len(model.code),
        weighted_path_norm=Magnitude(model.network.norm(estimator.base) * ROUNDING),
        lambda_path=model.path,
    )
