"""Fitting the task, the encoding and the network to some rows of a table."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dagnorm._common.arrays import Floats, Mask
from dagnorm._common.errors import DagnormError, holding_notices, notify
from dagnorm._common.progress import progress
from dagnorm._common.wording import argument
from dagnorm.tabular.compression import fit_compressed, with_ranked_levels
from dagnorm.tabular.estimators.error_scale import fit_error_scale
from dagnorm.tabular.estimators.inputs import Table
from dagnorm.tabular.estimators.model import ErrorScale, Model
from dagnorm.tabular.estimators.scope import is_time, rising_columns
from dagnorm.tabular.estimators.settings import Settings
from dagnorm.tabular.features.columns import Categorical, Ordinal
from dagnorm.tabular.features.encoding import ColumnValues, Encoding, check_size, declared_columns
from dagnorm.tabular.losses import Task
from dagnorm.tabular.training.context import Trainer
from dagnorm.tabular.training.effects import effects, sample_rows
from dagnorm.tabular.training.levels import without_idle_levels
from dagnorm.tabular.training.minimise import zero_until
from dagnorm.tabular.training.monotone import ordered_encoding, read_constraints
from dagnorm.tabular.training.search import train
from dagnorm.tabular.training.training_set import SEARCH_ROWS, Trained, TrainingSet
from dagnorm.tabular.training.validation import assign_folds
from dagnorm.tabular.training.workers import workers

_MOST_ENCODING_ROWS = 2000
_CHECKED_CELLS = 10**7


@dataclass(frozen=True, eq=False)
class Training:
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


def train_on(table: Table, held: Mask, task: Task, settings: Settings, seed: int) -> Training:
    """Train on the rows that are not ``held``."""
    frame, exposure, seeds = table.frame, table.exposure, np.random.default_rng(seed)
    rows = seeds.permutation(np.flatnonzero(~held & (table.weights > 0)))
    declared = declared_columns(frame, settings.x_range, settings.categories)
    if table.exposure_column is not None:
        declared[table.exposure_column.name] = table.exposure_column

    # A bound on the training rows must leave out the rows that decided the encoding.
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
    directions = read_constraints(settings.monotonic_cst, encoding.names)
    if any(directions) and settings.select == "certificate":
        raise DagnormError(
            f"{argument('select', 'certificate')} cannot keep {argument('monotonic_cst')}. For a "
            f"monotone model with a guarantee, use {argument('holdout', 0.2)}."
        )
    encoding = ordered_encoding(
        _with_ordinals(encoding, table, directions), directions, task.outputs
    )

    def training_set(values: ColumnValues, rows: NDArray[np.intp]) -> TrainingSet:
        return TrainingSet(
            [cells[rows] for cells in values],
            task.targets(y[rows], exposure[rows]),
            task.row_weights(y[rows], table.weights[rows], exposure[rows]),
            _folds(table, rows, settings),
            task,
            settings,
            directions,
        )

    undeclared = [
        j
        for j, column in enumerate(encoding.columns)
        if type(column) is Categorical and column.name not in declared
    ]
    if undeclared:
        with holding_notices():  # the final encoding gives them below
            data = training_set(encoding.read(frame), deciding)
        with workers(settings.n_jobs) as run_all, progress("Testing rare levels", 1) as advance:
            trainer = Trainer(data.steps, np.random.default_rng(seed), run_all, advance)
            encoding = without_idle_levels(data, trainer, encoding, undeclared, len(frame))
    if settings.select == "certificate" and not all_declared:
        targets = task.targets(y[deciding], exposure[deciding])
        encoding = with_ranked_levels(encoding, declared, frame.iloc[deciding], targets)
    values = encoding.read(frame)
    data = training_set(values, rows)
    data.spec(encoding)  # refuses a network that is too large, before a smaller one trains
    with workers(settings.n_jobs) as run_all, progress("Fitting", 1) as advance:
        trainer = Trainer(data.steps, seeds, run_all, advance)
        if settings.select == "certificate":
            left_out = 0 if encoding_rows is None else len(encoding_rows)
            certified_rows = int((~held).sum()) - left_out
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
    return Training(model, trained, encoding, values, y, held, *facts)


def _with_ordinals(encoding: Encoding, table: Table, directions: list[int]) -> Encoding:
    """Keep the order of each ordered category that has a monotonic constraint."""
    columns = list(encoding.columns)
    for j, column in enumerate(columns):
        if directions[j] and isinstance(column, Categorical) and column.name in table.rankings:
            known = column.levels + column.pooled
            levels = tuple(level for level in table.rankings[column.name] if level)
            if None in known:
                levels += (None,)
            columns[j] = Ordinal(column.name, levels)
    return Encoding(tuple(columns))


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
