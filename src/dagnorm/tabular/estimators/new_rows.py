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
from dagnorm.certificates.records import Shift, Total
from dagnorm.certificates.segments import Rows, Segments
from dagnorm.certificates.totals import EarlierLabels, amount_totals, class_total, margin_deltas
from dagnorm.report.loss_wording import WORDING
from dagnorm.tabular.estimators.groups import Groups, KnownGroups
from dagnorm.tabular.estimators.guarantees import calibration_on, holdout_certificate
from dagnorm.tabular.estimators.model import Fitted
from dagnorm.tabular.estimators.prediction import PredictionRequest, predict_rows
from dagnorm.tabular.estimators.scope import Scope
from dagnorm.tabular.estimators.shifts import find_shifts
from dagnorm.tabular.features.encoding import ColumnValues, take_rows
from dagnorm.tabular.targets import ManyClasses, NumberTarget, Quantile, Target, TwoClasses
from dagnorm.tabular.targets.classes import ClassWeight

_CHECKED_COVERAGE = 0.9


def certify_new_rows(
    fitted: Fitted,
    values: ColumnValues,
    y: Floats,
    groups: Groups | None,
    segments: Segments | None,
    delta: float,
    class_weight: ClassWeight,
) -> Certificate:
    """Return the certificate of these rows, which also checks the model's own claims on them."""
    rows, facts = _rows_that_count(fitted, values, y, groups)
    if groups is not None:
        values, y, segments = take_rows(values, rows), y[rows], segments and segments.take(rows)
    model = fitted.model
    predictions = model.predict(values)
    expected = _without_class_weights(model.target, predictions, class_weight)

    def certify_part(part: Rows | slice, facts: RowFacts, share: float, miss: float) -> Certificate:
        """Certify some rows at this ``share`` of δ, with a margin that may ``miss`` so often."""
        own = take_rows(values, part), predictions[part], y[part]
        found = holdout_certificate(model, *own, delta=share, facts=facts, grouped=bool(groups))
        totals: tuple[Total, ...] = ()
        if expected is not None:
            margin_delta = miss if facts.can_calibrate else None
            totals = _totals(fitted, expected[part], y[part], margin_delta)
        return replace(found, totals=totals, loss_scores=_loss_scores(model.target, *own[1:]))

    whole_miss, part_miss = margin_deltas(delta, len(segments.levels) if segments else 0)
    certificate = certify_part(slice(None), facts, delta, whole_miss)
    if segments is not None:
        parts = []
        for _, part in segments.split():
            part_facts = facts | RowFacts(copies=find_copies(take_rows(values, part), y[part]))
            parts.append(certify_part(part, part_facts, segments.share_of(delta), part_miss))
        certificate = segments.attach(certificate, parts)
    if not (facts.groups_missing or facts.copies):  # The tests need independent rows.
        shifts = column_shifts(fitted, values, delta, class_weight)
        certificate = replace(certificate, shifts=shifts)
    if not facts.can_calibrate:
        notify(str(certificate.doubt))
        return certificate
    pairs = np.stack([predictions[:, 0], y]) if certificate.task == "regression" else None
    return with_checks(certificate, fitted.certificate, pairs, _coverage(fitted, values, y))


def column_shifts(
    fitted: Fitted, values: ColumnValues, delta: float, class_weight: ClassWeight
) -> tuple[Shift, ...] | None:
    """Return the shifts among independent rows, measured on what the totals add up."""
    target = fitted.model.target

    def predict(rows: ColumnValues) -> Floats:
        predictions = fitted.model.predict(rows)
        expected = _without_class_weights(target, predictions, class_weight)
        expected = predictions if expected is None else expected
        return expected[:, [target.rarer]] if isinstance(target, TwoClasses) else expected

    return find_shifts(fitted, values, predict, delta)


def calibrate_on_new_rows(
    fitted: Fitted,
    values: ColumnValues,
    y: Floats,
    groups: Groups | None,
    delta: float,
    threshold: float | None,
) -> Fitted:
    """Return the fit with these rows' certificate and calibration, at this ``threshold``."""
    rows, facts = _rows_that_count(fitted, values, y, groups)
    values, y = take_rows(values, rows), y[rows]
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
) -> tuple[Rows, RowFacts]:
    """Return all rows or one of each group, and what is known against them."""
    facts = RowFacts(
        trained_model=fitted.seen.among(values, y),
        groups_missing=fitted.groups is not None and groups is None,
        ordered=fitted.ordered,
    )
    rows = np.arange(len(y))
    if groups is not None:
        if fitted.groups is not None:
            known = fitted.groups.among(groups, fitted.model.predict(values))
            facts |= RowFacts(groups_trained_model=known)
        rows = one_row_of_each(groups.codes)
        values, y = take_rows(values, rows), y[rows]
    return rows, facts | RowFacts(copies=find_copies(values, y))


def _without_class_weights(
    target: Target, predictions: Floats, class_weight: ClassWeight
) -> Floats | None:
    """Undo the class weights, which multiply the odds on purpose. A weight of 0 gives None."""
    if class_weight is None or not isinstance(target, ManyClasses):
        return predictions
    classes = np.arange(len(target.classes), dtype=float)
    weighted = replace(target, class_weight=class_weight)
    factors = weighted.row_weights(classes, target.shares, np.ones(len(classes))) / target.shares
    if not factors.all():
        return None
    odds = predictions / factors
    return odds / odds.sum(axis=1, keepdims=True)


def _totals(fitted: Fitted, expected: Floats, y: Floats, delta: float | None) -> tuple[Total, ...]:
    """Return the totals that the loss aims at. Their margins hold together at ``delta``."""
    target = fitted.model.target
    if isinstance(target, Quantile):
        return ()
    if isinstance(target, NumberTarget):
        rows = max([fitted.certificate.n, *(it.rows for it in fitted.profiles or () if it)])
        earlier = None if target.declared else EarlierLabels(target.high, rows)
        return amount_totals(y, expected[:, 0], delta, earlier)
    names = target.class_texts
    classes = [target.rarer] if isinstance(target, TwoClasses) else range(len(names))
    share = delta and delta / len(classes)
    return tuple(class_total(names[k], y == k, expected[:, k], share) for k in classes)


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
    """Return the scores of a loss that the bounds are not about, such as the deviance.

    The ratio of the totals is left out, since ``totals`` has it with its margin.
    """
    if target.norm_bounds_apply:
        return {}
    scores = target.scores(predictions, y)
    return {
        metric.title: metric.write(score)
        for key, metric in WORDING[target.name].metrics.items()
        if key != "predicted_over_actual" and (score := scores[key]) is not None
    }
