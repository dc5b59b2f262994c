"""``dagnorm predict``: a saved model's prediction for each row of a table.

It builds no estimator, as importing scikit-learn would double the command's time.
"""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dagnorm._common.errors import DagnormError
from dagnorm.cli.output import JsonFlag, check_output, print_json
from dagnorm.cli.table_options import (
    SavedArgument,
    TableArgument,
    require_names,
    with_reading_flags,
)
from dagnorm.io.tables.options import Options

if TYPE_CHECKING:
    import pandas as pd

    from dagnorm.tabular.estimators.model import Fitted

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
    from dagnorm.io.tables.reading import read_model_rows
    from dagnorm.io.writing import write_csv, write_table
    from dagnorm.tabular.estimators.inputs import read_new_values
    from dagnorm.tabular.estimators.prediction import PredictionRequest, predict_rows
    from dagnorm.tabular.estimators.prediction_table import prediction_table
    from dagnorm.tabular.estimators.saving import load_fit

    check_output(output, "table")
    fitted, _ = load_fit(model)
    label = explained_class(fitted, label, explain)
    require_names(fitted.named)
    rows, grid = read_model_rows(table, fitted.full_schema, reading)
    kept = {name: grid.cells(grid.find(name)).texts(verbatim=True) for name in keep or ()}
    values = read_new_values(rows, fitted, "the model")
    found = predict_rows(fitted, values, PredictionRequest(coverage, explain, label))
    results = prediction_table(fitted, found, rows.index)
    if output is not None:
        write_table(_with_kept_columns(results, kept), output)
    elif not as_json:
        write_csv(_with_kept_columns(results, kept), sys.stdout)
    if as_json:
        document = {"target": fitted.target_name, "lines": rows.index.tolist()}
        document |= _json_results(results)
        if kept:
            document["kept"] = kept
        if label:
            document["explained_class"] = label
        print_json(document)


def explained_class(fitted: Fitted, label: str | None, explain: bool) -> str | None:
    """Explain the rarer of two classes on every row, so that signs do not flip between rows."""
    from dagnorm.tabular.targets import TwoClasses

    if label is not None and not explain:
        raise DagnormError("--label names the class to explain. Add --explain, or drop it.")
    target = fitted.model.target
    if explain and label is None and isinstance(target, TwoClasses):
        return target.class_texts[target.rarer]
    return label


def _with_kept_columns(results: pd.DataFrame, kept: dict[str, list[str]]) -> pd.DataFrame:
    import pandas as pd

    if clashes := [name for name in kept if name in results]:
        raise DagnormError(
            f"The output has a column {clashes[0]!r} of its own. Rename the one to --keep."
        )
    results = results.reset_index(drop=True)
    return pd.concat([pd.DataFrame(kept, index=results.index), results], axis=1)


def _json_results(results: pd.DataFrame) -> dict[str, Any]:
    """Gather the columns of ``predict_table`` under their keys in the JSON."""

    def starting_with(prefix: str) -> pd.DataFrame:
        names = {it: it.removeprefix(prefix) for it in results.columns if it.startswith(prefix)}
        return results[list(names)].rename(columns=names)

    document: dict[str, Any] = {"predictions": _json_lists(results.iloc[:, 0])}
    probabilities, sets = starting_with("probability_"), starting_with("in_set_")
    if not probabilities.empty:
        document["classes"] = list(probabilities.columns)
        document["probabilities"] = _json_lists(probabilities)
    if not sets.empty:
        document["sets"] = _json_lists(sets)
    if "lower" in results:
        document["intervals"] = _json_lists(results[["lower", "upper"]])
    if "baseline" in results:
        effects = starting_with("effect_").rename(columns={"baseline": "baseline (column)"})
        parts = {"baseline": results["baseline"], **dict(effects.items())}
        document["explanations"] = {name: _json_lists(part) for name, part in parts.items()}
    return document


def _json_lists(result: pd.DataFrame | pd.Series) -> list[Any]:
    """JSON has no dates and no infinity. The missing end of an unbounded interval is null."""
    import numpy as np

    values = result.to_numpy()
    if values.dtype.kind in "mM":
        values = values.astype(str)
    elif values.dtype == float:
        values = np.where(np.isinf(values), None, values.astype(object))
    return values.tolist()
