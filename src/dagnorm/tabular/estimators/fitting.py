"""One whole fit: set rows aside, train, certify and calibrate.

On the way in, the rows take four forms:

1. `TrainingTable`: the user's arguments, as typed columns;
2. `TrainingSet`: those columns as numbers, with the positions of the rows that train;
3. `Problem`: the features and the loss's targets of those rows;
4. `kernel.Rows`: the same arrays in float32, for the compiled loop.

On the way out, so does the result:

1. `Weights`: one network, from one run of the optimiser;
2. `CVResult`: one network for each fold, with its validation loss;
3. `Model`: the blend of the best of those, with its encoding and its target;
4. `Fitted`: the model with its certificate and calibration, which the estimator keeps.
"""

from __future__ import annotations

import time
from dataclasses import replace
from numbers import Integral

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import check_random_state

from dagnorm._common.arrays import Floats
from dagnorm._common.errors import DagnormError, holding_notices, notify
from dagnorm._common.wording import argument
from dagnorm.certificates import Certificate
from dagnorm.certificates.copies import KnownRows
from dagnorm.certificates.copy_detector import find_copies
from dagnorm.certificates.eligibility import RowFacts, find_doubt, one_row_of_each
from dagnorm.io.tables.frames import has_names
from dagnorm.tabular.compression import fit_compressed
from dagnorm.tabular.estimators import guarantees
from dagnorm.tabular.estimators.calibration import Calibration
from dagnorm.tabular.estimators.constant_fit import note_constant_fit
from dagnorm.tabular.estimators.continuation import continue_slopes, horizons
from dagnorm.tabular.estimators.error_scale import fit_error_scale
from dagnorm.tabular.estimators.groups import KnownGroups
from dagnorm.tabular.estimators.holdout import held_rows
from dagnorm.tabular.estimators.inputs import TrainingTable
from dagnorm.tabular.estimators.model import ErrorScale, Fitted
from dagnorm.tabular.estimators.outer_slopes import fit_outer_slopes
from dagnorm.tabular.estimators.preparation import prepare_training_set
from dagnorm.tabular.estimators.profiles import fit_profile
from dagnorm.tabular.estimators.scope import Scope
from dagnorm.tabular.estimators.settings import RandomState, Settings
from dagnorm.tabular.features.encoding import declared_columns, take_rows
from dagnorm.tabular.targets import Target, Tweedie
from dagnorm.tabular.training import search
from dagnorm.tabular.training.deadline import NEVER, Deadline
from dagnorm.tabular.training.descent import load_trainer
from dagnorm.tabular.training.effects import column_effects
from dagnorm.tabular.training.model import Model
from dagnorm.tabular.training.problem import sample_size
from dagnorm.tabular.training.training_set import TrainingSet

_FEWEST_CALIBRATION_ROWS = 100
_SECONDS_PER_CELL = 8e-7  # about what the work after training takes, on one core
_LEAST_TRAINING_SHARE, _MOST_TRAINING_SHARE, _TOLERANCE = 0.3, 0.95, 0.2  # of a time limit
_INTERVAL_TIME_SHARE = 0.1  # of the training time, for the network of the intervals' widths
_UNWEIGHTED = "The certificate counts every row once, whatever its weight in training."
_KINDS = (
    "Which columns are used, and which of them hold numbers, dates or categories, is taken as "
    "known beforehand."
)


def fit_table(
    table: TrainingTable, target: Target, settings: Settings, started: float, wrapper: str | None
) -> tuple[Fitted, Model, TrainingSet]:
    """Return the fit, and the model that was scored with the rows that it trained on.

    That is the fit's own model, except for rows in an order: there a first model is scored on the
    latest rows, and a second learns from all. ``wrapper`` names another estimator that is
    fitting this one, and so has seen every row. The time limit counts from ``started``.
    """
    groups, order = table.groups, table.order
    seed = _seed(settings.random_state)
    split_seed = int(settings.random_state) if isinstance(settings.random_state, Integral) else seed
    group_codes = None if groups is None else groups.codes
    held = held_rows(len(table.frame), settings.holdout, split_seed, group_codes, order)

    # Train.
    deadline = _training_deadline(table, settings, started)
    trains_twice = order is not None and held.any()
    first_deadline = deadline.after_share(0.5) if trains_twice else deadline
    data = prepare_training_set(table, held, target, settings, seed, first_deadline)
    ahead = horizons(data.base_encoding, data.values, order, held)
    model, left_out = _train(table, data, settings, ahead)
    scored_model, scored_data = model, data
    if trains_twice:
        with holding_notices():  # the first training gave them
            none_held = np.zeros_like(held)
            data = prepare_training_set(table, none_held, model.target, settings, seed, deadline)
            model, left_out = _train(table, data, settings, ahead)

    # Measure what explanations and intervals need.
    sample = model.encoding.features(data.values, data.rows[: sample_size(model.encoding)]).dense()
    effects = column_effects(model.encoding, model.network, sample)
    importances = effects / (effects.sum() or 1)
    error_scale = fit_error_scale(data, model, left_out, importances, order)
    scope = Scope.fit(model.encoding, data.values, importances)
    if order is not None and held.any():
        scope = scope.with_horizon(model.encoding, data.values, order, held)

    # Certify and calibrate. Rows of a group are not independent, so only one of each counts.
    counted = np.arange(len(held)) if groups is None else one_row_of_each(groups.codes, seed)
    facts = _row_facts(table, scored_data, counted, wrapper)
    conditions = [_KINDS, _UNWEIGHTED] if table.is_weighted else [_KINDS]
    calibration = None
    if held.any():
        rows = counted[held[counted]]
        values = take_rows(scored_data.values, rows)
        predictions = scored_model.predict(values)
        certificate = guarantees.holdout_certificate(
            scored_model,
            values,
            predictions,
            scored_data.y[rows],
            delta=settings.delta,
            facts=facts,
            grouped=groups is not None,
            dates_of=scored_data.values,
            conditions=conditions,
        )
        if facts.can_calibrate:
            predictions = _with_classes_of(model.target, predictions, scored_model.target)
            calibration = _calibrate(model, error_scale, data, rows, predictions, order)
    else:
        certificate = _training_certificate(table, data, model, settings, facts, conditions)

    known_groups = None
    if groups is not None:
        known_groups = KnownGroups.of(groups, ~held, model.predict(data.values))
    profiled = counted[table.weights[counted] > 0]
    profiles = map(fit_profile, model.encoding.columns, (cells[profiled] for cells in data.values))
    fitted = Fitted(
        model=model,
        schema=table.schema,
        certificate=certificate,
        seen=KnownRows.fit(data.values, data.y, None if wrapper else data.held),
        base=float(settings.base),
        target_name=table.target_name,
        named=has_names(table.frame),
        centre=sample.mean(axis=0),
        importances=importances,
        scope=scope,
        error_scale=error_scale,
        calibration=calibration,
        groups=known_groups,
        ordered=order is not None,
        profiles=tuple(profiles),
    )
    return fitted, scored_model, scored_data


def _training_deadline(table: TrainingTable, settings: Settings, started: float) -> Deadline:
    """Leave a part of the time limit for certifying. Compiling the trainer does not count."""
    if settings.seconds is None:
        return NEVER
    spent = time.monotonic() - started
    load_trainer(str(settings.device), monotone=settings.monotonic_cst is not None)
    left = _MOST_TRAINING_SHARE * settings.seconds - spent - _SECONDS_PER_CELL * table.frame.size
    least = _LEAST_TRAINING_SHARE * settings.seconds
    if left < least - _TOLERANCE * settings.seconds:
        notify(
            f"The fit may take longer than {argument('seconds', settings.seconds)}, since reading "
            "and certifying a table of this size cannot be cut short. Allow more time, or fit on "
            "fewer rows or columns."
        )
    return Deadline(time.monotonic() + max(left, least))


def _train(
    table: TrainingTable, data: TrainingSet, settings: Settings, ahead: dict[int, float]
) -> tuple[Model, Floats | None]:
    """Return the model, and its cross-validated outputs if there are any. See `search.train`.

    ``ahead`` holds the `horizons` of the columns that tell the time.
    """
    data.spec(data.base_encoding)  # refuses a network that is too large, before any time is spent
    with data.fit_context("Fitting") as context:
        context = context.with_time_share(1 - _INTERVAL_TIME_SHARE)
        if settings.select == "certificate":
            assert data.encoding_rows is not None
            certified_rows = int((~data.held).sum()) - len(data.encoding_rows)
            model, left_out = fit_compressed(data, context, certified_rows, settings.delta), None
        else:
            model, left_out = search.train(data, context)

    # A bound on the training rows needs every feature in [−1, 1], so its model is not continued.
    if settings.select != "certificate":
        declared = declared_columns(table.frame, settings.x_range, settings.categories)
        model = replace(model, encoding=continue_slopes(model.encoding, declared, ahead))
        # At a given λ the network stays the minimiser of J, unless it is to forecast.
        sample = data.training_values(sample_size(model.encoding))
        model = fit_outer_slopes(model, sample, keeps_network=settings.lam != "auto")
    if not model.network.input_masses(1).any():
        note_constant_fit(data, settings.select)
    if isinstance(model.target, Tweedie):
        predictions = model.predict(data.training_values())
        target = model.target.match_total(predictions, data.y[data.rows], table.weights[data.rows])
        model = replace(model, target=target)
    return model, left_out


def _seed(random_state: RandomState) -> int:
    if isinstance(random_state, np.random.Generator):
        return int(random_state.integers(2**31))
    try:
        return int(check_random_state(random_state).randint(2**31 - 1))
    except ValueError:
        raise DagnormError(
            f"random_state must be None, a generator or a whole number from 0 to 2**32 - 1, not "
            f"{random_state!r}."
        ) from None


def _row_facts(
    table: TrainingTable, data: TrainingSet, counted: NDArray[np.intp], wrapper: str | None
) -> RowFacts:
    """Return what is known against the ``counted`` rows. Give notice of copies among them."""
    on_training_rows = not data.held.any()
    facts = RowFacts(
        wrapper=wrapper or "",
        grouped_training_rows=on_training_rows and table.groups is not None,
        fitted_encoding=on_training_rows and data.encoding_rows is None,
        ordered=table.order is not None,
    )
    if find_doubt(facts):
        return facts
    values = data.values if table.groups is None else take_rows(data.values, counted)
    if copies := find_copies(values, data.y[counted]):
        notify(copies)
    return RowFacts(copies=copies)


def _training_certificate(
    table: TrainingTable,
    data: TrainingSet,
    model: Model,
    settings: Settings,
    facts: RowFacts,
    conditions: list[str],
) -> Certificate:
    """Certify on the training rows, without any that were spent on the encoding."""
    values, y, spent = data.values, data.y, data.encoding_rows
    if spent is not None and len(spent):
        others = np.delete(np.arange(len(y)), spent)
        values, y = take_rows(values, others), y[others]
        condition = f"The encoding was fitted on {len(spent):,} other rows, chosen at random."
        conditions = [*conditions, condition]
    return guarantees.training_certificate(
        model,
        values,
        y,
        settings,
        facts=facts,
        conditions=conditions,
        barron_norm=getattr(settings, "barron_norm", None),  # only a regressor has one
        unweighted=not table.is_weighted,
    )


def _with_classes_of(final: Target, predictions: Floats, scored: Target) -> Floats:
    """Give probability 0 to each class that came up only in the latest rows."""
    if final.class_texts == scored.class_texts:
        return predictions
    return predictions @ np.equal.outer(scored.class_texts, final.class_texts)


def _calibrate(
    model: Model,
    error_scale: ErrorScale | None,
    data: TrainingSet,
    rows: NDArray[np.intp],
    predictions: Floats,
    order: NDArray[np.intp] | None,
) -> Calibration:
    """Calibrate on the held-out ``rows``, with ``predictions`` that were made without them."""
    has_few_rows = len(rows) < 2 * _FEWEST_CALIBRATION_ROWS
    # Errors grow with the distance ahead, and an interval must hold to the end of its horizon. But
    # of few rows, each class needs all that it has.
    takes_later_half = order is not None and not (has_few_rows and model.target.class_texts)
    if order is not None and takes_later_half:
        later = order[rows] >= np.median(order[rows])
        rows, predictions = rows[later], predictions[later]
    values = take_rows(data.values, rows)
    calibration = guarantees.calibration_on(model, error_scale, values, predictions, data.y[rows])
    return calibration.count_twice() if takes_later_half and has_few_rows else calibration
