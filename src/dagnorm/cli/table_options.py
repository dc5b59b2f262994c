"""The arguments by which ``fit``, ``predict`` and ``certify`` name a table and a saved model."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dagnorm.errors import DagnormError

if TYPE_CHECKING:
    import pandas as pd

    from dagnorm.estimators.regressor import PathNormRegressor

TableArgument = Annotated[
    Path,
    typer.Argument(
        metavar="TABLE", help="A CSV, TSV, Parquet or Excel file, or - for standard input."
    ),
]
SavedArgument = Annotated[Path, typer.Argument(metavar="MODEL", help="A model that fit saved.")]
DeltaOption = Annotated[float, typer.Option(help="The probability that the certificate fails.")]
DetailsFlag = Annotated[bool, typer.Option("--details", help="Also print each bound's terms.")]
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


def read_rows(regressor: PathNormRegressor, table: Path, **options: Any) -> pd.DataFrame:
    """Read the columns that a model was fitted on, as the types that it knows them by."""
    from dagnorm.tables.reading import read_table

    if not hasattr(regressor, "feature_names_in_"):
        raise DagnormError(
            "This model was fitted on an array, so it has no column names to look for in a "
            "table. Fit it on a DataFrame, or use it from Python."
        )
    known = {
        name: [level for level in levels if level is not None]
        for name, levels in regressor.categories_.items()
    }
    columns = {name: known.get(name, "number") for name in regressor.feature_names_in_}
    return read_table(table, columns=columns, **options)
