"""The certificates of a fitted model: on its training rows, and on a hold-out."""

from __future__ import annotations

import math
from collections.abc import Sequence

from dagnorm.arrays import Floats
from dagnorm.certificates import APriori, Certificate, Statistics, conclude
from dagnorm.certificates.reading import collect_predictions, collect_training
from dagnorm.certificates.setting import Norms
from dagnorm.estimators.intervals import Calibration
from dagnorm.estimators.labels import OFFSET, NumberLabels
from dagnorm.estimators.model import ROUNDING, Model, Outcome
from dagnorm.estimators.settings import Settings
from dagnorm.features.columns import Numeric
from dagnorm.features.encoding import ColumnValues
from dagnorm.magnitude import Magnitude
from dagnorm.trainer.weights import Weights


def training_statistics(
    model: Model, values: ColumnValues, y: Floats, settings: Settings
) -> Statistics:
    network, labels, base = model.network, model.labels, float(settings.base)
    norms = (Magnitude(network.norm(at) * ROUNDING) for at in (base, 3, 1))
    return collect_training(
        model.outputs(values),
        y,
        task=labels.task,
        norms=Norms(network.spec.d + 1, len(network.spec.widths), base, *norms),
        y_range=labels.range,
        offset=OFFSET if labels.range else None,
        clipped_inputs=model.encoding.clipped_rows(values),
    )


def theorem_3(
    outcome: Outcome, statistics: Statistics, settings: Settings, declared: bool
) -> APriori | str | None:
    """Describe the run to Theorem 3 if a Barron norm was given, or say why it does not apply."""
    if settings.barron_norm is None:
        return None
    model, lam = outcome.model, outcome.path.lam[outcome.path.chosen]
    unit = all(isinstance(c, Numeric) and c.ends == (0, 1) for c in model.encoding.columns)
    if not (declared and unit and model.labels.range == (0, 1)):
        return (
            "It needs x_range=(0, 1) and y_range=(0, 1), the coordinates of the Barron norm, and "
            "rows of equal weight."
        )
    if settings.architecture == "fully_connected" and settings.depth > 1:
        return "It needs Assumption 2, which a deep fully connected network does not satisfy."
    penalty = lam * model.network.norm(settings.base) / math.sqrt(statistics.n)
    objective = conclude(statistics).empirical_risk + penalty
    # Mapping [0, 1] to [−1, 1] never raises a Barron norm, and the offset adds itself.
    return APriori(settings.barron_norm + OFFSET, outcome.relus, lam, objective)


def on_holdout(
    model: Model,
    error_scale: Weights | None,
    values: ColumnValues,
    y: Floats,
    delta: float,
    doubt: str | None,
    conditions: Sequence[str] = (),
) -> tuple[Certificate, Calibration]:
    """Return what these rows give. A ``doubt`` is a reason why they support no guarantee."""
    labels, predictions = model.labels, model.predict(values)
    if isinstance(labels, NumberLabels):
        answers, classes = predictions[:, 0], None
        calibration = Calibration.for_intervals(answers, model.error_scales(values, error_scale), y)
    else:
        answers, classes = predictions.argmax(axis=1), len(labels.classes)
        calibration = Calibration.for_sets(predictions, y)
    clipped = model.encoding.clipped_rows(values)
    statistics = collect_predictions(
        answers, y, task=labels.task, y_range=labels.range, classes=classes, clipped_inputs=clipped
    )
    return conclude(statistics, delta=delta, indicative=doubt, conditions=conditions), calibration
