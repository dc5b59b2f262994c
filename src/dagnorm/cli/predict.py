"""``dagnorm predict``: a saved model's prediction for each row of a table."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import dagnorm as dn
from dagnorm._common.errors import DagnormError
from dagnorm.cli.output import JsonFlag, check_output, print_json
from dagnorm.cli.table_options import (
    SavedArgument,
    TableArgument,
    read_rows,
    with_reading_flags,
)
from dagnorm.io.tables.options import Options

if TYPE_CHECKING:
    import pandas as pd

    from dagnorm.tabular.estimators.prediction import Answer
    from dagnorm.tabular.losses import Task

CoverageOption = Annotated[
    float | None,
    typer.Option(
        metavar="SHARE",
        help="Add intervals, or sets of classes, that hold this share of the true labels.",
    ),
]
ExplainFlag = Annotated[
    bool, typer.Option("--explain", help="Add each column's part of the prediction.")
]
LabelOption = Annotated[
    str | None,
    typer.Option(
        metavar="CLASS",
        help="The class to explain. Default: the rarer of two, or else each row's predicted class.",
    ),
]


@with_reading_flags
def predict(
    model: SavedArgument,
    table: TableArgument,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FILE", help="A .csv, .tsv or .parquet file to write."
        ),
    ] = None,
    coverage: CoverageOption = None,
    explain: ExplainFlag = False,
    label: LabelOption = None,
    keep: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="Copy it to the output, as text. Repeat for several."),
    ] = None,
    *,
    reading: Options,
    as_json: JsonFlag = False,
) -> None:
    """Write a prediction for each row of a table, as CSV. Columns are matched by name."""
    from dagnorm.io.writing import write_csv, write_table

    check_output(output, "table")
    estimator = dn.load(model)
    task = estimator._model.task
    classes, label = task.class_texts, explained_class(estimator, label, explain)
    rows, grid = read_rows(estimator, table, reading)
    kept = {name: grid.cells(grid.find(name)).texts(verbatim=True) for name in keep or ()}
    found = estimator._answer(rows, coverage=coverage, explain=explain, label=label)
    results = _results(task, found)
    if output is not None:
        write_table(_as_table(estimator, classes, kept, results), output)
    elif not as_json:
        write_csv(_as_table(estimator, classes, kept, results), sys.stdout)
    if as_json:
        lists = {key: _json_lists(result) for key, result in results.items()}
        if explain:
            parts = _json_lists(found.explanation.T)
            lists["explanations"] = dict(zip(estimator._explanation_columns, parts, strict=True))
        named = {"classes": classes, "kept": kept, "explained_class": label}
        lines = {"target": estimator.target_name_, "lines": rows.index.tolist()}
        print_json(lines | lists | {key: value for key, value in named.items() if value})


def explained_class(estimator: Any, label: str | None, explain: bool) -> str | None:
    """Explain the rarer of two classes on every row, so that signs do not flip between rows."""
    if label is not None and not explain:
        raise DagnormError("--label names the class to explain. Add --explain, or drop it.")
    task = estimator._model.task
    if explain and label is None and len(task.class_texts) == 2:
        return str(task.class_texts[task.rarer])
    return label


def _results(task: Task, found: Answer) -> dict[str, Any]:
    """Return each result under its key in the JSON."""
    answers = task.answers(found.predictions)
    # JSON cannot hold classes that are dates.
    results = {"predictions": answers.astype(str) if answers.dtype.kind in "mM" else answers}
    if task.class_texts:
        results["probabilities"] = found.predictions
    if found.covered is not None:
        results["sets" if task.class_texts else "intervals"] = found.covered
    if found.explanation is not None:
        results["explanations"] = found.explanation
    return results


def _json_lists(result: Any) -> Any:
    """JSON has no infinity, so the missing end of an unbounded interval is null."""
    import numpy as np

    cells = result.astype(object)
    cells[np.isinf(result) if result.dtype == float else []] = None
    return cells.tolist()


def _as_table(
    estimator: Any, classes: list[str], kept: dict[str, list[str]], results: dict[str, Any]
) -> pd.DataFrame:
    import pandas as pd

    target = estimator.target_name_
    names = {
        "predictions": ["prediction" if target is None else f"predicted_{target}"],
        "probabilities": [f"probability_{label}" for label in classes],
        "intervals": ["lower", "upper"],
        "sets": [f"in_set_{label}" for label in classes],
        "explanations": ["baseline", *(f"effect_{name}" for name in estimator.column_kinds_)],
    }
    parts = [
        pd.DataFrame(found).set_axis(names[key], axis=1).reset_index(drop=True)
        for key, found in results.items()
    ]
    for name in kept.keys() & {name for part in parts for name in part}:
        raise DagnormError(
            f"The output has a column {name!r} of its own. Rename the one to --keep."
        )
    return pd.concat([pd.DataFrame(kept, index=parts[0].index), *parts], axis=1)
