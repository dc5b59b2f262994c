"""From a typed table to a `TrainingSet`: fitting the target and the encoding, and making folds."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from dagnorm._common.arrays import Mask
from dagnorm._common.errors import DagnormError, holding_notices
from dagnorm._common.wording import argument
from dagnorm.tabular.compression import with_ranked_levels
from dagnorm.tabular.estimators.inputs import TrainingTable
from dagnorm.tabular.estimators.settings import Settings
from dagnorm.tabular.features.columns import Categorical, Ordinal
from dagnorm.tabular.features.encoding import Encoding, check_size, declared_columns
from dagnorm.tabular.targets import Target
from dagnorm.tabular.training.deadline import NEVER, Deadline
from dagnorm.tabular.training.levels import drop_rare_levels
from dagnorm.tabular.training.monotone import ordered_encoding, read_constraints
from dagnorm.tabular.training.training_set import SEARCH_ROWS, TrainingSet
from dagnorm.tabular.training.validation import assign_folds

_MOST_ENCODING_ROWS = 2000
_FEWEST_ROWS_TO_SPLIT = 10  # so that a fifth of them can span a range
_LEVEL_TEST_FOLDS = 10  # the test compares rows of different folds, so few folds would weaken it


def prepare_training_set(
    table: TrainingTable,
    held: Mask,
    target: Target,
    settings: Settings,
    seed: int,
    deadline: Deadline = NEVER,
) -> TrainingSet:
    """Prepare to train on the rows that are not ``held``. No held row affects the result."""
    frame, exposure = table.frame, table.exposure
    seeds = np.random.default_rng(seed)
    rows = seeds.permutation(np.flatnonzero(~held & (table.weights > 0)))
    declared = declared_columns(frame, settings.x_range, settings.categories)
    if table.exposure_column is not None:
        declared[table.exposure_column.name] = table.exposure_column
    all_declared = len(declared) == frame.shape[1] and target.is_declared

    # A bound on the training rows must leave out the rows that decide the encoding. So if that
    # bound is the aim, only a few rows decide it.
    deciding, encoding_rows = rows, None
    if all_declared:
        encoding_rows = rows[:0]
    elif settings.select == "certificate":
        encoding_rows = _draw_encoding_rows(np.flatnonzero(~held), seeds)
        deciding = encoding_rows[table.weights[encoding_rows] > 0]
    if not len(deciding):
        raise DagnormError("Every training row has weight zero. Give more rows a weight.")

    label_rows = rows if target.is_declared else deciding
    target = target.fit(table.labels[label_rows], table.weights[label_rows], exposure[label_rows])
    check_size(len(rows), target.outputs)
    y = target.encode(table.labels)

    encoding = Encoding.fit(frame, declared, deciding)
    directions = _read_directions(settings, encoding)
    encoding = _with_ordinals(encoding, table, directions)
    encoding = ordered_encoding(encoding, directions, target.outputs)

    def training_set(encoding: Encoding, rows: NDArray[np.intp], folds: int) -> TrainingSet:
        return TrainingSet(
            base_encoding=encoding,
            values=encoding.read(frame),
            y=y,
            held=held,
            rows=rows,
            weights=target.row_weights(y[rows], table.weights[rows], exposure[rows]),
            folds=_folds(table, rows, folds, settings),
            encoding_rows=encoding_rows,
            target=target,
            settings=settings,
            directions=directions,
            seeds=seeds,
            deadline=deadline,
        )

    undeclared_categories = [
        j
        for j, column in enumerate(encoding.columns)
        if type(column) is Categorical and column.name not in declared
    ]
    if undeclared_categories:
        with holding_notices():  # the final encoding gives them below
            trial = training_set(encoding, deciding, _LEVEL_TEST_FOLDS)
        # The test has its own generator, so that the fit's seeds do not depend on how it goes.
        trial = replace(trial, seeds=np.random.default_rng(seed))
        with trial.fit_context("Testing rare levels") as context:
            encoding = drop_rare_levels(trial, context, undeclared_categories)
    if settings.select == "certificate" and not all_declared:
        targets = target.loss_targets(y[deciding], exposure[deciding])
        encoding = with_ranked_levels(encoding, declared, frame.iloc[deciding], targets)
    return training_set(encoding, rows, settings.folds)


def _read_directions(settings: Settings, encoding: Encoding) -> list[int]:
    directions = read_constraints(settings.monotonic_cst, encoding.names)
    if any(directions) and settings.select == "certificate":
        raise DagnormError(
            f"{argument('select', 'certificate')} cannot keep {argument('monotonic_cst')}. For a "
            f"monotone model with a guarantee, use {argument('holdout', 0.2)}."
        )
    return directions


def _with_ordinals(encoding: Encoding, table: TrainingTable, directions: list[int]) -> Encoding:
    """Keep the order of each ordered category that has a monotonic constraint."""
    columns = list(encoding.columns)
    for j, column in enumerate(columns):
        if directions[j] and isinstance(column, Categorical) and column.name in table.rankings:
            known = column.levels + column.pooled
            levels: list[str | None] = [level for level in table.rankings[column.name] if level]
            if None in known:
                levels.append(None)
            columns[j] = Ordinal(column.name, tuple(levels))
    return Encoding(tuple(columns))


def _draw_encoding_rows(rows: NDArray[np.intp], seeds: np.random.Generator) -> NDArray[np.intp]:
    """Draw the rows that are spent on the encoding, and that the bounds therefore leave out."""
    if len(rows) < _FEWEST_ROWS_TO_SPLIT:
        raise DagnormError(
            f'select="certificate" fits the encoding on a fifth of the rows, and needs 10 rows '
            f"where it has n_samples={len(rows)}. Add rows, or declare x_range and y_range."
        )
    return seeds.permutation(rows)[: min(_MOST_ENCODING_ROWS, len(rows) // 5)]


def _folds(
    table: TrainingTable, rows: NDArray[np.intp], count: int, settings: Settings
) -> NDArray[np.intp]:
    if table.groups is not None:
        folds = assign_folds(len(rows), count, table.groups.codes[rows])
        if folds[:SEARCH_ROWS].any():
            return folds
        if settings.lam == "auto":
            raise DagnormError(
                f"Validation needs two groups among the training rows, and {argument('groups')} "
                "gives one. Add groups, or leave it out."
            )
    return assign_folds(len(rows), count)
