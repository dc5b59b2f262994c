"""Certifying a table that holds any model's predictions, for ``dagnorm certify --predictions``."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dagnorm._common.arrays import Floats
from dagnorm._common.errors import DagnormError, notify
from dagnorm._common.wording import quote_list, quote_text
from dagnorm.certificates.batches import as_comparable
from dagnorm.certificates.certificate import Certificate
from dagnorm.certificates.copy_detector import find_copies
from dagnorm.certificates.eligibility import RowFacts, one_row_of_each
from dagnorm.certificates.reading import collect_predictions
from dagnorm.certificates.records import Total
from dagnorm.certificates.segments import Rows, Segments, check_not_labels
from dagnorm.certificates.setting import NO_RANGE
from dagnorm.certificates.statements import conclude, rare_class_key
from dagnorm.certificates.statistics import Statistics
from dagnorm.certificates.totals import amount_totals, class_total, margin_deltas
from dagnorm.io.disk import PathLike
from dagnorm.io.tables.grid import Grid
from dagnorm.io.tables.options import Options
from dagnorm.io.tables.reading import label_field, open_table, read_predictions

_MOST_NUMBERED_CLASSES = 20


class PredictionOptions(NamedTuple):
    """The options that say how to read the predictions."""

    task: str | None = None
    y_range: tuple[float, float] | None = None
    positive: str | None = None
    threshold: float | None = None


def certify_scored_table(
    path: PathLike,
    predictions: str,
    target: str,
    group: str | None,
    by: str | None,
    options: PredictionOptions,
    delta: float,
    reading: Options,
) -> Certificate:
    """Certify the column of ``predictions`` against that of the ``target``, as a hold-out."""
    are_scores = options.positive is not None or options.threshold is not None
    if are_scores and options.task == "regression":
        raise DagnormError("Regression takes no --positive or --threshold. Leave them out.")
    labels = label_field(target, options.task or ("classification" if are_scores else None))
    grid = open_table(path, [target, predictions, *filter(None, [group, by])], reading)
    predicted, y = read_predictions(grid, predictions, target, labels, scores=are_scores)
    if (missing := predicted.isna()).any():
        raise DagnormError(
            f"Line {missing.idxmax()} has a label and no prediction. Leaving out the rows that a "
            "model could not answer would flatter it, so fill them in."
        )
    arguments, conditions = _collect_arguments(predicted, y, options)
    grid, kept = grid.on_lines(y.index), np.arange(len(y))
    if group:
        kept = one_row_of_each(pd.factorize(grid.series(group))[0])
        conditions.append("The groups are independent, and one row was drawn from each.")
    inputs = _distinguishing_columns(grid, grid.find(target))
    scope = "from new groups" if group else None

    def certify_rows(statistics: Statistics, rows: Rows, share: float, miss: float) -> Certificate:
        certificate = conclude(statistics, delta=share, conditions=conditions, scope=scope)
        totals = _totals(_take(arguments, rows), None if certificate.doubt else miss)
        return replace(certificate, totals=totals)

    statistics = _collect(arguments, inputs, kept)
    if statistics.facts.copies:
        notify(statistics.facts.copies)
    if by is None:
        return certify_rows(statistics, kept, delta, delta)

    labelled = grid.series(by)
    check_not_labels(str(labelled.name), grid.names[grid.find(target)])
    segments = Segments.read(labelled, None, len(y)).take(kept)
    whole_miss, part_miss = margin_deltas(delta, len(segments.levels))
    setting, parts = replace(statistics.setting, positive=rare_class_key(statistics)), []
    for _, rows in segments.split():
        own = _collect(arguments, inputs, kept[rows])
        own = replace(own, setting=setting, facts=own.facts | statistics.facts)
        parts.append(certify_rows(own, kept[rows], segments.share_of(delta), part_miss))
    return segments.attach(certify_rows(statistics, kept, delta, whole_miss), parts)


def _take(arguments: dict[str, Any], rows: Rows) -> dict[str, Any]:
    by_row = arguments.keys() & {"predictions", "y", "scores"}
    return arguments | {name: arguments[name][rows] for name in by_row}


def _collect(arguments: dict[str, Any], inputs: list[Floats], rows: Rows) -> Statistics:
    """Return the statistics of some rows, with any copies among them."""
    arguments, copies = _take(arguments, rows), ""
    # Pairs of classes alone cannot tell copies from different rows.
    if len(inputs) > 1 or arguments["task"] == "regression" or "scores" in arguments:
        labels = as_comparable(arguments["y"], len(rows))[:, 0]
        copies = find_copies([cells[rows] for cells in inputs], labels)
    return collect_predictions(**arguments, facts=RowFacts(copies=copies))


def _totals(arguments: dict[str, Any], delta: float | None) -> tuple[Total, ...]:
    """Return the total of amounts, or that of the class whose probabilities the scores may be."""
    y = arguments["y"]
    if arguments["task"] == "regression":
        return amount_totals(y.astype(float), arguments["predictions"].astype(float), delta)
    scores = arguments.get("scores")
    if scores is None or not 0 <= scores.min() <= scores.max() <= 1:
        return ()
    return (class_total(arguments["classes"][1], y, scores, delta),)


def _collect_arguments(
    predicted: pd.Series, y: pd.Series, options: PredictionOptions
) -> tuple[dict[str, Any], list[str]]:
    """Return the arguments of `collect_predictions`, and the conditions that go with them."""
    if y.dtype == "category":
        arguments = {"task": "classification", "y_range": options.y_range}
        if predicted.dtype == "category":
            return arguments | {"predictions": predicted.to_numpy(), "y": y.to_numpy()}, []
        two_classes, condition = _read_scores(predicted, y, options)
        return arguments | two_classes, [condition]
    whole = (y % 1 == 0).all() and (predicted % 1 == 0).all()
    few = y.isin([0, 1]).all() or (whole and y.nunique() <= _MOST_NUMBERED_CLASSES)
    if few and options.task is None:
        raise DagnormError(
            "The labels are a few whole numbers, which may be classes or amounts. Pass --task "
            "classification or --task regression."
        )
    values = {"predictions": predicted.to_numpy(), "y": y.to_numpy()}
    return {"task": "regression", "y_range": options.y_range or NO_RANGE, **values}, []


def _read_scores(
    scores: pd.Series, y: pd.Series, options: PredictionOptions
) -> tuple[dict[str, Any], str]:
    names = _rising_order([*map(str, y.unique())], options.positive)
    threshold = options.threshold
    if threshold is None:
        threshold = 0.5 if scores.between(0, 1).all() else 0.0
    if not math.isfinite(threshold):
        raise DagnormError(f"--threshold must be a finite number, not {threshold}.")
    values = scores.to_numpy()
    arguments = {"predictions": values > threshold, "y": (y.astype(str) == names[1]).to_numpy()}
    condition = f"A score above {threshold:.12g} predicts {quote_text(names[1])}."
    return arguments | {"scores": values, "classes": names}, condition


def _rising_order(names: list[str], positive: str | None) -> list[str]:
    """Return the two classes, ending with the one that the scores rise with."""
    if len(names) != 2:
        raise DagnormError(
            f"Scores are for two classes, and the labels are {quote_list(names)}. Give rows of two "
            "classes, or give the predicted class itself."
        )
    if positive is not None:
        matches = [positive == name for name in names]
        matches = matches if any(matches) else [positive.lower() == it.lower() for it in names]
        if not any(matches):
            raise DagnormError(
                f"--positive {quote_text(positive)} is no label. Name one of {quote_list(names)}."
            )
        return names[::-1] if matches[0] else names
    if sorted(map(str.lower, names)) in (["no", "yes"], ["false", "true"]):
        return sorted(names, key=str.lower)
    try:
        return sorted(names, key=float)
    except ValueError:
        raise DagnormError(
            f"Pass --positive, with the one of {quote_list(names)} that the scores rise with."
        ) from None


def _distinguishing_columns(grid: Grid, target: int) -> list[Floats]:
    """Return every column that tells rows apart. Row numbers do not, as copies get new ones."""
    rows, columns = len(grid.lines), []
    for j, cells in enumerate(grid.columns):
        values = as_comparable(cells.to_numpy(zero_copy_only=False), rows)[:, 0].astype(float)
        numbered = rows > 2 and (np.diff(np.sort(values)) == 1).all()
        if j != target and not numbered and np.ptp(values.view(np.uint64)):
            columns.append(values)
    return columns or [np.zeros(rows)]
