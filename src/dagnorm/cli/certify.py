"""``dagnorm certify``: bound a saved model's true risk from new rows."""

from dataclasses import replace
from typing import Annotated

import typer

import dagnorm as dn
from dagnorm.cli.output import JsonFlag, ReportOption, check_is_new, deliver
from dagnorm.cli.table_options import (
    DecimalOption,
    DeltaOption,
    EncodingOption,
    SavedArgument,
    SheetOption,
    TableArgument,
    read_rows,
)
from dagnorm.document import Picture
from dagnorm.errors import DagnormError


def certify(
    model: SavedArgument,
    table: TableArgument,
    target: Annotated[
        str | None,
        typer.Option(metavar="COLUMN", help="The labels. Default: the column that fit learnt."),
    ] = None,
    delta: DeltaOption = 0.05,
    decimal: DecimalOption = None,
    encoding: EncodingOption = None,
    sheet: SheetOption = None,
    as_json: JsonFlag = False,
    report: ReportOption = None,
) -> None:
    """Bound a saved model's true error from rows not used for training or tuning."""
    from dagnorm.certificates.display import describe

    check_is_new(report, model, table)
    regressor = dn.load(model)
    target = target or regressor.target_name_
    if target is None:
        raise DagnormError(f"{model} does not know the name of its labels. Pass --target COLUMN.")
    rows = read_rows(
        regressor, table, target=target, decimal=decimal, encoding=encoding, sheet=sheet
    )
    certificate = regressor.certify(rows, rows[target], delta=delta)
    picture = Picture("How each bound falls with the rows.", lambda: dn.plots.bounds(certificate))
    document = replace(describe(certificate), pictures=[picture])
    data = {"model": str(model), "table": str(table), "target": target, "certificate": certificate}
    deliver(document, data, as_json=as_json, report=report)
