"""Certifying or calibrating a fitted model on rows that it has not seen."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from dagnorm._common.arrays import Floats
from dagnorm._common.errors import DagnormError, holding_notices, notify
from dagnorm.certificates import Certificate
from dagnorm.certificates.checks import Coverage, with_checks
from dagnorm.certificates.copy_detector import find_copies
from dagnorm.certificates.eligibility import RowFacts, find_doubt, one_row_of_each
from dagnorm.report.loss_wording import WORDING
from dagnorm.tabular.estimators.groups import Groups, KnownGroups
from dagnorm.tabular.estimators.guarantees import calibration_on, holdout_certificate
from dagnorm.tabular.estimators.model import Fitted
from dagnorm.tabular.estimators.prediction import PredictionRequest, predict_rows
from dagnorm.tabular.estimators.scope import Scope
from dagnorm.tabular.features.encoding import ColumnValues, take_rows
from dagnorm.tabular.targets import ManyClasses, Target

_CHECKED_COVERAGE = 0.9


def certify_new_rows(
    fitted: Fitted, values: ColumnValues, y: Floats, groups: Groups | None, delta: float
) -> Certificate:
    """Return the certificate of these rows, which also checks the model's own claims on them."""
    values, y, facts = _rows_that_count(fitted, values, y, groups)
    model = fitted.model
    predictions = model.predict(values)
    certificate = holdout_certificate(
        model, values, predictions, y, delta=delta, facts=facts, grouped=groups is not None
    )
    certificate = replace(certificate, loss_scores=_loss_scores(model.target, predictions, y))
    if not facts.can_calibrate:
        notify(str(certificate.doubt))
        return certificate
    pairs = np.stack([predictions[:, 0], y]) if certificate.task == "regression" else None
    return with_checks(certificate, fitted.certificate, pairs, _coverage(fitted, values, y))


def calibrate_on_new_rows(
    fitted: Fitted,
    values: ColumnValues,
    y: Floats,
    groups: Groups | None,
    delta: float,
    threshold: float | None,
) -> Fitted:
    """Return the fit with these rows' certificate and calibration, at this ``threshold``."""
    values, y, facts = _rows_that_count(fitted, values, y, groups)
    if not facts.can_calibrate:
        raise DagnormError(find_doubt(facts))
    model = fitted.model
    if isinstance(model.target, ManyClasses):
        model = replace(model, target=model.target.with_threshold(threshold))
    predictions = model.predict(values)
    certificate = holdout_certificate(
        model, values, predictions, y, delta=delta, facts=facts, grouped=groups is not None
    )
    scope = Scope.fit(model.encoding, values, fitted.importances)
    return replace(
        fitted,
        model=model,
        certificate=certificate,
        calibration=calibration_on(model, fitted.error_scale, values, predictions, y),
        scope=fitted.scope.join(scope, model.encoding),
        groups=fitted.groups or (None if groups is None else KnownGroups(groups.column)),
    )


def _rows_that_count(
    fitted: Fitted, values: ColumnValues, y: Floats, groups: Groups | None
) -> tuple[ColumnValues, Floats, RowFacts]:
    """Return all rows or one of each group, and what is known against them."""
    facts = RowFacts(
        trained_model=fitted.seen.among(values, y),
        groups_missing=fitted.groups is not None and groups is None,
        ordered=fitted.ordered,
    )
    if groups is not None:
        if fitted.groups is not None:
            known = fitted.groups.among(groups, fitted.model.predict(values))
            facts |= RowFacts(groups_trained_model=known)
        rows = one_row_of_each(groups.codes)
        values, y = take_rows(values, rows), y[rows]
    return values, y, facts | RowFacts(copies=find_copies(values, y))


def _coverage(fitted: Fitted, values: ColumnValues, y: Floats) -> Coverage | None:
    """Return which labels lie in their interval or set, or None if no row has a bounded one."""
    if fitted.calibration is None:
        return None
    try:
        with holding_notices():
            cover = predict_rows(fitted, values, PredictionRequest(_CHECKED_COVERAGE)).covered
    except DagnormError:  # The calibration has too few rows.
        return None
    if isinstance(fitted.model.target, ManyClasses):
        covered = cover[np.arange(len(y)), y.astype(int)] & (y >= 0)
    else:
        covered = (cover[:, 0] <= y) & (y <= cover[:, 1])
    unbounded = fitted.scope.outside_rows(values)[0]
    if unbounded.all():
        return None
    calibration_rows = int(fitted.calibration.ranks.max())
    return Coverage(covered[~unbounded], int(unbounded.sum()), _CHECKED_COVERAGE, calibration_rows)


def _loss_scores(target: Target, predictions: Floats, y: Floats) -> dict[str, str]:
    """Return the scores of a loss that the bounds are not about, such as the deviance."""
    if target.norm_bounds_apply:
        return {}
    scores = target.scores(predictions, y)
    return {
        metric.title: metric.write(score)
        for key, metric in WORDING[target.name].metrics.items()
        if (score := scores[key]) is not None
    }
