"""One whole fit: set rows aside, train, certify and calibrate."""

from __future__ import annotations

from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import check_random_state

from dagnorm._common.arrays import Floats
from dagnorm._common.errors import DagnormError, holding_notices
from dagnorm.certificates import Certificate
from dagnorm.certificates.copies import KnownRows
from dagnorm.io.tables.frames import has_names
from dagnorm.tabular.estimators import guarantees
from dagnorm.tabular.estimators.calibration import Calibration
from dagnorm.tabular.estimators.groups import KnownGroups
from dagnorm.tabular.estimators.holdout import held_rows
from dagnorm.tabular.estimators.inputs import Table
from dagnorm.tabular.estimators.model import Fitted
from dagnorm.tabular.estimators.scope import Scope
from dagnorm.tabular.estimators.settings import Settings
from dagnorm.tabular.estimators.training import Training, train_on
from dagnorm.tabular.losses import Task

_FEWEST_CALIBRATION_ROWS = 100
_FITTED_ENCODING = (
    "The encoding was fitted on these rows. For a guarantee, certify on new rows, or fit with "
    'a holdout or select="certificate", or declare all ranges and categories.'
)
_IN_GROUPS = "Rows of one group are not independent. For a guarantee, fit with a holdout."
_UNWEIGHTED = "The certificate counts every row once, whatever its weight in training."
_KINDS = (
    "Which columns are used, and which of them hold numbers, dates or categories, is taken as "
    "known beforehand."
)


def fit_table(
    table: Table, task: Task, settings: Settings, outer_doubt: str | None = None
) -> tuple[Fitted, Training]:
    """Return the fit, and the training that was scored.

    They differ for rows in an order, where the model is scored on the latest rows and then learns
    from all. ``outer_doubt`` says that another estimator has already seen every row.
    """
    seed, groups, order = _seed(settings.random_state), table.groups, table.order
    split_seed = int(settings.random_state) if isinstance(settings.random_state, Integral) else seed
    codes = None if groups is None else groups.codes
    held = held_rows(len(table.frame), settings.holdout, split_seed, codes, order)
    final = scored = train_on(table, held, task, settings, seed)
    if refitted := order is not None and held.any():
        with holding_notices():  # the first training gave them
            final = train_on(table, np.zeros_like(held), scored.model.task, settings, seed)

    # Of grouped rows only one from each group counts, since the others are not independent of it.
    counted = np.arange(len(held)) if groups is None else groups.one_row_of_each(seed)
    doubt, calibration = outer_doubt or _doubt(table, scored, counted), None
    conditions = [_KINDS, *[_UNWEIGHTED] * bool(np.ptp(table.weights))]
    if held.any():
        rows = counted[held[counted]]
        predictions = scored.model.predict(values := scored.rows(rows))
        certificate = guarantees.holdout_certificate(
            scored.model,
            values,
            predictions,
            scored.y[rows],
            delta=settings.delta,
            doubt=doubt,
            grouped=groups is not None,
            dates_of=scored.values,
            conditions=conditions,
        )
        if doubt in (None, guarantees.IN_ORDER):
            calibration = _calibration(final, scored.model.task, rows, predictions, order)
    else:
        certificate = _training_certificate(table, scored, settings, doubt, conditions)

    scope = Scope.fit(final.model.encoding, final.values, final.importances)
    if order is not None and refitted:
        scope = scope.with_horizon(final.model.encoding, final.values, order, held)
    known_groups = None
    if groups is not None:
        known_groups = KnownGroups.of(groups, ~held, final.model.predict(final.values))
    fitted = Fitted(
        model=final.model,
        schema=table.schema,
        path=final.trained.path,
        certificate=certificate,
        seen=KnownRows.fit(final.values, final.y, None if outer_doubt else final.held),
        base=float(settings.base),
        target=table.target,
        named=has_names(table.frame),
        centre=final.centre,
        importances=final.importances,
        scope=scope,
        error_scale=final.error_scale,
        calibration=calibration,
        groups=known_groups,
        ordered=order is not None,
    )
    return fitted, scored


def _seed(random_state: Any) -> int:
    if isinstance(random_state, np.random.Generator):
        return int(random_state.integers(2**31))
    try:
        return int(check_random_state(random_state).randint(2**31 - 1))
    except ValueError:
        raise DagnormError(
            f"random_state must be None, a generator or a whole number from 0 to 2**32 - 1, not "
            f"{random_state!r}."
        ) from None


def _doubt(table: Table, training: Training, counted: NDArray[np.intp]) -> str | None:
    """Return the reason, if there is one, why the ``counted`` rows support no guarantee."""
    if table.order is not None:
        return guarantees.IN_ORDER
    if not training.held.any() and table.groups is not None:
        return _IN_GROUPS
    if not training.held.any() and training.encoding_rows is None:
        return _FITTED_ENCODING
    values = training.values if table.groups is None else training.rows(counted)
    return guarantees.copies_doubt(values, training.y[counted])


def _training_certificate(
    table: Table, training: Training, settings: Settings, doubt: str | None, conditions: list[str]
) -> Certificate:
    values, y = training.values, training.y
    if (left_out := training.encoding_rows) is not None and len(left_out):
        values, y = [np.delete(cells, left_out) for cells in values], np.delete(y, left_out)
        rows = f"{len(left_out):,} other rows"
        conditions = [*conditions, f"The encoding was fitted on {rows}, chosen at random."]
    return guarantees.training_certificate(
        training.model,
        training.trained,
        values,
        y,
        settings,
        doubt=doubt,
        conditions=conditions,
        barron_norm=getattr(settings, "barron_norm", None),
        unweighted=not np.ptp(table.weights),
    )


def _calibration(
    final: Training,
    scored: Task,
    rows: NDArray[np.intp],
    predictions: Floats,
    order: NDArray[np.intp] | None,
) -> Calibration:
    """Calibrate the final model by the ``predictions`` for held rows of the one that was scored."""
    if (classes := final.model.task.class_texts) != scored.class_texts:
        # A class that came up only in the latest rows had probability 0.
        predictions = predictions @ np.equal.outer(scored.class_texts, classes)
    if order is not None and len(rows) >= 2 * _FEWEST_CALIBRATION_ROWS:
        # Errors grow with the distance ahead, and an interval must hold to the end of its horizon.
        later = order[rows] >= np.median(order[rows])
        rows, predictions = rows[later], predictions[later]
    return guarantees.calibration_on(
        final.model, final.error_scale, final.rows(rows), predictions, final.y[rows]
    )
