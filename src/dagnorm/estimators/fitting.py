"""One whole fit: set rows aside, encode the table, train, and certify."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from dagnorm import bounds
from dagnorm.arrays import Floats
from dagnorm.certificates import conclude
from dagnorm.errors import DagnormError, notify
from dagnorm.estimators.compression import fit_compressed, with_ranked_levels
from dagnorm.estimators.context import SEARCH_ROWS, FitContext
from dagnorm.estimators.error_scale import fit_error_scale
from dagnorm.estimators.explanation import effects, sample_rows
from dagnorm.estimators.guarantees import on_holdout, theorem_3, training_statistics
from dagnorm.estimators.holdout import BY_GROUP, BY_ORDER, find_copies, held_rows
from dagnorm.estimators.labels import ClassLabels, Labels
from dagnorm.estimators.model import Fitted, Model, Outcome
from dagnorm.estimators.search import fit_at, fit_validated
from dagnorm.estimators.seen import Seen
from dagnorm.estimators.settings import Settings
from dagnorm.features.encoding import ColumnValues, Encoding, check_size, declared_columns
from dagnorm.progress import progress
from dagnorm.tables.frames import has_names, judge
from dagnorm.trainer.context import Trainer
from dagnorm.trainer.minimise import zero_until
from dagnorm.trainer.validation import assign_folds
from dagnorm.trainer.workers import workers
from dagnorm.wording import argument

_MOST_ENCODING_ROWS = 2000
_FITTED_ENCODING = (
    "The encoding was fitted on these rows. For a guarantee, certify on new rows, or fit with "
    'a holdout or select="certificate", or declare all ranges and categories.'
)
_CHECKED_CELLS = 10**7
_ZERO = {"regression": "the middle of the labels' range", "classification": "equal probabilities"}
_DEPENDENT = "Rows in groups or in an order are not independent draws."
_UNWEIGHTED = "The certificate counts every row once, whatever its weight in training."

LabelReader = Callable[[NDArray[np.intp], NDArray[np.intp]], tuple[Labels, Floats]]
"""Reads all labels, given the rows that train and those that an encoding may look at."""


@dataclass(frozen=True, eq=False)
class FitInput:
    """What ``fit`` was given, but for the labels."""

    frame: pd.DataFrame
    weights: Floats
    groups: Any
    order: Any
    target: str | None
    has_classes: bool


def fit_table(
    table: FitInput, read_labels: LabelReader, settings: Settings, seed: int, split_seed: int
) -> tuple[Fitted, NDArray[np.bool_]]:
    """Return the fit, and which rows were held out."""
    frame, seeds = table.frame, np.random.default_rng(seed)
    check_size(*frame.shape)
    held = held_rows(
        len(frame), settings.holdout, split_seed, groups=table.groups, order=table.order
    )
    rows = seeds.permutation(np.flatnonzero(~held & (table.weights > 0)))
    if not len(rows):
        raise DagnormError("Every training row has weight zero. Give more rows a weight.")
    declared = declared_columns(frame, settings.x_range, settings.categories)
    complete = len(declared) == frame.shape[1] and (
        table.has_classes or settings.y_range is not None
    )
    spent = 0 if complete else _encoding_rows(len(rows), settings)
    labels, y = read_labels(rows, rows[: spent or None])
    encoding = Encoding.fit(frame, declared, rows[: spent or None])
    if spent:
        first = rows[:spent]
        encoding = with_ranked_levels(
            encoding, declared, frame.iloc[first], labels.targets(y[first])
        )
    check_size(len(rows), labels.outputs)
    judge(frame)
    values, weights = encoding.read(frame), table.weights[rows]
    if isinstance(labels, ClassLabels):
        weights = labels.weights(y[rows], settings.class_weight, weights)

    with workers(settings.n_jobs) as run_all, progress("Fitting", 1) as advance:
        trainer = Trainer(settings.steps_for(len(rows)), seeds, run_all, advance)
        shuffled, folds = [cells[rows] for cells in values], _folds(table, rows, settings)
        context = FitContext(shuffled, y[rows], weights, folds, labels, settings, trainer)
        outcome = _search(context, encoding, complete, len(rows) - spent)
        centre, importances = _centre_and_importances(context, outcome.model)
        scale = None if table.has_classes else fit_error_scale(context, outcome, importances)
        del context, shuffled

    model, conditions = outcome.model, [_UNWEIGHTED] * bool(np.ptp(weights))
    doubt = _doubt(table, values, y, held) if held.any() or complete or spent else _FITTED_ENCODING
    calibration = None
    if held.any():
        aside = [cells[held] for cells in values]
        certificate, calibration = on_holdout(
            model, scale, aside, y[held], settings.delta, doubt, conditions
        )
    else:
        counted = np.sort(rows[spent:])  # in the order given, which shows data that starts over
        statistics = training_statistics(
            model, [cells[counted] for cells in values], y[counted], settings
        )
        conditions += [
            f"The encoding was fitted on {spent:,} other rows, chosen at random."
        ] * bool(spent)
        certificate = conclude(
            statistics,
            delta=settings.delta,
            bits=None if model.code is None else len(model.code),
            a_priori=theorem_3(outcome, statistics, settings, complete and not np.ptp(weights)),
            indicative=doubt,
            conditions=conditions,
        )
    seen = Seen.fit(values, y, held if held.any() else None)
    facts = float(settings.base), table.target, has_names(frame)
    return Fitted(
        model, outcome.path, certificate, seen, *facts, centre, importances, scale, calibration
    ), held


def _encoding_rows(n: int, settings: Settings) -> int:
    """Count the rows that are spent on the encoding, and that the bounds therefore leave out."""
    if settings.select != "certificate":
        return 0
    if n < 10:
        raise DagnormError(
            f'select="certificate" fits the encoding on a fifth of the rows, and needs 10 rows '
            f"where it has n_samples={n}. Add rows, or declare x_range and y_range."
        )
    return min(_MOST_ENCODING_ROWS, n // 5)


def _folds(table: FitInput, rows: NDArray[np.intp], settings: Settings) -> NDArray[np.intp]:
    if table.groups is None:
        return assign_folds(len(rows), settings.folds)
    if np.shape(table.groups) != (len(table.frame),):
        raise DagnormError(
            f"{argument('groups')} has shape {np.shape(table.groups)}. Give one value for each row."
        )
    groups = pd.factorize(pd.Series(table.groups), use_na_sentinel=False)[0][rows]
    folds = assign_folds(len(rows), settings.folds, groups)
    if folds[:SEARCH_ROWS].any():
        return folds
    if settings.lam == "auto":
        raise DagnormError(
            f"Validation needs two groups among the training rows, and {argument('groups')} gives "
            "one. Add groups, or leave it out."
        )
    return assign_folds(len(rows), settings.folds)


def _search(context: FitContext, encoding: Encoding, complete: bool, counted: int) -> Outcome:
    """Train as the settings ask, and give notice if nothing was learnt."""
    asked, for_certificate = context.settings.lam, context.settings.select == "certificate"
    context.spec(encoding)  # refuses a network that is too large, before a smaller one trains
    if asked == "theory":
        asked = bounds.least_lambda(encoding.size + 1)
    lam = None if asked == "auto" else float(asked)
    if for_certificate:
        outcome = fit_compressed(context, encoding, lam, counted)
    elif lam is not None or len(context.y) == 1:
        outcome = fit_at(context, encoding, lam or 0.0)
    else:
        outcome = fit_validated(context, encoding, refine=not complete)
    if not outcome.model.network.input_masses(1).any():
        _note_constant(context, encoding, lam)
    return outcome


def _note_constant(context: FitContext, encoding: Encoding, lam: float | None) -> None:
    """Say why a fit is a constant, unless no column is correlated with the labels beyond chance."""
    problem, auto = context.problem(encoding, SEARCH_ROWS), argument("lam", "auto")
    if lam is not None and problem.n <= (until := zero_until(problem, lam)) < math.inf:
        notify(
            f"At lam = {lam:.4g} and {problem.n:,} rows the zero network minimises the objective, "
            f"so the model predicts {_ZERO[context.labels.task]}. That lasts up to at least "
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
        if context.settings.select == "certificate":
            remedy = f"No network earns its bits on so few rows: use {argument('holdout', 0.2)}"
        else:
            remedy = "Use more steps" if lam is None else f"Use {auto}, or a smaller λ or depth"
        notify(
            f"The fit collapsed to a constant, although a linear model of {column!r} does "
            f"better. {remedy}."
        )


def _centre_and_importances(context: FitContext, model: Model) -> tuple[Floats, Floats]:
    encoding = model.encoding
    x = encoding.lookup(context.values, sample_rows(len(context.y), encoding)).dense()
    found = effects(encoding, model.network, x)
    return x.mean(axis=0), found / (found.sum() or 1)


def _doubt(table: FitInput, values: ColumnValues, y: Floats, held: NDArray[np.bool_]) -> str | None:
    """Return the reason, if any, why these rows are not independent draws."""
    if table.groups is not None or table.order is not None:
        return (BY_ORDER if table.groups is None else BY_GROUP) if held.any() else _DEPENDENT
    if copies := find_copies(values, y, held if held.any() else None):
        notify(copies.notice)
    return copies.reason if copies else None
