"""One whole fit: set rows aside, encode the table, train, and certify."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import check_random_state

from dagnorm.arrays import Floats, Mask
from dagnorm.certificates.copies import KnownRows
from dagnorm.compression import fit_compressed, with_ranked_levels
from dagnorm.errors import DagnormError, holding_notices, notify, suggestion
from dagnorm.estimators import guarantees
from dagnorm.estimators.error_scale import fit_error_scale
from dagnorm.estimators.groups import KnownGroups
from dagnorm.estimators.holdout import held_rows
from dagnorm.estimators.inputs import Table
from dagnorm.estimators.model import ErrorScale, Fitted, Model
from dagnorm.estimators.scope import Scope, is_time, rising_columns
from dagnorm.estimators.settings import Settings
from dagnorm.features.columns import Exposure
from dagnorm.features.encoding import ColumnValues, Encoding, check_size, declared_columns
from dagnorm.progress import progress
from dagnorm.tables.frames import has_names
from dagnorm.tasks import Task
from dagnorm.trainer.context import Trainer
from dagnorm.trainer.effects import effects, sample_rows
from dagnorm.trainer.minimise import zero_until
from dagnorm.trainer.search import train
from dagnorm.trainer.training_set import SEARCH_ROWS, Trained, TrainingSet
from dagnorm.trainer.validation import assign_folds
from dagnorm.trainer.workers import workers
from dagnorm.wording import argument

_MOST_ENCODING_ROWS = 2000
_FEWEST_CALIBRATION_ROWS = 100
_CHECKED_CELLS = 10**7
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


@dataclass(frozen=True, eq=False)
class Run:
    """A model, with the whole table as that model reads it.

    Attributes:
        plain: The encoding before the search refined it.
        held: The rows that did not train the model.
        encoding_rows: The rows that alone decided the encoding, or None if all training rows did.
    """

    model: Model
    trained: Trained
    plain: Encoding
    values: ColumnValues
    y: Floats
    held: Mask
    encoding_rows: NDArray[np.intp] | None
    centre: Floats
    importances: Floats
    error_scale: ErrorScale | None

    def rows(self, which: Any) -> ColumnValues:
        return [cells[which] for cells in self.values]


def fit_table(
    table: Table,
    task: Task,
    settings: Settings,
    *,
    exposure: Any = None,
    barron_norm: float | None = None,
    doubt: str | None = None,
) -> tuple[Fitted, Run]:
    """Return the fit, and the run that was scored. ``doubt`` is a reason to certify nothing.

    Rows in an order are scored on the latest of them, and the fit then learns from all.
    """
    seed, groups, ordered = _seed(settings.random_state), table.groups, table.order is not None
    split_seed = int(settings.random_state) if isinstance(settings.random_state, Integral) else seed
    codes = None if groups is None else groups.codes
    held = held_rows(len(table.frame), settings.holdout, split_seed, codes, table.order)
    final = run = _train(table, held, task, settings, exposure, seed)

    outer_estimator = doubt is not None  # It has seen the held rows too.
    # Of grouped rows only one from each group counts, since the others are not independent of it.
    counted = np.arange(len(held)) if groups is None else groups.one_row_of_each(seed)
    conditions = [_KINDS, *[_UNWEIGHTED] * bool(np.ptp(table.weights))]
    if ordered or (groups is not None and not held.any()):
        doubt = doubt or (guarantees.IN_ORDER if ordered else _IN_GROUPS)
    if not held.any() and run.encoding_rows is None:
        doubt = doubt or _FITTED_ENCODING
    doubt = doubt or guarantees.copies_doubt(
        run.values if groups is None else run.rows(counted), run.y[counted]
    )
    calibration = None
    if held.any():
        rows = counted[held[counted]]
        predictions = run.model.predict(values := run.rows(rows))
        certificate = guarantees.holdout_certificate(
            run.model,
            values,
            predictions,
            run.y[rows],
            delta=settings.delta,
            doubt=doubt,
            grouped=groups is not None,
            dates_of=run.values,
            conditions=conditions,
        )
        if table.order is not None:
            with holding_notices():  # the first run gave them
                final = _train(table, held & False, task, settings, exposure, seed)
            predictions = _in_columns_of(final.model.task, run.model.task, predictions)
            far = _furthest_ahead(table.order[rows])
            rows, predictions = rows[far], predictions[far]
        if doubt in (None, guarantees.IN_ORDER):
            calibration = guarantees.calibration_on(
                final.model, final.error_scale, final.rows(rows), predictions, final.y[rows]
            )
    else:
        rows = np.arange(len(held))
        rows = rows if run.encoding_rows is None else np.delete(rows, run.encoding_rows)
        if spent := len(held) - len(rows):
            conditions += [f"The encoding was fitted on {spent:,} other rows, chosen at random."]
        certificate = guarantees.training_certificate(
            run.model,
            run.trained,
            run.rows(rows) if spent else run.values,
            run.y[rows],
            settings,
            doubt=doubt,
            conditions=conditions,
            barron_norm=barron_norm,
            unweighted=not np.ptp(table.weights),
        )

    scope = Scope.fit(final.model.encoding, final.values, final.importances)
    if table.order is not None and held.any():
        scope = scope.with_horizon(final.model.encoding, final.values, table.order, held)
    fitted = Fitted(
        model=final.model,
        schema=table.schema,
        path=final.trained.path,
        certificate=certificate,
        seen=KnownRows.fit(final.values, final.y, None if outer_estimator else final.held),
        base=float(settings.base),
        target=table.target,
        named=has_names(table.frame),
        centre=final.centre,
        importances=final.importances,
        scope=scope,
        error_scale=final.error_scale,
        calibration=calibration,
        groups=None if groups is None else KnownGroups.of(groups, ~held),
        ordered=ordered,
    )
    return fitted, run


def _train(
    table: Table, held: Mask, task: Task, settings: Settings, exposure_name: Any, seed: int
) -> Run:
    """Fit the task, the encoding and the network to the rows that are not ``held``."""
    frame, seeds = table.frame, np.random.default_rng(seed)
    rows = seeds.permutation(np.flatnonzero(~held & (table.weights > 0)))
    declared = declared_columns(frame, settings.x_range, settings.categories)
    exposure = np.ones(len(frame))
    if exposure_name is not None:
        column = _exposure_column(table, exposure_name)
        declared[column.name] = column
        exposure = column.read(frame.iloc[:, [*map(str, frame.columns)].index(column.name)])
        column = replace(column, low=float(exposure.min()), high=float(exposure.max()))

    encoding_rows = None
    if all_declared := len(declared) == frame.shape[1] and task.is_declared:
        encoding_rows = rows[:0]
    elif settings.select == "certificate":
        encoding_rows = _encoding_rows(np.flatnonzero(~held), seeds)
    deciding = rows if all_declared or encoding_rows is None else encoding_rows
    deciding = deciding[table.weights[deciding] > 0]
    if not len(deciding):
        raise DagnormError("Every training row has weight zero. Give more rows a weight.")
    labelled = rows if task.is_declared else deciding
    task = task.fit(table.labels[labelled], table.weights[labelled], exposure[labelled])
    check_size(len(rows), task.outputs)
    y, encoding = task.encode(table.labels), Encoding.fit(frame, declared, deciding)
    if settings.select == "certificate" and not all_declared:
        targets = task.targets(y[deciding], exposure[deciding])
        encoding = with_ranked_levels(encoding, declared, frame.iloc[deciding], targets)
    values = encoding.read(frame)

    data = TrainingSet(
        [cells[rows] for cells in values],
        task.targets(y[rows], exposure[rows]),
        task.row_weights(y[rows], table.weights[rows], exposure[rows]),
        _folds(table, rows, settings),
        task,
        settings,
    )
    data.spec(encoding)  # refuses a network that is too large, before a smaller one trains
    with workers(settings.n_jobs) as run_all, progress("Fitting", 1) as advance:
        trainer = Trainer(data.steps, seeds, run_all, advance)
        if settings.select == "certificate":
            certified_rows = int((~held).sum()) - len(encoding_rows)  # type: ignore[arg-type]
            trained = fit_compressed(data, trainer, encoding, certified_rows, settings.delta)
        else:
            trained = train(data, trainer, encoding, refine=not all_declared)
        if not trained.network.input_masses(1).any():
            _note_constant(data, encoding, settings.select)
        model = Model(trained.encoding, task, trained.network, trained.code)
        task = task.balanced(lambda: model.predict(data.values), y[rows], table.weights[rows])
        model = replace(model, task=task)
        x = model.encoding.lookup(data.values, sample_rows(len(data), model.encoding)).dense()
        importances = effects(model.encoding, model.network, x)
        importances /= importances.sum() or 1
        times = None
        if table.order is not None:
            times = rising_columns(encoding, values, table.order)
            times += [j for j, column in enumerate(encoding.columns) if is_time(column)]
        scale = fit_error_scale(data, trainer, model, y[rows], trained.left_out, importances, times)
    facts = encoding_rows, x.mean(axis=0), importances, scale
    return Run(model, trained, encoding, values, y, held, *facts)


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


def _exposure_column(table: Table, name: Any) -> Exposure:
    names = [str(label) for label in table.frame.columns]
    if not isinstance(name, str | Integral) or str(name) not in names:
        named = repr(name) if isinstance(name, str | Integral) else f"a {type(name).__name__}"
        hint = suggestion(str(name), names) or " Give a column's name, or its position in an array."
        raise DagnormError(f"{argument('exposure')} is {named}, which is not a column.{hint}")
    return Exposure(str(name))


def _encoding_rows(rows: NDArray[np.intp], seeds: np.random.Generator) -> NDArray[np.intp]:
    """Draw the rows that are spent on the encoding, and that the bounds therefore leave out."""
    if len(rows) < 10:
        raise DagnormError(
            f'select="certificate" fits the encoding on a fifth of the rows, and needs 10 rows '
            f"where it has n_samples={len(rows)}. Add rows, or declare x_range and y_range."
        )
    return seeds.permutation(rows)[: min(_MOST_ENCODING_ROWS, len(rows) // 5)]


def _folds(table: Table, rows: NDArray[np.intp], settings: Settings) -> NDArray[np.intp]:
    if table.groups is not None:
        folds = assign_folds(len(rows), settings.folds, table.groups.codes[rows])
        if folds[:SEARCH_ROWS].any():
            return folds
        if settings.lam == "auto":
            raise DagnormError(
                f"Validation needs two groups among the training rows, and {argument('groups')} "
                "gives one. Add groups, or leave it out."
            )
    return assign_folds(len(rows), settings.folds)


def _furthest_ahead(order: NDArray[np.intp]) -> Mask:
    """Mark the later half of the held rows, if that leaves enough to calibrate on.

    Errors grow with the distance ahead, and an interval must hold up to the end of its horizon.
    """
    return order >= (np.median(order) if len(order) >= 2 * _FEWEST_CALIBRATION_ROWS else 0)


def _in_columns_of(later: Task, earlier: Task, predictions: Floats) -> Floats:
    """Give probability 0 to the classes that only the later fit knows."""
    if later.class_texts == earlier.class_texts:
        return predictions
    return predictions @ np.equal.outer(earlier.class_texts, later.class_texts)


def _note_constant(data: TrainingSet, encoding: Encoding, select: str) -> None:
    """Say why a fit is a constant, unless no column is correlated with the labels beyond chance."""
    problem, lam = data.problem(encoding, SEARCH_ROWS), data.fixed_lambda(encoding)
    auto = argument("lam", "auto")
    if lam is not None and problem.n <= (until := zero_until(problem, lam)) < math.inf:
        notify(
            f"At lam = {lam:.4g} and {problem.n:,} rows the zero network minimises the objective, "
            f"so the model predicts {data.task.at_zero}. That lasts up to at least "
            f"{until:,.0f} rows. Use {auto}."
        )
        return
    rows = slice(max(_CHECKED_CELLS // encoding.size, 1000))
    x, weights = problem.x[rows].dense(), problem.weights[rows]
    targets = -problem.residuals(rows=rows) * weights[:, None]
    x = x - weights @ x / (weights.sum() or 1)
    scores = np.abs(x.T @ targets) / (np.sqrt((x**2).T @ targets**2) + 1e-12)
    if scores.max() > math.sqrt(2 * math.log(2 * scores.size)) + 2:
        column = encoding.names[encoding.owners[scores.max(axis=1).argmax()]]
        if select == "certificate":
            remedy = f"No network earns its bits on so few rows: use {argument('holdout', 0.2)}"
        else:
            remedy = "Use more steps" if lam is None else f"Use {auto}, or a smaller λ or depth"
        notify(
            f"The fit collapsed to a constant, although a linear model of {column!r} does "
            f"better. {remedy}."
        )
