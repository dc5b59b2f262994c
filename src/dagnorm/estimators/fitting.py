"""One whole fit: encode the table, choose λ, train, and certify on the training rows."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd

from dagnorm import bounds
from dagnorm.arrays import Floats
from dagnorm.certificates import APriori, Certificate, conclude
from dagnorm.errors import DagnormError, notify
from dagnorm.estimators.compression import fit_compressed
from dagnorm.estimators.model import Model
from dagnorm.estimators.path import FitContext, LambdaPath, Outcome
from dagnorm.estimators.search import fit_at, fit_validated, forces_zero
from dagnorm.estimators.seen import Seen
from dagnorm.estimators.settings import Settings
from dagnorm.progress import progress
from dagnorm.tables.encoding import OFFSET, ColumnValues, Declaration, Encoding
from dagnorm.tables.features import Numeric
from dagnorm.trainer.descent import repeatable

_MOST_ENCODING_ROWS = 2000
_FITTED_ENCODING = (
    "The encoding was fitted on these rows. For a guarantee, certify on new rows, or fit with "
    'select="certificate", or declare x_range, y_range and any categories.'
)


@dataclass(frozen=True)
class Fitted:
    """All that a fit leaves. ``named`` says whether the columns had names of their own."""

    model: Model
    path: LambdaPath
    certificate: Certificate
    seen: Seen
    base: float
    target: str | None
    named: bool


def fit_table(
    frame: pd.DataFrame, y: Floats, settings: Settings, seed: int
) -> tuple[Model, LambdaPath, Certificate, Seen]:
    declared = Declaration.read(frame, settings.x_range, settings.y_range, settings.categories)
    seeds = np.random.default_rng(seed)
    order = seeds.permutation(len(y))
    spent = _encoding_rows(len(y), settings, declared)
    encoding = declared.fit(frame, y, order[:spent] if spent else slice(None))
    values = encoding.read(frame)
    seen = Seen.fit(values, y)

    with repeatable(), progress("Fitting", 1) as advance:
        shuffled = [cells[order] for cells in values]
        job = FitContext(shuffled, y[order], settings, seeds, advance)
        lam = _given_lambda(job, encoding)
        if settings.select == "certificate":
            outcome = fit_compressed(job, encoding, lam, len(y) - spent)
        elif lam is None:
            outcome = fit_validated(job, encoding, refine=not declared.complete)
        else:
            outcome = fit_at(job, encoding, lam)
        del job, shuffled

    # In the order given, so that the certificate can see data that starts over.
    counted = np.sort(order[spent:]) if spent else slice(None)
    values = [cells[counted] for cells in values]
    certificate = _certificate(outcome, values, y[counted], settings, declared, spent)
    return outcome.model, outcome.path, certificate, seen


def _encoding_rows(n: int, settings: Settings, declared: Declaration) -> int:
    """Count the rows that are spent on the encoding, and that the bounds therefore leave out."""
    if settings.select != "certificate" or declared.complete:
        return 0
    if n < 10:
        raise DagnormError(
            f'select="certificate" fits the encoding on a fifth of the rows, and needs 10 rows '
            f"where it has n_samples={n}. Add rows, or declare x_range and y_range."
        )
    return min(_MOST_ENCODING_ROWS, n // 5)


def _given_lambda(job: FitContext, encoding: Encoding) -> float | None:
    """Return the λ that the user asked for, if any, with a notice if nothing can be learnt."""
    asked = job.settings.lam
    if asked == "auto":
        return None
    lam = bounds.least_lambda(encoding.size + 1) if asked == "theory" else float(asked)
    labels = encoding.targets(job.y)
    if forces_zero(labels, lam) and (distance := float(np.abs(labels).mean())):
        notify(
            f"At lam = {lam:.4g} and {len(labels):,} rows the zero network minimises the "
            "objective, so the model predicts the middle of the labels' range. That lasts up to "
            f'at least {min(lam / distance, 1e12) ** 2:,.0f} rows. Use lam="auto".'
        )
    return lam


def _certificate(
    outcome: Outcome,
    values: ColumnValues,
    y: Floats,
    settings: Settings,
    given: Declaration,
    spent: int,
) -> Certificate:
    model = outcome.model
    statistics = model.statistics(values, y, "training", settings.base)
    a_priori: APriori | str | None = None
    if settings.barron_norm is not None:
        lam = outcome.path.lam[outcome.path.chosen]
        objective = conclude(statistics).empirical_risk
        objective += lam * model.network.norm(settings.base) / math.sqrt(statistics.n)
        # Mapping [0, 1] to [−1, 1] never raises a Barron norm, and the offset adds itself.
        run = APriori(settings.barron_norm + OFFSET, outcome.relus, lam, objective)
        a_priori = _theorem_3_obstacle(settings, given) or run
    left_out = f"The encoding was fitted on {spent:,} other rows, chosen at random."
    return conclude(
        statistics,
        delta=settings.delta,
        bits=None if model.code is None else len(model.code),
        a_priori=a_priori,
        indicative=None if given.complete or spent else _FITTED_ENCODING,
        conditions=[left_out] * bool(spent),
    )


def _theorem_3_obstacle(settings: Settings, declared: Declaration) -> str | None:
    unit = all(isinstance(c, Numeric) and (c.low, c.high) == (0, 1) for c in declared.columns)
    if not unit or declared.y_range != (0, 1):
        return "It needs x_range=(0, 1) and y_range=(0, 1), the coordinates of the Barron norm."
    if settings.architecture == "fully_connected" and settings.depth > 1:
        return "It needs Assumption 2, which a deep fully connected network does not satisfy."
    return None
