"""``dagnorm predict``: a saved model's prediction for each row of a table."""

from __future__ import annotations

import sys
import warnings
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import dagnorm as dn
from dagnorm.cli.output import JsonFlag, check_output, print_json
from dagnorm.cli.table_options import (
    DayfirstOption,
    DecimalOption,
    EncodingOption,
    HeaderOption,
    SavedArgument,
    SheetOption,
    TableArgument,
    model_columns,
)
from dagnorm.errors import DagnormError, DagnormWarning, notify

if TYPE_CHECKING:
    import pandas as pd


def predict(
    model: SavedArgument,
    table: TableArgument,
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", metavar="FILE", help="A .csv, .tsv or .parquet file to write."
        ),
    ] = None,
    coverage: Annotated[
        float | None,
        typer.Option(
            metavar="SHARE",
            help="Add intervals, or sets of classes, that hold this share of the true labels.",
        ),
    ] = None,
    explain: Annotated[
        bool, typer.Option("--explain", help="Add each column's part of the prediction.")
    ] = False,
    keep: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="Copy it to the output, as text. Repeat for several."),
    ] = None,
    header: HeaderOption = None,
    decimal: DecimalOption = None,
    dayfirst: DayfirstOption = None,
    encoding: EncodingOption = None,
    sheet: SheetOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a prediction for each row of a table, as CSV. Columns are matched by name."""
    from dagnorm.estimators.labels import class_texts
    from dagnorm.files.writing import write_csv, write_table
    from dagnorm.tables.grid import Options
    from dagnorm.tables.reading import as_typed, open_table

    check_output(output, "table")
    estimator = dn.load(model)
    if coverage is not None and estimator._fitted.calibration is None:
        raise DagnormError(
            f"{model} has no calibration rows, which --coverage needs. Fit it again with "
            "dagnorm fit --holdout 0.2, or in Python call calibrate(X, y) and save it."
        )
    columns, classes = model_columns(estimator), class_texts(estimator)
    grid = open_table(table, list(columns), Options(header, decimal, dayfirst, encoding, sheet))
    kept = {name: grid.verbatim(grid.find(name)) for name in keep or ()}
    rows = as_typed(grid, None, columns, {})
    results = _results(estimator, rows, coverage, explain)
    if output is not None:
        write_table(_as_table(estimator, classes, kept, results), output)
    elif not as_json:
        write_csv(_as_table(estimator, classes, kept, results), sys.stdout)
    if as_json:
        lists = {
            key: found.to_dict("list") if key == "explanations" else found.tolist()
            for key, found in results.items()
        }
        named = {"classes": classes, "kept": kept}
        lines = {"target": estimator.target_name_, "lines": rows.index.tolist()}
        print_json(lines | lists | {key: value for key, value in named.items() if value})


def _results(estimator: Any, rows: pd.DataFrame, coverage: float | None, explain: bool) -> Any:
    """Return each result under its key in the JSON."""
    classifies = hasattr(estimator, "classes_")
    calls = {"predictions": estimator.predict}
    if classifies:
        calls["probabilities"] = estimator.predict_proba
    if coverage is not None:
        key, method = ("sets", "predict_set") if classifies else ("intervals", "predict_interval")
        calls[key] = partial(getattr(estimator, method), coverage=coverage)
    if explain:
        calls["explanations"] = estimator.explain
    with warnings.catch_warnings(record=True, action="always", category=DagnormWarning) as notices:
        results = {key: call(rows) for key, call in calls.items()}
    # Each call repeats the notices.
    for message in dict.fromkeys(str(notice.message) for notice in notices):
        notify(message)
    if results["predictions"].dtype.kind in "mM":  # classes that JSON cannot hold
        results["predictions"] = results["predictions"].astype(str)
    return results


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
