"""The arguments by which ``fit``, ``predict`` and ``certify`` name a table and a saved model."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dagnorm.errors import DagnormError

if TYPE_CHECKING:
    import pandas as pd

    from dagnorm.estimators.base import PathNormEstimator

TableArgument = Annotated[
    Path,
    typer.Argument(
        metavar="TABLE", help="A CSV, TSV, Parquet or Excel file, or - for standard input."
    ),
]
SavedArgument = Annotated[Path, typer.Argument(metavar="MODEL", help="A model that fit saved.")]
DeltaOption = Annotated[float, typer.Option(help="The probability that the certificate fails.")]
DetailsFlag = Annotated[
    bool, typer.Option("--details", help="Also print the workings and each bound.")
]
DecimalOption = Annotated[
    str | None,
    typer.Option(metavar="MARK", help="'.' or ',', if the table's numbers do not show it."),
]
HeaderOption = Annotated[
    bool | None,
    typer.Option(
        "--header/--no-header",
        help="--no-header numbers the columns from 1. --header takes names that look like data.",
        show_default=False,
    ),
]
DayfirstOption = Annotated[
    bool | None,
    typer.Option(
        "--dayfirst/--no-dayfirst",
        help="Whether 01/02/2024 is in February, if the table's dates do not show it.",
        show_default=False,
    ),
]
EncodingOption = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Of text that is neither Unicode nor Windows-1252."),
]
SheetOption = Annotated[str | None, typer.Option(metavar="NAME", help="A workbook's sheet.")]


def model_columns(estimator: PathNormEstimator) -> dict[str, str | list[str]]:
    """Return the columns that a model was fitted on, as `read_table` should read them."""
    if not hasattr(estimator, "feature_names_in_"):
        raise DagnormError(
            "This model was fitted on an array, so it has no column names to look for in a "
            "table. Fit it on a DataFrame, or use it from Python."
        )
    levels = {name: list(filter(None, known)) for name, known in estimator.categories_.items()}
    return {**estimator.column_kinds_, **levels}


def read_rows(
    estimator: PathNormEstimator, table: Path, target: str, **options: Any
) -> pd.DataFrame:
    """Read a model's columns, and then its labels as numbers or as its classes."""
    from dagnorm.tables.grid import Options
    from dagnorm.tables.reading import as_typed, open_table

    columns = model_columns(estimator)
    grid = open_table(table, [target, *columns], Options(**options))
    return as_typed(grid, target, columns, {target: estimator._model.task.class_texts or "number"})
