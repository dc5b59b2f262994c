"""``dagnorm certify``: bound the true error of a saved model, or of a table's predictions."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

import dagnorm as dn
from dagnorm._common.document import Folded, Picture
from dagnorm._common.errors import DagnormError
from dagnorm.cli.output import JsonFlag, ReportOption, deliver
from dagnorm.cli.table_options import (
    DeltaOption,
    DetailsFlag,
    open_model_rows,
    with_reading_flags,
)
from dagnorm.io.tables.options import Options

_FORMS = (
    "Give a model and a table, or one table with --predictions COLUMN and --target COLUMN. "
    "--y-range, --task, --positive and --threshold go with --predictions, as a model knows its own."
)


@with_reading_flags
def certify(
    files: Annotated[
        list[Path],
        typer.Argument(
            metavar="[MODEL] TABLE",
            help="A model that fit saved and a table of new rows, or just a table of predictions.",
        ),
    ],
    target: Annotated[
        str | None,
        typer.Option(metavar="COLUMN", help="The labels. Default: the column that fit learnt."),
    ] = None,
    predictions: Annotated[
        str | None,
        typer.Option(
            metavar="COLUMN", help="Any model's predictions or scores, in place of MODEL."
        ),
    ] = None,
    group: Annotated[
        str | None,
        typer.Option(
            metavar="COLUMN",
            help="Count one row of each customer or other group. Default: the column that fit had.",
        ),
    ] = None,
    y_range: Annotated[
        tuple[float, float] | None,
        typer.Option(metavar="LOW HIGH", help="Clip to this, to certify the mean errors and R²."),
    ] = None,
    task: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="regression or classification, if numbers may be either."
        ),
    ] = None,
    positive: Annotated[
        str | None, typer.Option(metavar="CLASS", help="The class that the scores rise with.")
    ] = None,
    threshold: Annotated[
        float | None,
        typer.Option(
            metavar="SCORE", help="Higher scores predict that class. Default: 0.5, or 0 for logits."
        ),
    ] = None,
    delta: DeltaOption = 0.05,
    *,
    reading: Options,
    details: DetailsFlag = False,
    as_json: JsonFlag = False,
    report: ReportOption = None,
) -> None:
    """Bound a model's true error from rows not used for training or tuning.

    For a saved model, it also says whether the model's own guarantee held on these rows.

    \b
      dagnorm certify houses.dagnorm new.csv
      dagnorm certify scored.csv --predictions guess --target price
      dagnorm certify scored.csv --predictions risk --target outcome --positive default
    """
    from dagnorm.certificates.display import describe
    from dagnorm.certificates.scored_table import PredictionOptions, certify_scored_table

    options = PredictionOptions(task, y_range, positive, threshold)
    if predictions is None and len(files) == 2 and options == PredictionOptions():
        model = dn.load(files[0])
        if (target := target or model.target_name_) is None:
            raise DagnormError(
                f"{files[0]} does not know the name of its labels. Pass --target COLUMN."
            )
        rows, grid = open_model_rows(model, files[1], reading, target)
        if group is None and model.groups_name_ in grid.names:
            group = model.groups_name_
        groups = grid.series(group) if group else None
        certificate = model.certify(rows, rows[target], groups, delta=delta)
        source = {"model": str(files[0])}
    elif predictions is not None and target is not None and len(files) == 1:
        columns = predictions, target, group
        certificate = certify_scored_table(files[0], *columns, options, delta, reading)
        source = {"predictions": predictions}
    else:
        raise DagnormError(_FORMS)

    document = describe(certificate)
    *plain, folded = document.blocks
    if isinstance(folded, Folded) and (certificate.y_range or certificate.task != "regression"):
        curves = Picture("Each bound against the rows.", lambda: dn.plots.bounds(certificate))
        document = replace(
            document, blocks=[*plain, replace(folded, blocks=[*folded.blocks, curves])]
        )
    data = source | {"table": str(files[-1]), "target": target, "certificate": certificate}
    deliver(document.unfolded() if details else document, data, as_json=as_json, report=report)
