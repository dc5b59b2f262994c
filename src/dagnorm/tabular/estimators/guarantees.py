"""The certificates of a fitted model: on held-out rows, and on its training rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dagnorm._common.arrays import Floats
from dagnorm._common.magnitude import Magnitude
from dagnorm._common.wording import argument
from dagnorm.certificates import APriori, Certificate, Statistics, conclude
from dagnorm.certificates.eligibility import RowFacts
from dagnorm.certificates.reading import collect_predictions, collect_training
from dagnorm.certificates.setting import Norms
from dagnorm.certificates.totals import are_rare_events
from dagnorm.tabular.estimators.calibration import Calibration
from dagnorm.tabular.estimators.model import ErrorScale
from dagnorm.tabular.estimators.scope import time_span
from dagnorm.tabular.estimators.settings import Settings
from dagnorm.tabular.features.columns import Numeric
from dagnorm.tabular.features.encoding import ColumnValues
from dagnorm.tabular.targets import Tweedie, TwoClasses
from dagnorm.tabular.training.model import ROUNDING, Model

_ONE_ROW_A_GROUP = (
    "The groups are independent of each other, and none of them trained the model. One row was "
    "drawn from each, so the guarantee is about a random row of a new group."
)


def holdout_certificate(
    model: Model,
    values: ColumnValues,
    predictions: Floats,
    y: Floats,
    *,
    delta: float,
    facts: RowFacts,
    grouped: bool,
    dates_of: ColumnValues | None = None,
    conditions: Sequence[str] = (),
) -> Certificate:
    """Certify on these rows, unless the ``facts`` speak against them.

    The headline names the dates of these rows, or of the table that they were drawn from.
    """
    statistics = collect_predictions(
        y=y,
        task=model.target.kind,
        clipped_inputs=model.encoding.clipped_rows(values),
        facts=facts,
        **model.target.certificate_inputs(predictions),
    )
    scope = time_span(model.encoding, dates_of or values)
    if grouped:
        scope = f"from new groups {scope}" if scope else "from new groups"
        conditions = [*conditions, _ONE_ROW_A_GROUP]
    certificate = conclude(statistics, delta=delta, scope=scope or None, conditions=conditions)
    if isinstance(model.target, Tweedie):
        certificate = replace(certificate, has_rare_events=are_rare_events(y, model.target.power))
    if certificate.measured is None or certificate.quantile_says_nothing:
        return certificate
    if model.target.norm_bounds_apply:
        return certificate
    # Other losses do not aim at a small error in most rows, so do not compare with a constant.
    measured = replace(certificate.measured, constant_error_quantile=None)
    return replace(certificate, measured=measured)


def calibration_on(
    model: Model, scale: ErrorScale | None, values: ColumnValues, predictions: Floats, y: Floats
) -> Calibration:
    """Take the conformal scores of these rows, in units of the error ``scale`` if there is one."""
    if scale is None:
        return Calibration.fit(model.target, predictions, None, y)
    reach = error_reach(model, scale, values, predictions)
    return Calibration.fit(model.target, predictions, reach, y)


def error_reach(
    model: Model, scale: ErrorScale, values: ColumnValues, predictions: Floats
) -> Floats:
    """Return `ErrorScale.reach` for any number of rows."""
    reaches, start = [], 0
    for x in model.encoding.batches(values):
        reaches.append(scale.reach(model.target, x, predictions[start : start + len(x)]))
        start += len(x)
    return np.concatenate(reaches)


def training_certificate(
    model: Model,
    values: ColumnValues,
    y: Floats,
    settings: Settings,
    *,
    facts: RowFacts,
    conditions: Sequence[str],
    barron_norm: float | None,
    unweighted: bool,
) -> Certificate:
    """Bound the risk from the training rows, by the network's norms and by its code if any."""
    target, base = model.target, float(settings.base)
    shift = target.decision_shift if isinstance(target, TwoClasses) else 0.0
    no_bound = None
    if target.norm_bounds_apply:
        # The bounds read the output's sign, so a threshold moves into the bias. Which class it
        # applies to was taken from the rows, and costs the code one more bit.
        network = model.network.like(model.network.flat.copy())
        network.pairs[-1][1][:] += shift
        masses = (Magnitude(network.norm(at) * ROUNDING) for at in (base, 3, 1))
        norms = Norms(network.spec.d + 1, len(network.spec.widths), base, *masses)
        outputs, y_range = model.outputs(values) + shift, target.label_range
    else:
        norms, outputs = None, model.predict(values)
        low, high = float(y.min()), float(y.max())
        y_range = (low, high) if low < high else (low, high + max(abs(high), 1))
        no_bound = (
            f"The {target.name} loss has no bound on the training rows. For a guarantee, fit with "
            f"{argument('holdout', 0.2)}, or certify on new rows."
        )
    statistics = collect_training(
        outputs,
        y,
        task=target.kind,
        norms=norms,
        y_range=y_range,
        offset=None if norms is None else target.offset,
        clipped_inputs=model.encoding.clipped_rows(values),
        facts=facts,
    )
    a_priori = None
    if barron_norm is not None and target.norm_bounds_apply:
        a_priori = _theorem_3(model, statistics, settings, barron_norm, unweighted)
    bits = None
    if model.code is not None:
        bits = len(model.code) + 1 if shift else len(model.code)
    return conclude(
        statistics,
        delta=settings.delta,
        bits=bits,
        a_priori=a_priori,
        indicative=no_bound,
        scope=time_span(model.encoding, values),
        conditions=conditions,
    )


def _theorem_3(
    model: Model,
    statistics: Statistics,
    settings: Settings,
    barron_norm: float,
    unweighted: bool,
) -> APriori | str:
    """Describe the run to Theorem 3, or say why it does not apply."""
    target, lam = model.target, model.path.lam[model.path.chosen]
    unit = all(isinstance(c, Numeric) and c.ends == (0, 1) for c in model.encoding.columns)
    declared = settings.x_range is not None and target.is_declared
    if not (declared and unweighted and unit and target.label_range == (0, 1)):
        return (
            "It needs x_range=(0, 1) and y_range=(0, 1), the coordinates of the Barron norm, and "
            "rows of equal weight."
        )
    if settings.architecture == "fully_connected" and settings.depth > 1:
        return "It needs Assumption 2, which a deep fully connected network does not satisfy."
    penalty = lam * model.network.norm(settings.base) / math.sqrt(statistics.n)
    objective = conclude(statistics).empirical_risk + penalty
    # Mapping [0, 1] to [−1, 1] never raises a Barron norm, and the offset adds itself.
    return APriori(barron_norm + (target.offset or 0), model.trained_relus, lam, objective)
