"""The certificates of a fitted model: on its training rows, and on rows that it has not seen."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from dagnorm._common.arrays import Floats
from dagnorm._common.errors import DagnormError, holding_notices, notify
from dagnorm._common.magnitude import Magnitude
from dagnorm._common.wording import argument
from dagnorm.certificates import APriori, Certificate, Statistics, conclude
from dagnorm.certificates.checks import Coverage, with_checks
from dagnorm.certificates.copies import NOT_NEW, find_copies
from dagnorm.certificates.reading import collect_predictions, collect_training
from dagnorm.certificates.setting import Norms
from dagnorm.tabular.estimators.calibration import Calibration
from dagnorm.tabular.estimators.groups import Groups
from dagnorm.tabular.estimators.model import ROUNDING, ErrorScale, Fitted, Model
from dagnorm.tabular.estimators.prediction import Request, predict_rows
from dagnorm.tabular.estimators.scope import time_span
from dagnorm.tabular.estimators.settings import Settings
from dagnorm.tabular.features.columns import Numeric
from dagnorm.tabular.features.encoding import ColumnValues
from dagnorm.tabular.training.training_set import Trained

IN_ORDER = (
    "The rows are in an order, and later ones need not be distributed like earlier ones, so these "
    "scores are measured and not certified."
)
_CALLED_BY = (
    "A {} called this fit, and may have used the same rows to prepare the columns or to choose "
    "the settings, so the scores are measured and not certified. For a guarantee, pass rows that "
    "it never saw to calibrate, or to dn.certify with the whole {}."
)
_KNOWN_GROUPS = (
    "Some of these groups trained the model, so they are no hold-out and certify nothing. Give "
    "only groups that it has not seen. If each table numbers its groups afresh, rename these."
)
_ONE_ROW_A_GROUP = (
    "The groups are independent of each other, and none of them trained the model. One row was "
    "drawn from each, so the guarantee is about a random row of a new group."
)
_CHECKED_COVERAGE = 0.9


def wrapper_doubt(wrapper: str | None) -> str | None:
    """Return a doubt if an estimator of that name called the fit, since it saw every row."""
    return wrapper and _CALLED_BY.format(wrapper, wrapper)


def copies_doubt(values: ColumnValues, y: Floats) -> str | None:
    """Return a doubt, and give notice, if the rows hold more copies than chance explains."""
    if doubt := find_copies(values, y):
        notify(doubt)
    return doubt


def new_rows_doubt(
    fitted: Fitted, values: ColumnValues, y: Floats, groups: Groups | None
) -> str | None:
    """Return the reason, if the model knows of one, why these are not new and independent rows."""
    if fitted.seen.among(values, y):
        return NOT_NEW
    if fitted.groups is None or groups is None:
        return missing_groups_doubt(fitted)
    return _KNOWN_GROUPS if fitted.groups.among(groups, fitted.model.predict(values)) else None


def missing_groups_doubt(fitted: Fitted) -> str | None:
    """Return why rows that come without their groups certify nothing, if the model needs them."""
    if fitted.groups is not None:
        return (
            "The model was fitted on rows in groups, and rows of one group are not independent. "
            f"For a guarantee, pass each row's group as {argument('groups')} to its certify or "
            "calibrate."
        )
    return None


def holdout_certificate(
    model: Model,
    values: ColumnValues,
    predictions: Floats,
    y: Floats,
    *,
    delta: float,
    doubt: str | None,
    grouped: bool,
    dates_of: ColumnValues | None = None,
    conditions: Sequence[str] = (),
) -> Certificate:
    """Certify on these rows. A ``doubt`` is a reason why they support no guarantee.

    The headline names the dates of these rows, or of the table that they were drawn from.
    """
    statistics = collect_predictions(
        y=y,
        task=model.task.kind,
        clipped_inputs=model.encoding.clipped_rows(values),
        **model.task.certificate_inputs(predictions),
    )
    scope = ["from new groups" * grouped, time_span(model.encoding, dates_of or values)]
    certificate = conclude(
        statistics,
        delta=delta,
        indicative=doubt,
        scope=" ".join(filter(None, scope)) or None,
        conditions=[*conditions, *[_ONE_ROW_A_GROUP] * grouped],
    )
    if certificate.measured is None or model.task.norm_bounds_apply:
        return certificate
    # Other losses do not aim at a small error in most rows, so a constant is no rival in that.
    measured = replace(certificate.measured, constant_error_quantile=None)
    return replace(certificate, measured=measured)


def checked(
    new: Certificate, fitted: Fitted, values: ColumnValues, predictions: Floats, y: Floats
) -> Certificate:
    """Add to a certificate of new rows whether the model's own, and its coverage, held on them."""
    numbers, coverage = new.task == "regression", None
    with suppress(DagnormError), holding_notices():  # its calibration may be absent or too small
        ends = predict_rows(fitted, values, Request(_CHECKED_COVERAGE)).covered
        assert fitted.calibration is not None
        if numbers:
            covered = (ends[:, 0] <= y) & (y <= ends[:, 1])
        else:
            covered = ends[np.arange(len(y)), y.astype(int)] & (y >= 0)
        tested = ~fitted.scope.outside_rows(values)[0]  # any other row is given every label
        if tested.any():
            rows = int(fitted.calibration.ranks.max())
            coverage = Coverage(covered[tested], int((~tested).sum()), _CHECKED_COVERAGE, rows)
    pairs = np.stack([predictions[:, 0], y]) if numbers else None
    return with_checks(new, fitted.certificate, pairs, coverage)


def calibration_on(
    model: Model, scale: ErrorScale | None, values: ColumnValues, predictions: Floats, y: Floats
) -> Calibration:
    reaches, done = [], 0
    for x in model.encoding.batches(values) if scale else ():
        assert scale is not None
        reaches.append(scale.reach(model.task, x, predictions[done : (done := done + len(x))]))
    return Calibration.fit(model.task, predictions, np.concatenate(reaches) if scale else None, y)


def training_certificate(
    model: Model,
    trained: Trained,
    values: ColumnValues,
    y: Floats,
    settings: Settings,
    *,
    doubt: str | None,
    conditions: Sequence[str],
    barron_norm: float | None,
    unweighted: bool,
) -> Certificate:
    """Bound the risk from the training rows, by the network's norms and by its code if any."""
    task, base, shift = model.task, float(settings.base), model.task.decision_shift
    if task.norm_bounds_apply:
        # The bounds read the output's sign, so a threshold moves into the bias. Which class it
        # applies to was taken from the rows, and costs the code one more bit.
        network = model.network.like(model.network.flat.copy())
        network.pairs[-1][1][:] += shift
        masses = (Magnitude(network.norm(at) * ROUNDING) for at in (base, 3, 1))
        norms = Norms(network.spec.d + 1, len(network.spec.widths), base, *masses)
        outputs, y_range = model.outputs(values) + shift, task.label_range
    else:
        norms, outputs = None, model.predict(values)
        y_range = float(y.min()), float(y.max()) + max(abs(y.max()), 1) * (y.min() == y.max())
        doubt = (
            f"The {task.name} loss has no bound on the training rows. For a guarantee, fit with "
            f"{argument('holdout', 0.2)}, or certify on new rows."
        )
    statistics = collect_training(
        outputs,
        y,
        task=task.kind,
        norms=norms,
        y_range=y_range,
        offset=None if norms is None else task.offset,
        clipped_inputs=model.encoding.clipped_rows(values),
    )
    a_priori = None
    if barron_norm is not None and task.norm_bounds_apply:
        a_priori = _theorem_3(model, trained, statistics, settings, barron_norm, unweighted)
    return conclude(
        statistics,
        delta=settings.delta,
        bits=None if model.code is None else len(model.code) + bool(shift),
        a_priori=a_priori,
        indicative=doubt,
        scope=time_span(model.encoding, values),
        conditions=conditions,
    )


def _theorem_3(
    model: Model,
    trained: Trained,
    statistics: Statistics,
    settings: Settings,
    barron_norm: float,
    unweighted: bool,
) -> APriori | str:
    """Describe the run to Theorem 3, or say why it does not apply."""
    task, lam = model.task, trained.path.lam[trained.path.chosen]
    unit = all(isinstance(c, Numeric) and c.ends == (0, 1) for c in model.encoding.columns)
    declared = settings.x_range is not None and task.is_declared
    if not (declared and unweighted and unit and task.label_range == (0, 1)):
        return (
            "It needs x_range=(0, 1) and y_range=(0, 1), the coordinates of the Barron norm, and "
            "rows of equal weight."
        )
    if settings.architecture == "fully_connected" and settings.depth > 1:
        return "It needs Assumption 2, which a deep fully connected network does not satisfy."
    penalty = lam * model.network.norm(settings.base) / math.sqrt(statistics.n)
    objective = conclude(statistics).empirical_risk + penalty
    # Mapping [0, 1] to [−1, 1] never raises a Barron norm, and the offset adds itself.
    return APriori(barron_norm + (task.offset or 0), trained.relus, lam, objective)
