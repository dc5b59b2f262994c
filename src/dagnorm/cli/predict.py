"""``dagnorm predict``: a saved model's prediction for each row of a table."""

import sys
from pathlib import Path
from typing import Annotated

import typer

import dagnorm as dn
from dagnorm.cli.output import JsonFlag, check_is_new, print_json
from dagnorm.cli.table_options import (
    DecimalOption,
    EncodingOption,
    SavedArgument,
    SheetOption,
    TableArgument,
    read_rows,
)


def predict(
    model: SavedArgument,
    table: TableArgument,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Write the CSV here instead."),
    ] = None,
    decimal: DecimalOption = None,
    encoding: EncodingOption = None,
    sheet: SheetOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a prediction for each row of a table, as CSV. Columns are matched by name."""
    import pandas as pd

    from dagnorm.tables.writing import write_csv

    check_is_new(output, model, table)
    regressor = dn.load(model)
    rows = read_rows(regressor, table, decimal=decimal, encoding=encoding, sheet=sheet)
    target, predictions = regressor.target_name_, regressor.predict(rows)
    if output is not None or not as_json:
        name = "prediction" if target is None else f"predicted_{target}"
        write_csv(pd.DataFrame({name: predictions}), output or sys.stdout)
    if as_json:
        lines = rows.index.tolist()
        print_json({"target": target, "predictions": predictions.tolist(), "lines": lines})
